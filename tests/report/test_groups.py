"""Reaching a group, by the page's controls or its address, and what is shown of it."""

import re
from collections.abc import Callable
from pathlib import Path

import pytest
from playwright.sync_api import Page, expect
from report_pages import caption, chart, click_dot, open_group, show
from report_runs import groups, write_records

from harness import lines


def evaluated(run: Path, rewards: list[list[float]]) -> Path:
    """A run with an evaluation at every step, in which task `n` earns the `n`th list of rewards."""
    steps = range(len(rewards[0]))
    write_records(run / "metrics.jsonl", [{"step": step} for step in steps[1:]])
    means = [sum(task[step] for task in rewards) / len(rewards) for step in steps]
    lines = [{"step": step, "episodes": len(rewards), "reward_mean": means[step], "reward_std": 0.1} for step in steps]
    write_records(run / "eval.jsonl", lines)
    for step in steps:
        episodes = [
            {
                "step": step, "group": f"eval-{step}.{seed}.0", "task": {"scenario": "a", "seed": seed},
                "reward": task[step], "turns": [{"reply": f"{run.name} at {step}"}],
            }
            for seed, task in enumerate(rewards)
        ]  # fmt: skip
        write_records(run / f"episodes/eval-{step:06}.jsonl", episodes)
    return run


