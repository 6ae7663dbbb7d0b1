"""Opens reports, and finds their parts."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import Locator, Page, expect
from report_runs import learner, number


def show(page: Page, folder: Path, *runs: Path) -> str:
    said = learner(folder, "report", *runs, "--out", "page.html")
    page.goto((folder / "page.html").as_uri())
    return said


def chart(page: Page, title: str) -> Locator:
    return page.locator("figure").filter(has=page.get_by_role("heading", name=title, exact=True))


def click_dot(page: Page, title: str, line: int, dot: int) -> None:
    """With the mouse, on the very middle of the dot."""
    figure = chart(page, title)
    figure.scroll_into_view_if_needed()
    box = figure.locator("g:has(.line)").nth(line).locator("circle").nth(dot).bounding_box()
    assert box
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, delay=50)


def caption(page: Page) -> Locator:
    return page.locator(".detail:not([aria-busy]) > p").first


def open_group(page: Page) -> str:
    """The name of the group that is open, once it has been read."""
    expect(page.locator(".detail:not([aria-busy]) .episodes")).to_be_visible()
    return caption(page).inner_text().split()[0]


def numbers(locator: Locator) -> list[float]:
    expect(locator.first).to_be_visible()
    text = " ".join(locator.all_inner_texts())
    return [number(found) for found in re.findall(r"\N{MINUS SIGN}?\d+\.\d+", text)]


def close_to(values: list[float]) -> object:
    return pytest.approx(values, abs=0.00051)
