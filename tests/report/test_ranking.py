"""Runs that are compared: the page's first screen is the learner's ranking."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from playwright.sync_api import Page, expect
from report_pages import chart, close_to, numbers, show
from report_runs import OLD_RUN, Record, learner

from harness import Folder


def assert_shows(page: Page, ranking: Record) -> None:
    expect(page.locator(".outcome")).to_have_text(ranking["headline"])
    rows = page.locator(".ranking tbody tr")
    expect(rows.locator("th")).to_have_text([row["name"] for row in ranking["rows"]])
    for shown, row in zip(rows.all(), ranking["rows"], strict=True):
        lifts = [it for it in (row["lift"], row["lift_over_best"]) if it]
        figures = [it[part] for it in (row["reward"], *lifts) for part in ("mean", "interval")]
        assert numbers(shown.locator("td:has(.margin)")) == close_to(figures)
        expect(shown.locator(".tag")).to_have_text([lift["verdict"] for lift in lifts])
        expect(shown.locator("td").last).to_be_in_viewport(ratio=1)


def test_a_sweeps_first_screen_has_its_settings_and_lifts(page: Page, runs: Path, tmp_path: Path) -> None:
    grid = ("--over", "train.learning_rate=0.01,0.5", "--over", "train.lr_schedule=constant,cosine")
    learner(tmp_path, "sweep", "--config", runs / "run.toml", *grid, "--out", "grid")
    ranking = json.loads((tmp_path / "grid/ranking.json").read_text())
    page.goto((tmp_path / "grid/report.html").as_uri())
    assert_shows(page, ranking)
    expect(page.locator(".ranking thead th")).to_contain_text(["train.learning_rate", "train.lr_schedule"])
    values = [str(value) for row in ranking["rows"] for value in row["settings"].values()]
    expect(page.locator(".ranking .value")).to_have_text(values)
    expect(page.locator(".ranking")).to_contain_text("allow for the number of runs compared")

    show(page, tmp_path, *sorted((tmp_path / "grid").iterdir()))
    assert_shows(page, ranking)


def test_several_adapters_have_one_table_and_their_episodes(page: Page, runs: Path, tmp_path: Path) -> None:
    adapters = (runs / "first/adapter", runs / "second/adapter")
    learner(tmp_path, "eval", "--config", runs / "run.toml", "--adapter", *adapters, "--out", "both")
    page.goto((tmp_path / "both/report.html").as_uri())
    assert_shows(page, json.loads((tmp_path / "both/ranking.json").read_text()))
    expect(page.locator(".ranking thead th")).to_contain_text(["folder", "seed", "train.steps"])
    expect(page.locator(".episodes thead")).to_contain_text("adapter-2")


@pytest.mark.parametrize(
    ("setting", "tasks", "words"),
    [
        ("seed=1", 8, "Lifts are paired by task"),
        ("eval.tasks=4", 4, "Only 4 of up to 8 tasks"),
        ("sampling.max_turns=3", 8, "played with different sampling.max_turns"),
        ("env.options.max_turns=5", None, "The sets differ in the environment's data or options"),
    ],
)
def test_runs_are_paired_only_where_their_tasks_are_the_same(
    page: Page, runs: Path, tmp_path: Path, setting: str, tasks: int | None, words: str
) -> None:
    learner(tmp_path, "--config", runs / "run.toml", "--out", "other", "--set", setting)
    show(page, tmp_path, runs / "first", tmp_path / "other")
    expect(page.locator(".ranking")).to_contain_text(words)
    expect(page.locator(".ranking").get_by_role("columnheader", name=setting.partition("=")[0])).to_be_in_viewport()
    expect(page.get_by_role("columnheader", name="Lift over the best")).to_have_count(1 if tasks else 0)
    expect(page.locator(".ranking").get_by_role("cell", name=str(tasks or 8), exact=True).first).to_be_visible()


def test_what_has_no_lift_says_why_and_an_old_run_has_one(page: Page, runs: Path, tmp_path: Path) -> None:
    early = Path(shutil.copytree(runs / "first", tmp_path / "early"))
    (early / "comparison.json").unlink()
    show(page, tmp_path, OLD_RUN, Path(shutil.copytree(OLD_RUN, tmp_path / "copy")), early, runs / "scored")
    expect(page.locator(".ranking .problem")).to_contain_text(["Unfinished", "give them all to one learner eval"])
    expect(page.locator(".outcome")).to_have_text("run-format-1 scored highest, but is not clearly better than copy")


def test_a_sweeps_live_page_compares_the_runs_so_far(page: Page, runs: Path, folder: Folder) -> None:
    sweep = ("sweep", "--config", runs / "run.toml", "--out", "out", "--set", "eval.every=100000", "--over")
    folder.run("learner", *sweep, "train.steps=3,6")
    with folder.spawn("learner", *sweep, "train.steps=3,6,1000000") as running:
        page.goto(running.url("the live report is at"))
        expect(page.locator("h1")).to_have_text([f"train.steps={steps}" for steps in (1000000, 3, 6)])
        expect(page.locator(".ranking .problem")).to_have_text("Unfinished")
        finished = json.loads((folder.path / "out/ranking.json").read_text())
        expect(page.locator(".outcome")).to_have_text(finished["headline"])
        expect(chart(page, "Training reward").locator(".line:not(.raw)")).to_have_count(3)
        running.child.send_signal(signal.SIGINT)
        running.exits_with(75)
