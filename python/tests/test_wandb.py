"""The real W&B client, offline and with its own reporting off. The tests read back the files that it records."""

import json
import os
import shutil
import signal
import socket
import struct
import sys
from pathlib import Path

import pytest

from harness import ROOT, lines, until
from runs import numbers
from troupe._wandb.directory import Logs

COMMAND = Path(sys.executable).with_name("troupe-wandb")
BLOCK, HEADER = 32768, 7


@pytest.fixture
def offline(runs):
    """Should the client dial all the same, it reaches only this test's own socket, and fails the test."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}"
        runs.variables |= {"HOME": str(runs.path), "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
        runs.variables |= dict.fromkeys(["WANDB_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY"], address)
        runs.variables |= {f"WANDB__DISABLE_{what}": "true" for what in ("STATS", "META", "MACHINE_INFO")}
        yield runs
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


class Recording:
    """An offline run's `.wandb` file, which holds the client's messages in the framing of LevelDB's log."""

    def __init__(self, path):
        os.environ["WANDB_ERROR_REPORTING"] = "false"
        from wandb.proto.wandb_internal_pb2 import Record

        data, at, pending, self.records = path.read_bytes(), HEADER, b"", []
        while at + HEADER <= len(data):
            if BLOCK - at % BLOCK < HEADER:
                at += BLOCK - at % BLOCK
                continue
            _, length, kind = struct.unpack_from("<IHB", data, at)
            pending, at = pending + data[at + HEADER : at + HEADER + length], at + HEADER + length
            # A whole record, or the last part of one.
            if kind in (1, 4) and at <= len(data):
                self.records.append(Record.FromString(pending))
                pending = b""

    def of(self, kind):
        return [getattr(record, kind) for record in self.records if record.HasField(kind)]

    def updates(self, kind):
        return values(item for record in self.of(kind) for item in record.update)

    @property
    def history(self):
        rows = [values(record.item) for record in self.of("history")]
        return [{key: value for key, value in row.items() if key not in ("_runtime", "_timestamp")} for row in rows]


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def recordings(root):
    return [Recording(path) for path in sorted(root.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime)]


def expected_history(out):
    rows = [
        numbers(prefix, line) | {"step": line["step"], "_step": 2 * line["step"] + (prefix == "eval")}
        for prefix, log in (("train", "metrics.jsonl"), ("eval", "eval.jsonl"))
        for line in lines(out / log)
    ]
    return sorted(rows, key=lambda row: row["_step"])


def test_a_run_that_is_killed_stays_one_run(offline):
    out, settings = offline.out, ("wandb.project=games", "wandb.entity=team", "wandb.name=first")
    learner = offline.start_and_pause_in_step_4(*settings)
    # It is live: the client has the run while the learner is still in step 4.
    learner.says("Weights & Biases: offline, in")
    before = expected_history(out)
    learner.child.kill()
    until(lambda: any(recording.of("exit") for recording in recordings(out)))
    said = offline.train(*settings, "train.steps=16")
    assert "resuming after step 2" in said and "is not getting" not in said

    killed, resumed = recordings(out)
    assert killed.history == before and len(before) == 4
    # Offline, the client resumes nothing, so the newest recording is the whole run.
    assert resumed.history == expected_history(out) and resumed.history[3] != before[3]
    [(first, second)] = zip(killed.of("run"), resumed.of("run"), strict=True)
    assert (second.run_id, second.project, second.entity, second.display_name) == (
        first.run_id,
        "games",
        "team",
        "first",
    )
    assert [recording.of("exit")[0].exit_code for recording in (killed, resumed)] == [75, 0]
    assert resumed.updates("config")["train"]["steps"] == 16
    assert {metric.glob_name: metric.step_metric for metric in resumed.of("metric")}["eval/*"] == "step"
    summary, overall = resumed.updates("summary"), json.loads((out / "comparison.json").read_text())["overall"]
    assert summary["comparison/lift/base"] == overall["lift"]["base"]["mean"]
    [diagnosis, *_] = json.loads((out / "diagnoses.json").read_text())["diagnoses"]
    assert diagnosis["advice"] in summary[f"diagnoses/{diagnosis['cause']}"]
    assert any(diagnosis["problem"] in alert.text for alert in resumed.of("alert"))


