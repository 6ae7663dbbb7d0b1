"""Nothing in a row is dropped, and its copies are known."""

import json

import pytest

from support import environment, said
from troupe import Episode, InputError, Observation, Scenario, from_trl
from troupe._wire import messages as pb

USER = {"role": "user", "content": "Go."}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {}}}]


def trl(rows, **options):
    return from_trl(train_dataset=rows, reward_funcs=lambda **_: [1], **{"eval_fraction": 0} | options)


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"prompt": [USER | {"name": "Ann"}]}, "`name`"),
        ({"prompt": [{"role": "assistant", "tool_calls": TOOLS}, USER]}, "`tool_calls`"),
        ({"prompt": [{"role": "assistant", "content": "", "reasoning_content": "Hm"}, USER]}, "`reasoning_content`"),
        ({"prompt": [{"role": "tool", "content": "1", "tool_call_id": "a"}]}, "`tool_call_id`"),
        ({"prompt": [USER | {"content": [{"type": "text", "text": "a"}, {"type": "audio"}]}]}, "'audio'"),
        ({"prompt": [USER | {"content": [{"type": "text", "text": "a", "image": "cat.png"}]}]}, "`image`"),
        ({"prompt": [USER], "tools": TOOLS}, "`tools`"),
        ({"prompt": [USER], "tools": json.dumps(TOOLS)}, "`tools`"),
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
