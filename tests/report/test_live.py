"""The page that a learner serves."""

import json
import re
import shutil
import signal
from pathlib import Path

from playwright.sync_api import Page, expect
from report_pages import caption, open_group
from report_runs import groups

from harness import Folder, Process


def test_the_page_follows_a_run_to_its_verdict_and_keeps_the_readers_place(
    page: Page, runs: Path, folder: Folder
) -> None:
    run = Path(shutil.copytree(runs / "first", folder.path / "run"))
    before = len(groups(run))
    further = ("--config", runs / "run.toml", "--out", run, "--set", "train.steps=15", "--bind", "127.0.0.1:0")
    # It waits for an actor, and so for this test.
    with folder.spawn("learner", *further, TROUPE_TOKEN="sesame") as learner:
        address = learner.url("the live report is at").removeprefix("http://").rstrip("/")
        page.goto(f"http://reader:sesame@{address}/")
        expect(page.locator("#status")).to_have_text("Live")
        expect(page.locator(".facts")).to_contain_text("step 12 of 15")
        expect(page.locator(".tally")).to_contain_text(f"{before} groups")
        expect(page.locator(".headline")).to_contain_text("No verdict yet")
        expect(page.locator("#verdict .tag")).to_have_count(0)

        page.get_by_text("Optimization").click()
        page.locator("[name=order]").select_option("Oldest first")
        page.get_by_role("listbox").press("End")
        expect(page.locator(".detail > p").first).to_contain_text("eval-12.7")
        place = "[document.querySelector('.detail').innerText, document.activeElement.role, location.hash]"
        place_before, top = page.evaluate(place), page.locator(".detail").bounding_box()

        with folder.spawn("actor", "--learner", learner.url(), TROUPE_TOKEN="sesame"):
            expect(page.locator("#status")).to_have_text("Ended")
            learner.exits_with(0)

    expect(page.locator(".facts")).to_contain_text("15 steps")
    expect(page.locator(".forest tbody th")).to_have_text(["Trained", "Base", "Random", "Heuristic"])
    expect(page.get_by_role("heading", name="Gradient norm")).to_be_visible()
    assert page.evaluate(place) == place_before
    assert abs(page.locator(".detail").bounding_box()["y"] - top["y"]) < 2
    page.get_by_role("button", name=f"Show {len(groups(run)) - before} new groups").click()
    expect(page.locator(".tally")).to_contain_text(f"{len(groups(run))} groups")
    expect(page.get_by_role("alert")).to_contain_text(str(run / "report.html"))
    assert open_group(page) == "eval-12.7.0"
    expect(page.locator("[aria-selected=true]")).to_contain_text("Step 12")

    page.get_by_role("listbox").press("ArrowUp")
    expect(caption(page)).to_contain_text("eval-12.6.0 cannot be read")
    again = (*further, "--set", "train.steps=16", "--report-bind", address)
    with folder.spawn("learner", *again, TROUPE_TOKEN="sesame"):
        expect(page.locator(".facts")).to_contain_text("step 15 of 16")
        expect(page.get_by_role("alert")).to_be_hidden()
        expect(page.locator(".tally")).to_contain_text(f"{len(groups(run))} groups")
        assert open_group(page) == "eval-12.6.0"
        expect(page.locator(".headline")).to_contain_text("No verdict yet")
        expect(page.locator(".forest tbody th")).to_have_text(["Trained", "Base"])


def waiting_learner(folder: Folder, runs: Path, steps: int) -> Process:
    """Trains the run `first` further, once it has an actor."""
    shutil.copytree(runs / "first", folder.path / "run")
    further = ("--config", runs / "run.toml", "--out", "run", "--set", f"train.steps={steps}")
    return folder.spawn("learner", *further, "--bind", "127.0.0.1:0")


def test_a_hidden_page_gets_the_verdict_too(page: Page, runs: Path, folder: Folder) -> None:
    with waiting_learner(folder, runs, 13) as learner:
        other = page.context.new_page()
        for tab in (page, other):
            tab.goto(learner.url("the live report is at"))
            expect(tab.locator("#status")).to_have_text("Live")
        # A headless browser hides no tab.
        page.evaluate("""() => {
            Object.defineProperties(document, { hidden: { value: true }, visibilityState: { value: 'hidden' } });
            document.dispatchEvent(new Event('visibilitychange'));
        }""")
        with folder.spawn("actor", "--learner", learner.url()):
            learner.exits_with(0)
    verdicts = json.loads((folder.path / "run/comparison.json").read_text())["verdicts"]
    for tab in (page, other):
        expect(tab.locator("#status")).to_have_text("Ended")
        expect(tab.locator(".forest .tag")).to_have_text([verdicts[it] for it in ("base", "random", "heuristic")])


def test_new_groups_leave_the_open_one_open_and_ctrl_c_is_a_stop(page: Page, runs: Path, folder: Folder) -> None:
    with waiting_learner(folder, runs, 1_000_000) as learner:
        page.goto(learner.url("the live report is at"))
        opened, tally = open_group(page), page.locator(".tally").inner_text()
        more = page.get_by_role("button", name=re.compile("Show .* new groups"))
        with folder.spawn("actor", "--learner", learner.url()):
            expect(more).to_be_visible()
        more.click()
        expect(page.locator(".tally")).not_to_have_text(tally)
        assert open_group(page) == opened
        page.reload()
        assert open_group(page) == opened

        learner.child.send_signal(signal.SIGINT)
        expect(page.locator("#status")).to_have_text("Stopped")
        learner.exits_with(75)
    expect(page.locator(".facts")).to_contain_text("unfinished")
