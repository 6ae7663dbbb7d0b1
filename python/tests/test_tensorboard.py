"""The real TensorBoard package reads a run's events, and Python's own reader its CSV."""

import csv

import numpy as np
from PIL import Image
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from harness import lines, until
from runs import SCENARIO, numbers


def logged(out):
    """The steps and values of each tag, as the logs have them."""
    series = {}
    for prefix, log in (("train", "metrics.jsonl"), ("eval", "eval.jsonl")):
        for line in lines(out / log):
            for tag, value in numbers(prefix, line).items():
                series.setdefault(tag, []).append((line["step"], float(np.float32(value))))
    return series


def test_the_files_follow_a_run_through_a_kill(runs):
    # The reader inside `tensorboard --logdir`, left running throughout.
    live = plugin_event_accumulator.EventAccumulator(str(runs.out / "tensorboard"))

    def watched(tag):
        live.Reload()
        events = live.Tensors(tag) if tag in live.Tags()["tensors"] else []
        return [(event.step, event.tensor_proto.float_val[0]) for event in events]

    learner = runs.start_and_pause_in_step_4()
    until(lambda: len(watched("train/reward_mean")) == 3 and (runs.out / "reward_curve.png").exists())
    until(lambda: len((runs.out / "rewards.csv").read_text().splitlines()) == 1 + 2 + 3 * 4)
    lost = watched("train/reward_mean")[2]
    learner.child.kill()
    learner.exits_with(-9)
    assert "resuming after step 2" in runs.train()

    expected = logged(runs.out)
    assert [step for step, _ in expected["train/reward_mean"]] == list(range(1, 9))
    assert lost not in expected["train/reward_mean"]
    assert {"train/rewards/-cost", f"eval/scenarios/{SCENARIO}", "train/staleness_max"} <= expected.keys()
    fresh = event_accumulator.EventAccumulator(str(runs.out / "tensorboard")).Reload()
    assert {tag: [(it.step, it.value) for it in fresh.Scalars(tag)] for tag in fresh.Tags()["scalars"]} == expected
    assert {tag: watched(tag) for tag in expected} == expected
    times = [line["unix_time"] for line in lines(runs.out / "metrics.jsonl")]
    assert [event.wall_time for event in fresh.Scalars("train/loss")] == times

    with (runs.out / "rewards.csv").open(newline="", encoding="utf-8") as file:
        rows = {(row["group"], int(row["episode"])): row for row in csv.DictReader(file)}
    episodes = [episode for path in (runs.out / "episodes").iterdir() for episode in lines(path)]
    assert len(rows) == len(episodes) == 8 * 4 + 3 * 2
    for episode in episodes:
        row = rows[episode["group"], episode["episode"]]
        assert (row["scenario"], row["seed"]) == (f"'{SCENARIO}", str(episode["task"]["seed"]))
        assert (float(row["reward"]), float(row["rewards/-cost"])) == (episode["reward"], episode["rewards"]["-cost"])

    with Image.open(runs.out / "reward_curve.png") as picture:
        colours = {colour for _, colour in picture.getcolors(1 << 24)}
    assert {(0, 90, 165), (220, 105, 0)} <= colours, "the curves of training and of the evaluations"
