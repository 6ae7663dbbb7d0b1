"""One browser and one set of runs for all the tests."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import Browser, Page, expect, sync_playwright
from report_runs import LANGUAGE, TABULAR, learner, write_records

expect.set_options(timeout=15_000)


@pytest.fixture(scope="session")
def browser() -> Iterator[Browser]:
    program = shutil.which(os.environ.get("CHROMIUM") or "chromium")
    assert program, "there is no Chromium; install it, or set CHROMIUM to its program"
    with sync_playwright() as playwright:
        # No name resolves, so the browser's own services reach nothing.
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=program, args=[offline, "--disable-gpu"])


@pytest.fixture
def page(browser: Browser) -> Iterator[Page]:
    """Fails its test if the page throws, breaks its security policy, or asks for anything but its own source."""
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        page, faults, asked = context.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda said: faults.append(said.text) if "Content Security Policy" in said.text else None)
        page.on("request", lambda request: asked.append(request.url))
        yield page
        assert faults == []
        assert [
            url for url in asked if not url.lower().endswith(".html") and urlsplit(url).hostname != "127.0.0.1"
        ] == []


@pytest.fixture(scope="session")
def runs(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A folder with the runs `first` and `second`, and `scored`, which is from `learner eval`."""
    folder = tmp_path_factory.mktemp("runs")
    (folder / "run.toml").write_text(TABULAR)
    learner(folder, "--config", "run.toml", "--out", "first")
    learner(folder, "--config", "run.toml", "--out", "second", "--set", "train.steps=6", "--set", "seed=1")
    learner(folder, "eval", "--config", "run.toml", "--adapter", "first/adapter", "--out", "scored")
    return folder


@pytest.fixture(scope="session")
def language(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A folder with the run `first`, of a language model on a dataset."""
    folder = tmp_path_factory.mktemp("language")
    (folder / "run.toml").write_text(LANGUAGE)
    write_records(folder / "rows.jsonl", [{"prompt": f"Row {row}", "answer": "e"} for row in range(40)])
    learner(folder, "--config", "run.toml", "--out", "first")
    return folder
