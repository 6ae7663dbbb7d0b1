"""A score belongs to one reward: the fingerprint follows every edit, and nothing else."""

import functools
import runpy
import sys

import pytest

from harness import INHERITED, output
from support import environment
from troupe import Episode, Observation, from_trl

FILES = {
    "mine.py": """
import dataclasses, enum, functools, os, pathlib, threading, time, uuid
import troupe
from package import first
from settings import BONUS

HERE, RUN, LOCK, WORDS = pathlib.Path(__file__).parent, uuid.uuid4().hex, threading.Lock(), {"a", "b", "c"}
TABLE = {"a": 10}
TABLE["b"] = 11

def helper(scale=12):
    import lazy
    return scale * 13 + lazy.VALUE + first.value() + BONUS + len([HERE, RUN, LOCK, WORDS, TABLE])

def make(weight):
    began, order = time.time(), list(WORDS)
    return lambda **_: [weight * helper() + 0 * began * len(order)]

class Level(enum.Enum):
    EASY = "easy"

@dataclasses.dataclass
class Limits:
    levels: list = dataclasses.field(default_factory=lambda: [Level.EASY])
    home: pathlib.Path = HERE

class Judge:
    limits = Limits()
    def __init__(self): self.floor, self.process, self.words = 14, str(os.getpid()), {it: it for it in WORDS}
    def __call__(self, **_): return [self.floor]

class Game(troupe.Episode):
    def __init__(self, folder, key): ...
    def start(self, task): return troupe.Observation(str(helper()))

bound = functools.partial(make(15), folder=HERE, key=os.environ["MY_API_KEY"], tags=WORDS, limits=Limits())
theirs = troupe.from_trl(train_dataset=[{"prompt": "p"}], reward_funcs=[bound, Judge()], eval_fraction=0)
game = functools.partial(Game, str(HERE), os.environ["MY_API_KEY"])
ours = troupe.Environment(game, rewards=["r"], scenarios=[troupe.Scenario("s", [1])], max_episodes=90)
print(theirs.fingerprint, ours.fingerprint)
if False: troupe.serve(ours, "127.0.0.1:91")
""",
    "settings.py": "BONUS = 16",
    "lazy.py": "VALUE = 17\nraise SystemExit('it was imported')",
    "package/__init__.py": "",
    "package/first.py": "def value():\n    from .inner.second import VALUE\n    return VALUE",
    "package/inner/second.py": "VALUE = 18",
    "unused.py": "VALUE = 92",
}


def fingerprints(folder, old="", new="", seed=0):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace(old, new))
    env = INHERITED | {"PYTHONHASHSEED": str(seed), "MY_API_KEY": f"a-key-of-day-{seed}"}
    return output(sys.executable, folder / "mine.py", env=env).split()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return fingerprints(tmp_path_factory.mktemp("original"))


@pytest.mark.parametrize("number", range(10, 19))
def test_any_edit_of_the_users_code_changes_it(tmp_path, original, number):
    edited = fingerprints(tmp_path, str(number), "99")
    assert len({*edited, *original}) == 4 and all(it.startswith("py2:") for it in edited)


@pytest.mark.parametrize(
    ("seed", "old", "new"),
    [
        (1, "", ""),
        (2, "\ndef ", "\n\n# Why.\ndef  "),
        (3, '"a"', "'a'"),
        (4, "90", "9"),
        (5, "91", "9"),
        (6, "92", "9"),
    ],
)
def test_processes_folders_keys_comments_ports_and_other_files_do_not(tmp_path, original, seed, old, new):
    assert fingerprints(tmp_path, old, new, seed) == original


def trl(function, **options):
    return from_trl(train_dataset=[{"prompt": "p"}], reward_funcs=function, eval_fraction=0, **options)


class Scaled:
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, **_):
        return [self.scale]


def test_a_function_of_an_installed_package_counts_but_not_its_helpers(tmp_path):
    def version(name, own, helper):
        path = tmp_path / name / "site-packages/theirs.py"
        path.parent.mkdir(parents=True)
        path.write_text(f"def helper(): return {helper}\ndef reward(**_): return [{own} + helper()]")
        return trl(runpy.run_path(path)["reward"]).version

    assert version("a", 1, 1) == version("b", 1, 2) != version("c", 2, 1)


def typed(source):
    """As at a prompt, where code has no file."""
    exec(f"{source}\ndef reward(**_): return [helper()]", scope := {})
    return scope["reward"]


def test_what_a_function_is_bound_to_counts_and_so_does_code_with_no_file():
    def closure(scale):
        return lambda **_: [scale]

    def made():
        functions = [make(scale) for make in (Scaled, closure) for scale in (1, -1, 2)]
        functions += [functools.partial(closure(1), scales=it) for it in ([1 / 3, 1 / 7], [1 / 7, 1 / 3])]
        functions += [typed(f"N = {a}\ndef helper(): return N + {b}") for a, b in [(1 / 3, 1), (1 / 7, 1), (1 / 7, 2)]]
        return [trl(function).version for function in functions]

    assert made() == made() and len(set(made())) == len(made())


def test_a_version_stands_for_the_code_and_vouches_for_it(serve):
    class Plain(Episode):
        def start(self, task):
            return Observation("go")

    for make in (functools.partial(trl, Scaled(1)), functools.partial(environment, Plain)):
        hashed, pinned = serve(make()).describe(), serve(make(version="1")).describe()
        assert hashed.opaque and not pinned.opaque
    # Stored runs hold this.
    assert trl(Scaled(1), version="1").fingerprint == "9b17d3f716e0b3fb088f24cce042ec1e"
