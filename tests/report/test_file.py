"""The report as a file, against what the run directory holds."""

import base64
import gzip
import json
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import Page, expect
from report_pages import chart, close_to, numbers, show
from report_runs import OLD_RUN, groups, learner, write_records

from harness import lines

NAMES = {"adapter": "Trained", "base": "Base", "random": "Random", "heuristic": "Heuristic"}


@pytest.mark.parametrize("name", ["first", "scored"])
def test_a_run_ends_with_a_report_whose_verdict_is_its_comparison(page: Page, runs: Path, name: str) -> None:
    page.goto((runs / name / "report.html").as_uri())
    overall = json.loads((runs / name / "comparison.json").read_text())["overall"]
    assert overall["rewards"].keys() == NAMES.keys()
    for policy, reward in overall["rewards"].items():
        row = page.locator(".forest tr").filter(has=page.get_by_role("rowheader", name=NAMES[policy]))
        estimates = [reward, *filter(None, [overall["lift"].get(policy)])]
        assert numbers(row) == close_to([it[part] for it in estimates for part in ("mean", "interval")])
    assert numbers(page.locator(".headline")) == close_to(
        [overall["rewards"][it]["mean"] for it in ("base", "adapter")]
    )

    page.locator("[name=round]").select_option("Held-out")
    titles = list(NAMES.values()) if name == "scored" else ["Step 0", "Step 6", "Step 12"]
    expect(page.locator(".episodes thead th")).to_contain_text(titles)


@pytest.mark.parametrize(
    ("base", "random", "words"),
    [
        (0.2, 0.2, "rose from 0.500 to 0.250$"),
        (0.2, 0.1, "does not clearly beat random"),
        (0.2, -0.2, "does not beat random"),
        (-0.2, 0.2, "fell"),
        (0.1, 0.2, "No clear"),
    ],
)
def test_the_headline_claims_only_what_the_intervals_allow(
    page: Page, tmp_path: Path, base: float, random: float, words: str
) -> None:
    run = Path(shutil.copytree(OLD_RUN, tmp_path / "run"))
    comparison = json.loads((run / "comparison.json").read_text())
    comparison["overall"]["lift"] = {
        "base": {"mean": base, "interval": 0.15, "tasks": 8},
        "random": {"mean": random, "interval": 0.15, "tasks": 8},
    }
    (run / "comparison.json").write_text(json.dumps(comparison))
    show(page, tmp_path, run)
    expect(page.locator(".headline")).to_have_text(re.compile(words))


