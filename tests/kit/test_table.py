"""The table's verdicts, which a rehearsal does not give, from records that are made up."""

from pathlib import Path

import pytest

from host import Gpu
from parts import CannotRun, Kit, require
from runs import Record
from table import LARGE, SMALL, Table

H100 = Kit(Path(), {}, Gpu("H100", 79 << 30, (9, 0)), {})
T4 = Kit(Path(), {}, Gpu("T4", 15 << 30, (7, 5)), {})
FIGURES: dict[str, Record] = {
    "step": {"step_seconds": [1, 2, 9], "start_seconds": [10], "reply_tokens": [256], "sampler_kl": [0.001]},
    "trl": {"step_seconds": [30], "start_seconds": [50], "reply_tokens": [256]},
    "trl-vllm": {"step_seconds": [4], "start_seconds": [30]},
    "decode": {"step_seconds": [0.002], "weights_read_seconds": [0.001]},
    "vllm": {"step_seconds": [0.003]},
    "pass": {"pass_tflops": [300], "matmul_tflops": [600]},
}
RECORDS = {f"{name}-{size}": record for name, record in FIGURES.items() for size in ("1.5b", "7b")}


def verdicts(kit: Kit, shape: str) -> list[tuple[str, str]]:
    return [(row[4], row[5]) for row in Table(kit, (shape,), RECORDS).rows if row[5]]


def test_each_ratio_is_held_to_its_shapes_target() -> None:
    small = [
        ("2.00", "at least 2.5: MISSED"),
        ("15.00", "at least 10: met"),
        ("1.50", "at least 1.3: met"),
        ("2.00", "at most 3: met"),
        ("0.50", "at least 0.45: met"),
        ("3.00", "at least 4: MISSED"),
        ("", "under 0.002: met"),
    ]
    assert verdicts(H100, SMALL) == small
    differing = [row for row in verdicts(H100, LARGE) if row not in small]
    assert differing == [("2.00", "at least 1.5: met"), ("2.00", "at most 1.8: MISSED")]
    assert Table(H100, (SMALL,), RECORDS).missed and not Table(H100, (SMALL,), {}).missed


def test_an_actor_s_threads_are_held_to_a_share_of_linear() -> None:
    table = Table(H100, (), {"cores": {"tokens_per_second": {"1": [90, 100, 140], "2": [190], "16": [1100]}}})
    assert [row[4:] for row in table.rows if row[5]] == [
        ["0.95", "at least 0.75: met"],
        ["0.69", "at least 0.75: MISSED"],
    ]
    assert table.missed


def test_a_t4_takes_nf4_for_the_large_shape_and_is_held_to_no_speed() -> None:
    assert [T4.precision(SMALL), T4.precision(LARGE)] == ["float16", "float16, NF4"]
    assert verdicts(T4, LARGE) == [("", "under 0.002: met")]
    require((), SMALL, 2, T4)
    with pytest.raises(CannotRun, match="too small"):
        require((), LARGE, 1, T4)
