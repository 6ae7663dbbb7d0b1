"""The pages name only settings that exist."""

import re
import tomllib

import pytest

from harness import ROOT

SETTINGS = set(re.findall(r"^\| `([\w.]+)` \|", (ROOT / "docs/reference/settings.md").read_text(), re.MULTILINE))
TABLES = {name.partition(".")[0] for name in SETTINGS if "." in name}


@pytest.mark.parametrize("name", ["from-trl.md", "python.md"])
def test_every_setting_on_the_page_has_a_row_in_the_reference(name):
    page = (ROOT / "docs/guides" / name).read_text()
    named = set(re.findall(rf"(?<![\w./-])((?:{'|'.join(TABLES)})\.\w+)", page)) - {"eval.jsonl", "objective.md"}
    for block in re.findall(r"```toml\n(.*?)```", page, re.DOTALL):
        for key, value in tomllib.loads(block).items():
            named |= {f"{key}.{inner}" for inner in value} if isinstance(value, dict) else {key}
    assert named and named - SETTINGS == set()
