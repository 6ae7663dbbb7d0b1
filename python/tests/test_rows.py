"""Nothing in a row is dropped, and its copies are known."""

import json
import random

import pytest

from support import environment, said
from troupe import Episode, InputError, Observation, Scenario, from_trl
from troupe._fingerprint import Digests, digest
from troupe._trl.episode import TrlEpisode
from troupe._wire import messages as pb

USER = {"role": "user", "content": "Go."}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {}}}]


def trl(rows, **options):
    return from_trl(train_dataset=rows, reward_funcs=lambda **_: [1], **{"eval_fraction": 0} | options)


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"prompt": [USER | {"name": "Ann"}]}, "`name`"),
        ({"prompt": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}, USER]}, "`tool_calls`"),
        ({"prompt": [USER, {"role": "assistant", "tool_calls": TOOLS}]}, "no result"),
        ({"prompt": [{"role": "assistant", "content": "", "reasoning_content": "Hm"}, USER]}, "`reasoning_content`"),
        ({"prompt": [USER | {"tool_call_id": "a"}]}, "`tool_call_id`"),
        ({"prompt": [USER | {"content": [{"type": "text", "text": "a"}, {"type": "audio"}]}]}, "'audio'"),
        ({"prompt": [USER | {"content": [{"type": "text", "text": "a", "image": "cat.png"}]}]}, "`image`"),
        ({"prompt": [USER], "tools": [{"about": "f"}]}, "`tools`"),
        ({"prompt": [USER], "chat_template_kwargs": {"enable_thinking": False}}, "`chat_template_kwargs`"),
        ({"prompt": [USER], "videos": ["cat.mp4"]}, "`videos`"),
    ],
)
def test_what_would_not_reach_the_prompt_is_refused_by_name(row, name):
    with pytest.raises(InputError, match=rf"train_dataset\[0\]: .*{name}"):
        trl([row])


def test_fields_that_hold_nothing_are_no_loss(serve):
    message = {
        "role": "user",
        "content": [{"type": "text", "text": "Go.", "image": None}],
        "name": None,
        "tool_calls": [],
    }
    row = {"prompt": [message], "tools": ["hammer"], "images": [], "chat_template_kwargs": {"enable_thinking": None}}
    assert said(serve(trl([row])).start().opening) == [("user", "Go.")]


def test_a_rows_tools_are_shown_unless_there_are_real_ones(serve):
    def ring():
        """Rings."""

    rows = [{"prompt": [USER], "tools": json.dumps(TOOLS)}]
    assert json.loads(serve(trl(rows)).start().opening.messages[0].fields) == {"tools": TOOLS}
    with pytest.raises(InputError, match="its `tools` would not reach"):
        trl(rows, tools=[ring])


def test_a_row_keeps_its_parts_and_calls_as_they_were_written(serve):
    prompt = [
        USER | {"content": [{"type": "text", "text": "Go."}]},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "f", "arguments": '{"x": null}'}]},
        {"role": "tool", "content": "1", "name": "f"},
        {"role": "assistant", "content": "It is"},
    ]
    row = {"prompt": prompt, "reward_model": {"ground_truth": ["1", "one"]}}
    env = trl([row])
    opening = serve(env).start().opening
    assert env.task("default", "train", 0).item == row and opening.expected == "1 | one"
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": None}}}
    assert json.loads(opening.messages[1].fields) == {"tool_calls": [call]}
    assert said(opening)[::3] == [("user", "Go."), ("assistant", "It is")]


def test_hashing_many_rows_at_once_changes_no_digest():
    rng = random.Random(1)

    def value(depth):
        plain = [None, True, 1, 1.0, -0.0, float("nan"), 2**70, 'é%s"\ud800', "", (1, "a"), {1: 2}, {True: 2}, {3}]
        keys, kind = rng.sample(["a", "%", "é", "B"], rng.randrange(3)), rng.randrange(3) if depth else 0
        members = {key: value(depth - 1) for key in keys if kind}
        return [rng.choice(plain), list(members.values()), members][kind]

    items = [value(4) for _ in range(3000)]
    assert [it.hex() for it in Digests.of(items)] == list(map(digest, items))


def test_rows_have_the_fingerprint_and_the_split_of_a_plain_list():
    """The last row brings a column after the first batch has been hashed."""
    rows = [{"prompt": f" é{n % 700}", "n": n} for n in range(1200)] + [{"prompt": [USER], "late": 1}]
    env = trl(rows, eval_fraction=0.2, version="1")
    [(train, held_out)] = [(list(it.train), list(it.eval)) for it in env.scenarios]
    plain = environment(
        TrlEpisode, scenarios=[Scenario("default", train, held_out)], rewards=env.rewards, name="trl", version="1"
    )
    assert plain.fingerprint == env.fingerprint and len(held_out) == 240 and train[0]["late"] is None
    first = min(range(700), key=lambda n: digest([["user", f"é{n}"]]))
    assert first in [row["n"] for row in held_out]
    assert not {str(row["prompt"]) for row in train} & {str(row["prompt"]) for row in held_out}


def openings(client, count, split=pb.SPLIT_TRAIN):
    return [client.start(seed, split).opening for seed in range(count)]


def kinds(found):
    keys = [it.task_key for it in found]
    return [keys.index(key) if key else None for key in keys]


def test_copies_of_a_row_share_a_key_in_either_split_and_its_answer_is_given(serve):
    asked = [("café", 7), ("cafe\u0301 ", 7), ("café", 8), ("tea", 7)]
    rows = [{"prompt": prompt, "answer": answer, "id": at} for at, (prompt, answer) in enumerate(asked)]
    trained = openings(serve(trl(rows)), 4)
    assert kinds(trained) == [0, 0, 2, 3] and [it.expected for it in trained] == ["7", "7", "8", "7"]

    split = trl(rows, eval_dataset=[{"prompt": [{"role": "user", "content": "cafe\u0301"}], "answer": 7}])
    assert [row["prompt"] for row in split.scenarios[0].train] == ["tea"]
    assert openings(serve(split), 1, pb.SPLIT_EVAL)[0].task_key == trained[0].task_key


def test_what_an_environment_hides_tells_rows_apart(serve):
    class Secret:
        def reset(self, **_): ...

    rows = [{"prompt": "Guess.", "word": word} for word in "aab"]
    assert kinds(openings(serve(trl(rows, environment_factory=Secret)), 3)) == [0, 0, 2]


def test_a_class_keys_its_rows_but_not_its_seeds_unless_it_says(serve):
    class Plain(Episode):
        def start(self, task):
            return Observation("go", **({"task_key": "mine", "expected": "it"} if task.item == 9 else {}))

    items = [{"q": "é", "answer": "a"}, {"answer": "a", "q": "e\u0301"}, ("b", 1), 5, {"task_id": 5}, 9]
    found = openings(serve(environment(Plain, scenarios=[Scenario("s", items)])), 6)
    assert kinds(found) == [0, 0, 2, None, None, 5] and [it.expected for it in found] == ["a", "a", "", "", "", "it"]
    with pytest.raises(InputError, match="in both"):
        environment(Plain, scenarios=[Scenario("s", items[:1], items[1:2])])