def test_a_sidecar_waits_for_the_run_follows_each_learner_and_flushes_on_sigterm(offline):
    root, settings = offline.path / "scratch", ("wandb.project=games", "wandb.launch=false")
    offline.variables["WANDB_DIR"] = str(root)
    sidecar = offline.spawn(COMMAND, "out")
    sidecar.says("^waiting for a run")
    learner = offline.start_and_pause_in_step_4(*settings)
    sidecar.says("Weights & Biases: offline")
    learner.child.kill()
    learner.exits_with(-9)
    assert "Weights & Biases" not in offline.train(*settings)
    sidecar.child.send_signal(signal.SIGTERM)
    sidecar.exits_with(0)

    first, second = recordings(root)
    assert first.of("run")[0].run_id == second.of("run")[0].run_id
    assert second.of("run")[0].display_name == "out" and not (offline.out / "wandb").exists()
    assert second.history == expected_history(offline.out)


def test_rows_that_the_service_has_are_not_sent_again(offline):
    offline.train("wandb.project=games", "wandb.launch=false")
    # A client that has resumed a run online stands after the last row that the service has, as this one is made to.
    script = """
import sys, wandb, troupe._wandb
def resumed(init=wandb.init, **options):
    run = init(**options)
    run.log({"step": 4}, step=8, commit=True)
    return run
wandb.init = resumed
sys.exit(troupe._wandb.main())
"""
    assert "less than the current step" not in offline.run(sys.executable, "-c", script, "out", "--once")
    [recording] = recordings(offline.out)
    assert recording.history[1:] == expected_history(offline.out)[5:]
    assert recording.history[1]["_step"] == 9, "the evaluation of step 4"


def test_a_stored_run_of_format_1_is_sent(offline):
    shutil.copytree(ROOT / "tests/fixtures/run-format-1", offline.out)
    notice = {"format": 1, "project": "games", "entity": None, "name": None}
    notice |= {"id": "a1", "incarnation": "b2", "state": "finished"}
    (offline.out / "wandb.json").write_text(json.dumps(notice))
    offline.run(COMMAND, "out", "--once")
    [recording] = recordings(offline.out)
    assert recording.history == expected_history(offline.out) and len(recording.history) == 4


def test_a_missing_client_is_one_warning(offline):
    (offline.path / "wandb.py").write_text("raise ModuleNotFoundError(name='wandb')")
    offline.variables["PYTHONPATH"] = str(offline.path)
    [warning] = [line for line in offline.train("wandb.project=games").splitlines() if "Weights & Biases" in line]
    assert "the wandb client is not installed" in warning
    assert len(lines(offline.out / "metrics.jsonl")) == 8


def test_an_evaluation_waits_for_its_step_and_a_line_for_its_end(tmp_path):
    def log(name, text):
        with (tmp_path / f"{name}.jsonl").open("a") as file:
            file.write(text)

    logs = Logs(tmp_path)
    log("metrics", '{"step": 1, "stop_reasons": {"done": 3}}\n{"step": 2, "stop_')
    log("eval", '{"step": 2, "stop_reasons": {}, "reward_mean": null}\n')
    assert [row.position for row in logs.read()] == [2]
    log("metrics", 'reasons": {"turn_limit": 1}}\ntorn\n{"step": 3, "stop_reasons": {}}\n')
    rows = logs.read()
    assert [row.position for row in rows] == [4, 5, 6]
    assert [row.values for row in rows[:2]] == [{"train/stop_reasons/done": 0, "train/stop_reasons/turn_limit": 1}, {}]