WAYS: dict[str, Callable[[Page], object]] = {
    "a filter": lambda page: page.locator("[name=round]").select_option("Held-out"),
    "a step": lambda page: page.locator("[name=to]").fill("3"),
    "the order": lambda page: page.locator("[name=order]").select_option("Oldest first"),
    "a point": lambda page: click_dot(page, "Held-out reward", 0, 1),
    "the Run menu": lambda page: page.locator("[name=run]").select_option("second"),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_reload_returns_to_the_group_however_it_was_reached(page: Page, runs: Path, tmp_path: Path, way: str) -> None:
    show(page, tmp_path, runs / "first", runs / "second")
    page.get_by_role("option").filter(has_text="Step 12").nth(3).click()
    earlier = open_group(page)
    WAYS[way](page)
    expect(caption(page)).not_to_contain_text(earlier)
    reached, run = page.locator(".detail").inner_text(), page.locator("[name=run]").input_value()
    page.reload()
    expect(page.locator(".detail")).to_have_text(reached, use_inner_text=True)
    expect(page.locator("[name=run]")).to_have_value(run)


def test_a_pasted_link_opens_its_group_or_says_that_it_is_not_there(page: Page, runs: Path, tmp_path: Path) -> None:
    show(page, tmp_path, runs / "first", runs / "second")
    address = page.url
    page.locator("[name=round]").select_option("Held-out")
    page.evaluate("window.wasOpen = true")
    page.goto(f"{address}#groups?run=1&group=train%2Ftrain-2.3.0")
    expect(caption(page)).to_contain_text("train-2.3.0")
    expect(page.locator("[name=run]")).to_have_value("1")
    expect(page.locator("[aria-selected=true]")).to_be_in_viewport()
    assert page.evaluate("window.wasOpen")

    for run, name in [(1, "train-12.0.0"), (7, "train-1.0.0")]:
        page.goto(f"{address}#groups?run={run}&group=train%2F{name}")
        for _ in ("as pasted", "as loaded"):
            expect(page.locator(".detail")).to_contain_text(f"{name}, is not in this report")
            page.reload()


@pytest.mark.parametrize(("line", "name"), [(0, "low"), (1, "high")])
def test_the_first_click_on_a_dot_lists_the_groups_of_its_own_run(
    page: Page, tmp_path: Path, line: int, name: str
) -> None:
    low, high = evaluated(tmp_path / "low", [[0, 0.1, 0.2]] * 2), evaluated(tmp_path / "high", [[0.5, 0.7, 0.9]] * 2)
    show(page, tmp_path, low, high)
    click_dot(page, "Held-out reward", line, 1)
    expect(caption(page)).to_contain_text("eval-1.0.0")
    expect(page.locator(".tally")).to_have_text("2 groups, 2 episodes")
    expect(page.locator(".reply pre").first).to_have_text(f"{name} at 0")

    chart(page, "Held-out reward").get_by_role("group").focus()
    for key in ("End", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(caption(page)).to_contain_text("eval-2.0.0")
    expect(page.locator("[name=run]")).to_have_value(str(1 - line))


def test_a_held_out_task_is_shown_in_each_of_nine_evaluations(page: Page, tmp_path: Path) -> None:
    show(page, tmp_path, evaluated(tmp_path / "run", [[0] * 4 + [1] * 5]))
    expect(caption(page)).to_contain_text("a held-out task, in each evaluation")
    expect(page.locator(".reply pre")).to_have_text([f"run at {step}" for step in range(9)])
    page.locator(".detail").scroll_into_view_if_needed()
    expect(page.locator(".episodes [aria-current]")).to_contain_text("Step 8")
    expect(page.locator(".episodes [aria-current]")).to_be_in_viewport(ratio=0.9)


def test_held_out_rewards_differ_where_training_changed_them(page: Page, tmp_path: Path) -> None:
    show(page, tmp_path, evaluated(tmp_path / "run", [[0, 0, 0], [0, 0, 1], [1, 1, 1], [1, 0, 1]]))
    page.locator("[name=round]").select_option("Held-out")
    page.get_by_label("Rewards differ").check()
    expect(page.get_by_role("listbox").get_by_role("option")).to_have_text(
        [re.compile(f"task {seed}$") for seed in (1, 3) * 3]
    )


def test_the_baselines_do_not_make_a_task_one_that_training_changed(page: Page, runs: Path) -> None:
    (base, adapter) = (groups(runs / "scored", name) for name in ("base", "adapter"))
    changed = sum(before[0]["reward"] != after[0]["reward"] for before, after in zip(base, adapter, strict=True))
    page.goto((runs / "scored/report.html").as_uri())
    page.get_by_label("Rewards differ").check()
    expect(page.locator(".tally")).to_contain_text(f"{4 * changed} groups")


def test_a_group_that_is_all_wrong_shows_the_right_answer(page: Page, language: Path) -> None:
    wrong = next(group for group in groups(language / "first", "train-*") if not any(it["reward"] for it in group))
    page.goto(f"{(language / 'first/report.html').as_uri()}#groups?run=0&group=train/{wrong[0]['group']}")
    expect(caption(page)).to_contain_text("all rewarded alike")
    expect(page.locator(".expected pre")).to_have_text("e")


def test_a_thought_is_shown_apart_from_the_answer(page: Page, tmp_path: Path) -> None:
    turns = [
        {"reply": "<think>It is 4</think>\n\n4", "answer": "4"},
        {"reply": "<think>It is 4, or", "answer": ""},
        {"reply": "5", "answer": None},
    ]
    write_records(tmp_path / "run/episodes/train-000001.jsonl", [{"step": 1, "group": "g", "turns": turns}])
    write_records(tmp_path / "run/metrics.jsonl", [{"step": 1}])
    show(page, tmp_path, tmp_path / "run")
    expect(page.locator(".thought pre")).to_have_text(["<think>It is 4</think>", "<think>It is 4, or"])
    expect(page.locator(".reply > :last-child")).to_have_text(["4", "No answer followed the thought.", "5"])
    expect(page.locator(".expected")).to_have_count(0)


def test_a_prompt_shows_its_tools_and_earlier_calls(page: Page, tmp_path: Path) -> None:
    prompt = [
        {"role": "user", "content": "Look.", "tools": [{"name": "look", "description": "Looks.", "parameters": {}}]},
        {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "look", "arguments": {"at": 1}}}]},
        {"role": "tool", "content": "Shut.", "name": "look"},
    ]
    episode = {"step": 1, "group": "g", "prompt": prompt, "turns": [{"reply": "5"}]}
    write_records(tmp_path / "run/episodes/train-000001.jsonl", [episode])
    write_records(tmp_path / "run/metrics.jsonl", [{"step": 1}])
    show(page, tmp_path, tmp_path / "run")
    expect(page.locator(".prompt pre")).to_have_text(["look Looks. {}", "Look.", 'look {"at":1}', "Shut."])


def test_a_judges_reasons_are_shown_as_text_under_their_episodes(page: Page, tmp_path: Path) -> None:
    run = evaluated(tmp_path / "run", [[0.25, 0.75]])
    for step in (0, 1):
        path = run / f"episodes/eval-{step:06}.jsonl"
        write_records(path, [it | {"reasons": {"judge": f"<b>Reason {step}.</b>"}} for it in lines(path)])
    show(page, tmp_path, run)
    expect(page.locator(".detail .reasons pre")).to_have_text(["<b>Reason 0.</b>", "<b>Reason 1.</b>"])
