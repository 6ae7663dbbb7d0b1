"""The page's verdict is the learner's, of the tasks and the policies that it says."""

import json
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import Page, expect
from report_pages import caption, chart, close_to, numbers, show
from report_runs import OLD_RUN, Record, learner, write_records

from harness import lines

WITHHELD = "withheld: the tasks left out could change it"


def altered(source: Path, folder: Path, **fields: object) -> Path:
    """A copy of the run, with these fields in its comparison, and without those that are None."""
    run = Path(shutil.copytree(source, folder / "run"))
    comparison = comparison_of(run) | fields
    (run / "comparison.json").write_text(json.dumps({name: it for name, it in comparison.items() if it is not None}))
    return run


def comparison_of(run: Path) -> Record:
    return json.loads((run / "comparison.json").read_text())


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("name", ["first", "second", "scored"])
def test_verdicts_are_worded_as_the_learner_words_them(
    page: Page, runs: Path, tmp_path: Path, name: str, stored: bool
) -> None:
    verdicts = comparison_of(runs / name)["verdicts"]
    show(page, tmp_path, altered(runs / name, tmp_path, verdicts=verdicts if stored else None))
    expect(page.locator(".forest .tag")).to_have_text([verdicts[it] for it in ("base", "random", "heuristic")])


@pytest.mark.parametrize("verdict", [WITHHELD, "too few tasks to tell", "no clear difference"])
def test_a_lift_is_not_called_better_unless_the_learner_calls_it_so(
    page: Page, runs: Path, tmp_path: Path, verdict: str
) -> None:
    overall = comparison_of(runs / "first")["overall"]
    overall["lift"]["base"] = {"mean": 0.9, "interval": 0.1, "tasks": 8}
    counts = {"left_out": 3, "copies": 4, "trained_on": 5}
    show(page, tmp_path, altered(runs / "first", tmp_path, overall=overall, verdicts={"base": verdict}, **counts))
    expect(page.locator(".headline")).to_contain_text(verdict.capitalize())
    expect(page.locator("#verdict .tag")).to_have_text([verdict])
    expect(page.locator("#verdict .better")).to_have_count(0)
    for words in ("3 left out", "4 copies", "5 not counted, as they were trained on"):
        expect(page.locator("#verdict")).to_contain_text(words)
    # Which five they are is not stored.
    expect(page.locator("#groups")).not_to_contain_text("held-out", ignore_case=True)


def test_a_run_in_which_no_task_counts_has_its_verdict_withheld(page: Page, runs: Path, tmp_path: Path) -> None:
    nothing = {"scenario": "all", "left_out": 8, "rewards": {}, "lift": {}}
    fields = {"overall": nothing, "scenarios": [nothing] * 2, "tasks": 0, "left_out": 8, "verdicts": {"base": WITHHELD}}
    show(page, tmp_path, altered(runs / "first", tmp_path, **fields))
    expect(page.locator(".headline")).to_contain_text("Withheld")
    page.get_by_text("By scenario", exact=True).click()
    expect(page.locator(".scenarios thead th")).to_contain_text(["Tasks", "Left out"])
    expect(page.locator(".scenarios tbody td")).to_contain_text(["0", "8"])


@pytest.mark.parametrize("finished", [True, False])
def test_tasks_that_were_trained_on_are_never_called_held_out(
    page: Page, runs: Path, tmp_path: Path, finished: bool
) -> None:
    run = altered(runs / "first", tmp_path, held_out=False, trained_on=8)
    first, *later = lines(run / "eval.jsonl")
    write_records(run / "eval.jsonl", [first, *(it | {"held_out": False, "trained_on": 8} for it in later)])
    (run / "diagnoses.json").unlink()
    if not finished:
        (run / "comparison.json").unlink()
    show(page, tmp_path, run)
    page.locator("[name=round]").select_option("eval")
    expect(caption(page)).to_contain_text("an evaluated task")
    expect(page.locator(".headline")).to_contain_text("tasks that were trained on")
    expect(chart(page, "Reward on tasks that were trained on")).to_be_visible()
    expect(page.locator("main")).not_to_contain_text("held-out", ignore_case=True)


def test_a_run_from_an_adapter_has_a_row_for_it_and_one_for_the_base(
    page: Page, language: Path, tmp_path: Path
) -> None:
    run = tmp_path / "further"
    learner(language, "--config", "run.toml", "--out", run, "--set", "lora.init=first/adapter")
    page.goto((run / "report.html").as_uri())
    rewards = comparison_of(run)["overall"]["rewards"]
    expect(page.locator(".forest tbody th")).to_contain_text(["Trained", "Base", "Start"])
    assert numbers(page.locator(".headline")) == close_to([rewards[it]["mean"] for it in ("start", "adapter")])

    (run / "comparison.json").unlink()
    show(page, tmp_path, run)
    expect(page.locator(".forest tbody th")).to_have_text(["Trained", "Start"])


def test_an_old_run_shows_whole(page: Page, tmp_path: Path) -> None:
    show(page, tmp_path, OLD_RUN)
    expect(page.locator(".headline")).to_have_text("No clear difference (held-out reward from 0.500 to 0.250)")
    expect(page.locator(".forest tbody th")).to_have_text(["Trained", "Base", "Random"])
    expect(page.locator(".tally")).to_have_text("12 groups, 24 episodes")
    expect(page.locator(".reply pre").first).to_be_visible()
    settings = re.findall(r"^\w+ = ", (OLD_RUN / "run.toml").read_text(), re.MULTILINE)
    expect(page.locator(".settings tbody tr")).to_have_count(len(settings))


def test_an_old_run_is_not_believed_on_its_base_or_on_what_it_left_out(page: Page, tmp_path: Path) -> None:
    run = altered(OLD_RUN, tmp_path)
    (run / "run.toml").write_text((run / "run.toml").read_text().replace("[lora]", "[lora]\ninit = 'earlier'"))
    write_records(run / "eval.jsonl", [it | {"tasks_failed": 2} for it in lines(run / "eval.jsonl")])
    show(page, tmp_path, run)
    expect(page.locator(".forest tbody th")).to_have_text(["Trained", "Start", "Random"])
    expect(page.locator(".forest .tag")).to_have_text([WITHHELD] * 2)
    expect(page.locator("#verdict")).to_contain_text("2 left out")


@pytest.mark.parametrize("names", [["first"], ["first", "second"]])
def test_the_lifts_by_scenario_are_in_view_at_1280_pixels(
    page: Page, runs: Path, tmp_path: Path, names: list[str]
) -> None:
    show(page, tmp_path, *(runs / name for name in names))
    page.get_by_text("By scenario", exact=True).first.click()
    lifts = page.locator(".scenarios").first.locator("tbody tr").first.locator(".lift")
    scenario = comparison_of(runs / "first")["scenarios"][0]["lift"]
    assert numbers(lifts) == close_to(
        [scenario[it][part] for it in ("base", "random") for part in ("mean", "interval")]
    )
    if len(names) > 1:
        # Their ranking comes first.
        page.locator(".ranking").evaluate("(ranking) => window.scrollBy(0, ranking.offsetHeight)")
    for lift in lifts.all():
        expect(lift).to_be_in_viewport(ratio=1)
