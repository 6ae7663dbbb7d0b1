"""Help pages and completions."""

import re
import shlex

import pytest

from harness import attempt

BINARIES = ["learner", "actor", "env-server"]


@pytest.mark.parametrize("name", BINARIES)
def test_every_page_has_examples_and_their_flags_exist(folder, name):
    commands = folder.run(name, "--help").split("Commands:")[1].split("\n\n")[0]
    subcommands = [f"{name} {word}" for word in re.findall(r"(?m)^  (\S+)", commands) if word != "help"]
    assert f"{name} completions" in subcommands
    pages = {command: folder.start(*command.split(), "--help") for command in [name, *subcommands]}
    tries = []
    for command, page in pages.items():
        lines = re.findall(rf"(?m)^  ({command}\b[^>\n]*)", page.exits_with(0).partition("Examples:")[2])
        assert lines, f"{command} has no example"
        # An unknown flag or a bad value is refused before --help is reached.
        tries += [folder.start(*shlex.split(line), "--help") for line in lines]
    for process in tries:
        process.exits_with(0)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("learner ini", "init"),
        ("learner init sup", "support-ops"),
        ("learner sweep --ov", "--over"),
        ("learner eval --policy h", "heuristic"),
        ("actor --kv", "--kv-cache-mib"),
        ("env-server check --log-format j", "json"),
    ],
)
def test_bash_completes(folder, typed, offered):
    name, *_ = words = typed.split()
    script = f"""{folder.run(name, "completions", "bash")}
        COMP_WORDS=({typed}) COMP_CWORD={len(words) - 1}
        $(complete -p {name} | sed -E 's/.*-F ([^ ]+).*/\\1/') {name} {words[-1]} {words[-2]}
        echo "${{COMPREPLY[@]}}"
    """
    assert attempt("bash", stdin=script).stdout.strip() == offered