def test_the_keyboard_goes_from_a_point_of_a_curve_to_its_episodes(page: Page, runs: Path) -> None:
    page.goto((runs / "first/report.html").as_uri())
    reward = chart(page, "Training reward")
    expect(reward.locator("path").first).to_be_attached()
    reward.get_by_role("group").focus()
    for key in ("Home", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    assert numbers(reward.locator(".tip")) == close_to([lines(runs / "first/metrics.jsonl")[2]["reward_mean"]])
    for key in ("Enter", "ArrowDown"):
        page.keyboard.press(key)
    expect(page.locator(".tally")).to_have_text("5 groups, 20 episodes")

    group = [group for group in groups(runs / "first") if group[0]["group"].startswith("train-3.")][1]
    group.sort(key=lambda episode: -episode["reward"])
    for _ in ("as chosen", "from the page's address"):
        expect(page.locator(".detail > p").first).to_contain_text(group[0]["group"])
        assert numbers(page.locator(".episodes .reward")) == close_to([episode["reward"] for episode in group])
        assert numbers(page.locator(".episodes .advantage")) == close_to([episode["advantage"] for episode in group])
        for column, episode in enumerate(group, start=2):
            replies = page.locator(f".episodes td:nth-child({column}) .reply pre")
            expect(replies).to_have_text([turn["reply"] for turn in episode["turns"]])
        page.reload()


def test_filters_find_what_the_transcripts_hold(page: Page, runs: Path, tmp_path: Path) -> None:
    run = Path(shutil.copytree(runs / "first", tmp_path / "run"))
    # As played, every episode runs out of turns.
    for path in run.glob("episodes/train-*[13579].jsonl"):
        write_records(path, [it | {"stop_reason": "done"} if it["episode"] == 2 else it for it in lines(path)])
    show(page, tmp_path, run)
    left = groups(run)
    stop, scenario = "done", left[0][0]["task"]["scenario"]
    for name, value, keeps in [
        ("from", "2", lambda episode: episode["step"] >= 2),
        ("to", "11", lambda episode: episode["step"] <= 11),
        ("round", "train", lambda episode: episode["advantage"] is not None),
        ("stop", stop, lambda episode: episode["stop_reason"] == stop),
        ("scenario", scenario, lambda episode: episode["task"]["scenario"] == scenario),
    ]:
        control = page.locator(f"[name={name}]")
        (control.fill if value.isdigit() else control.select_option)(value)
        before, left = len(left), [group for group in left if any(map(keeps, group))]
        assert 0 < len(left) < before, name
        expect(page.locator(".tally")).to_have_text(re.compile(f"^{len(left)} groups?, {sum(map(len, left))} episodes"))
    page.locator("[name=from]").fill("99")
    expect(page.locator(".detail")).to_have_text("No group matches these filters.")


def test_episodes_that_went_the_same_way_share_a_column(page: Page, tmp_path: Path) -> None:
    plays = [("no", 0), ("yes", 1), ("no", 0), ("No", 0)]
    lines = [
        {"step": 1, "group": "g", "episode": place, "reward": reward, "turns": [{"reply": reply}]}
        for place, (reply, reward) in enumerate(plays)
    ]
    write_records(tmp_path / "run/episodes/train-000001.jsonl", lines)
    write_records(tmp_path / "run/metrics.jsonl", [{"step": 1}])
    show(page, tmp_path, tmp_path / "run")
    expect(page.locator(".episodes thead th")).to_contain_text(["Episode 1", "Episodes 0, 2", "Episode 3"])
    expect(page.locator(".reply pre")).to_have_text(["yes", "no", "No"])


def test_runs_overlay_and_fit_a_narrow_dark_window(page: Page, runs: Path, tmp_path: Path) -> None:
    show(page, tmp_path, runs / "first", runs / "second", runs / "scored", OLD_RUN)
    expect(page.locator("h1")).to_have_text(["first", "second", "scored", "run-format-1"])
    expect(page.locator("#verdict")).to_contain_text("their rewards do not compare")
    lines = chart(page, "Training reward").locator(".line:not(.raw)")
    expect(lines).to_have_count(3)
    page.get_by_label("second", exact=True).uncheck()
    expect(lines).to_have_count(2)
    differing = page.get_by_role("region", name="Settings that differ").get_by_role("row")
    expect(differing.filter(has_text="train.steps").locator("td")).to_have_text(["12", "6", "2"])
    page.locator("[name=run]").select_option("run-format-1")
    expect(page.locator(".tally")).to_have_text("12 groups, 24 episodes")

    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light
    page.get_by_role("button", name="light and dark").press("Enter")
    assert page.evaluate(background) == light
    page.set_viewport_size({"width": 360, "height": 700})
    expect(chart(page, "Training reward").locator(".grid").first).to_have_attribute("x2", re.compile(r"^2\d\d$"))
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_what_a_run_wrote_stays_text(page: Page, tmp_path: Path) -> None:
    text = "</script><!--<script><img src=x onerror=document.title=1>&amp;\"'${1}\u2028]]>--></pre>"
    run, table = tmp_path / "<img src=x>", {text: 1.0, "__proto__": 2.0}
    said = [{"role": text, "content": text}]
    episode = {
        "step": 1, "group": text, "task": {"scenario": text, "seed": 2**64 - 1}, "stop_reason": text, "rewards": table,
        "metrics": table, "prompt": said, "turns": [{"reply": text * 20, "rewards": table, "observation": said}],
    }  # fmt: skip
    write_records(run / "episodes/train-000001.jsonl", [episode])
    write_records(run / "metrics.jsonl", [{"step": 1, text: 1, "rewards": table, "stop_reasons": table, "episodes": 1}])
    diagnosis = {"cause": text, "step": 1, "problem": text, "advice": text}
    (run / "diagnoses.json").write_text(json.dumps({"format": 1, "diagnoses": [diagnosis]}))
    (run / "run.toml").write_text(f"model.name = {json.dumps(text)}")
    show(page, tmp_path, run)

    page.get_by_role("button", name="Show all").click()
    assert page.locator(".detail pre").all_text_contents() == [text, text * 20, text]
    expect(page.locator(".detail h3")).to_contain_text(str(2**64 - 1))
    for place in (".facts", ".diagnoses", ".legend", "[name=scenario]", "[role=option]", ".totals"):
        assert text in "".join(page.locator(place).all_text_contents()), place
    assert page.locator("img").count() == 0 and page.title().startswith(run.name)
    # Even a mistake in the page could not turn text into markup.
    attempt = "() => { try { document.createElement('p').innerHTML = '<b>' } catch (error) { return error.name } }"
    assert page.evaluate(attempt) == "TypeError"


def test_a_torn_run_shows_what_it_has_and_says_what_it_lacks(page: Page, runs: Path, tmp_path: Path) -> None:
    run = Path(shutil.copytree(runs / "first", tmp_path / "torn"))
    for name in ("metrics.jsonl", "eval.jsonl", "episodes/train-000012.jsonl"):
        (run / name).write_bytes((run / name).read_bytes()[:-40])
    whole = (run / "episodes/train-000001.jsonl").read_bytes().splitlines(keepends=True)
    (run / "episodes/train-000001.jsonl").write_bytes(b"".join([whole[0], b"\0\xff\n", *whole[2:]]))
    (run / "diagnoses.json").write_text("{")
    said = show(page, tmp_path, run)

    for words in (
        "A line of metrics.jsonl",
        "A line of eval.jsonl",
        "2 lines of the transcripts",
        "diagnoses.json is left",
    ):
        assert words in said
        expect(page.locator("#verdict")).to_contain_text(words)
    expect(page.locator(".facts")).to_contain_text("unfinished, at step 11 of 12")
    assert numbers(page.locator(".headline")) == close_to(
        [it["reward_mean"] for it in lines(runs / "first/eval.jsonl")[:2]]
    )
    expect(page.locator(".tally")).to_contain_text(f" {sum(map(len, groups(runs / 'first'))) - 2} episodes")


def test_every_group_of_a_report_with_many_chunks_can_be_read(page: Page, tmp_path: Path) -> None:
    run, steps = tmp_path / "long", range(1, 54)
    write_records(run / "metrics.jsonl", [{"step": step} for step in steps])
    for step in steps:
        turns = [{"reply": f"reply {step}", "observation": [{"role": "user", "content": "é" * 12_000}]}]
        write_records(run / f"episodes/train-{step:06}.jsonl", [{"step": step, "group": f"g{step}", "turns": turns}])
    show(page, tmp_path, run)
    for step in reversed(steps):
        expect(page.locator(".reply pre")).to_have_text(f"reply {step}")
        page.get_by_role("listbox").press("ArrowDown")
    assert page.locator("script[id^=chunk]").count() > 3

    (tmp_path / "cut.html").write_bytes((tmp_path / "page.html").read_bytes()[:-100])
    page.goto((tmp_path / "cut.html").as_uri())
    expect(page.locator(".reply pre")).to_have_text("reply 53")
    page.get_by_role("listbox").press("End")
    expect(page.locator(".detail")).to_contain_text("this file has been cut short")


def test_a_file_that_is_cut_short_anywhere_says_so(page: Page, runs: Path, tmp_path: Path) -> None:
    whole = (runs / "first/report.html").read_bytes()
    parts = (b"<main", b"<script>", b'id="runs"', b'id="index-0"', b'id="chunk-0"')
    for length in [*(whole.index(part) + 50 for part in parts), 66_000, len(whole) - 50]:
        (cut := tmp_path / f"{length}.html").write_bytes(whole[:length])
        page.goto(cut.as_uri())
        expect(page.get_by_text("this file has been cut short").first).to_be_in_viewport()
    # Half a style sheet breaks the security policy, which fails the test's own page.
    other = page.context.new_page()
    (cut := tmp_path / "style.html").write_bytes(whole[: whole.index(b"</style>")])
    other.goto(cut.as_uri())
    expect(other.get_by_text("this file has been cut short")).to_be_in_viewport()
    page.goto((runs / "first/report.html").as_uri())
    expect(page.locator(".episodes")).to_be_visible()
    expect(page.get_by_text("cut short")).to_have_count(0)


def test_a_page_is_replaced_whatever_the_case_of_its_name(page: Page, runs: Path, tmp_path: Path) -> None:
    for name in ("first", "second"):
        learner(tmp_path, "report", runs / name, "--out", "UP.HTML")
    page.goto((tmp_path / "UP.HTML").as_uri())
    expect(page.locator("h1")).to_have_text("second")


@pytest.mark.parametrize("log", ["metrics.jsonl", "eval.jsonl"])
def test_a_run_whose_only_line_is_torn_has_a_report(page: Page, tmp_path: Path, log: str) -> None:
    (tmp_path / "run/episodes").mkdir(parents=True)
    (tmp_path / "run" / log).write_text('{"step": 1, "rew')
    show(page, tmp_path, tmp_path / "run")
    expect(page.locator("#verdict")).to_contain_text(f"A line of {log} is incomplete")
    expect(page.locator(".detail")).to_have_text("There are no transcripts to show.")


@pytest.mark.parametrize("reward", [None, 1e200, -1.7e308, 5e-324])
def test_any_reward_that_a_run_can_write_is_drawn(page: Page, tmp_path: Path, reward: float | None) -> None:
    run = Path(shutil.copytree(OLD_RUN, tmp_path / "run"))
    for path in run.rglob("*.jsonl"):
        write_records(path, [it | {"reward": reward, "reward_mean": reward, "reward_std": None} for it in lines(path)])
    show(page, tmp_path, run)
    expect(page.locator(".forest tbody th")).to_have_text(["Trained", "Base"])
    expect(page.locator(".reply pre").first).to_be_visible()
    assert not re.search("NaN|Infinity|undefined", page.locator("main").inner_html())


def test_secrets_in_an_old_run_file_do_not_reach_the_report(page: Page, tmp_path: Path) -> None:
    run = Path(shutil.copytree(OLD_RUN, tmp_path / "run"))
    with (run / "run.toml").open("a") as settings:
        settings.write("""
            urls = ["https://me:sesame@example.invalid"]
            headers = { Authorization = "Bearer sesame" }
            reset = { api_key = "sesame", level = 3 }
            mix.other = { headers = { X-Key = "sesame" }, reset = { api_key = "sesame" } }
        """)
    show(page, tmp_path, run)
    expect(page.locator("#settings")).to_contain_text("env.options.reset.level")
    text = (tmp_path / "page.html").read_bytes()
    blocks = [gzip.decompress(base64.b64decode(it)) for it in re.findall(rb'"application/gzip" id=.*?>(.*?)<', text)]
    assert blocks and not any(b"sesame" in part for part in [text, *blocks])


def test_a_plain_fine_tune_has_a_verdict_and_a_curve_of_its_loss(page: Page, language: Path, tmp_path: Path) -> None:
    write_records(tmp_path / "good.jsonl", [{"prompt": f"Other {row}", "completion": "e"} for row in range(120)])
    settings = ["train.steps=0", f"warm_start.data={tmp_path}/good.jsonl", "warm_start.learning_rate=0.01"]
    learner(language, "--config=run.toml", f"--out={tmp_path}/run", *(f"--set={it}" for it in settings))
    page.goto((tmp_path / "run/report.html").as_uri())
    expect(page.locator(".headline")).to_contain_text("to 1.000")
    expect(page.locator(".facts")).to_contain_text("a warm start of 30 steps on 120 conversations")
    expect(page.locator(".forest .subject")).to_contain_text("Warm start")
    loss = chart(page, "Warm start loss")
    loss.get_by_role("group").focus()
    page.keyboard.press("Home")
    first = json.loads((tmp_path / "run/warm_start.json").read_text())["steps"][0]["loss"]
    assert numbers(loss.locator(".tip")) == close_to([first])
