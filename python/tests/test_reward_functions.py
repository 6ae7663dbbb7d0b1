"""A dataset with reward functions."""

import functools
import json
from types import SimpleNamespace

import grpc
import pytest

from support import said
from troupe import InputError, from_trl
from troupe._wire import messages as pb

ROWS = [{"prompt": f"question {n}", "answer": str(n)} for n in range(10)]


def correct(completions, answer, **_):
    return [completion == it for completion, it in zip(completions, answer, strict=True)]


def trl(reward_funcs=correct, **options):
    return from_trl(**{"train_dataset": ROWS, "reward_funcs": reward_funcs, "eval_fraction": 0} | options)


def splits(environment):
    (scenario,) = environment.scenarios
    return [[row["prompt"] for row in part] for part in (scenario.train, scenario.eval)]


def test_completions_take_the_form_of_their_prompts_and_columns_are_lists(serve):
    seen = []
    chat = [{"role": "system", "content": "s"}, {"role": "user", "content": [{"type": "text", "text": "u"}]}]
    rows = [{"prompt": "p", "level": 3, "completion": "hidden"}, {"prompt": chat, "tests": ["t"]}]
    client = serve(trl(lambda **kwargs: seen.append(kwargs) or [1], train_dataset=rows))
    for seed, opening in enumerate([[("user", "p")], [("system", "s"), ("user", "u")]]):
        stream = client.start(seed)
        assert said(stream.opening) == opening and stream.say("r").done
    names = ["prompts", "completions", "level", "tests"]
    assert [seen[0][name] for name in names] == [["p"], ["r"], [3], [None]]
    assert [seen[1][name] for name in names] == [[chat], [[{"role": "assistant", "content": "r"}]], [None], [["t"]]]
    assert set(seen[0]) == {*names, "completion_ids", "trainer_state", "log_extra", "log_metric"}


def test_names_weights_missing_rewards_and_metrics(serve):
    def constant(value, log_metric, log_extra, **_):
        log_metric("logged", 1 if value is None else 4)
        log_extra("column", ["text"])
        return [value]

    class Judge:
        async def __call__(self, **_):
            return (float("nan"),)

    functions = [correct, functools.partial(constant, value=3), functools.partial(constant, None), Judge()]
    client = serve(trl(functions, reward_weights=[1, 0.5, 1, 1]))
    assert client.describe().reward_names == ["correct", "constant", "constant_2", "Judge"]
    last = client.start(4).say("4")
    assert last.rewards == {"correct": 1, "constant": 1.5}
    assert last.metrics == {"logged": 2.5, "constant/unweighted": 3}


def swallows(completion_ids, **_):
    try:
        return [len(ids) for ids in completion_ids]
    except Exception:
        return [0]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda **_: 1.0, "must return a list of 1"),
        (lambda **_: [1, 2], "must return a list of 1"),
        (lambda **_: ["1"], "not a number"),
        (lambda **_: [-float("inf")], "not finite"),
        (lambda completions: [1], "unexpected keyword"),
        (swallows, "tokenizer="),
        (lambda trainer_state, **_: [getattr(trainer_state, "global_step", 0)], "`trainer_state` is not available"),
    ],
)
def test_what_cannot_be_scored_is_an_error(serve, function, cause):
    with pytest.raises(grpc.RpcError) as caught:
        serve(trl(function)).start().say("r")
    assert caught.value.code() == grpc.StatusCode.INTERNAL and cause in caught.value.details()


def test_a_tokenizer_and_a_state_can_be_given(serve):
    tokenizer = SimpleNamespace(encode=lambda text, add_special_tokens: list(text.encode()), eos_token_id=2)

    def total(completion_ids, trainer_state, **_):
        return [sum(completion_ids[0]) + trainer_state.global_step]

    client = serve(trl(total, tokenizer=tokenizer, trainer_state=SimpleNamespace(global_step=1000)))
    assert client.start().say("ab").rewards == {"total": 1000 + 97 + 98 + 2}
    assert client.start().say("ab", cut_off=True).rewards == {"total": 1000 + 97 + 98}


def test_a_column_of_text_and_numbers_is_named(caplog):
    trl(train_dataset=[*ROWS, {"prompt": "p", "answer": 3}])
    assert "`answer` holds both" in caplog.text


def test_a_long_wait_for_the_main_thread_is_explained_once(serve, caplog, monkeypatch):
    monkeypatch.setattr("troupe._worker._LONG_WAIT_SECONDS", -1)
    client = serve(trl())
    assert client.start(0).say("0").done and client.start(1).say("0").done
    assert caplog.text.count('main_thread="none"') == 1


def test_the_random_policy_guesses_training_answers(serve):
    client = serve(trl(train_dataset=ROWS[:2], eval_dataset=ROWS[2:]))
    guesses = {client.start(0, pb.SPLIT_EVAL).baseline(seed=seed).baseline_reply.text for seed in range(20)}
    assert guesses == {"0", "1"}


def test_equal_prompts_stay_on_one_side_whatever_their_order():
    rows = [{"prompt": f"q{n % 20}" + " " * (n // 20), "id": n} for n in range(60)]
    train, held_out = splits(trl(train_dataset=rows, eval_fraction=0.25))
    assert (len(train), len(held_out)) == (45, 15)
    assert not {it.strip() for it in train} & {it.strip() for it in held_out}
    assert set(splits(trl(train_dataset=rows[::-1], eval_fraction=0.25))[1]) == set(held_out)


def test_training_rows_that_are_held_out_are_left_out(caplog):
    held_out = [{"prompt": [{"role": "user", "content": "question 0"}]}]
    assert splits(trl(train_dataset=ROWS[:2], eval_dataset=held_out))[0] == ["question 1"]
    assert "left out 1 of 2" in caplog.text
    named = trl(eval_dataset={"near": ROWS[:1], "far": ROWS[1:3]}).scenarios
    assert [(it.name, len(it.train), len(it.eval)) for it in named] == [
        ("default", 7, 0),
        ("near", 0, 1),
        ("far", 0, 2),
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"train_dataset": []}, "no rows"),
        ({"train_dataset": None}, "required"),
        ({"train_dataset": iter(ROWS)}, "no length"),
        ({"train_dataset": {"train": ROWS}}, "one split"),
        ({"train_dataset": [ROWS[0], {"question": "q"}]}, r"train_dataset\[1\]: .*'question'"),
        ({"train_dataset": [{"prompt": " "}]}, "empty"),
        ({"train_dataset": [{"prompt": 3}]}, "text or a list"),
        ({"train_dataset": [{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}]}, "must be text"),
        ({"train_dataset": [{"prompt": "p", "image": "cat.png"}]}, "image"),
        ({"train_dataset": "absent.jsonl"}, "cannot read absent.jsonl"),
        ({"train_dataset": ROWS[:1] * 3, "eval_fraction": 0.2}, "one distinct task"),
        ({"eval_dataset": ROWS}, "also in eval_dataset"),
        ({"eval_fraction": 1}, "below 1"),
        ({"reward_funcs": "org/reward-model"}, "reward model"),
        ({"reward_funcs": []}, "nothing gives a reward"),
        ({"reward_weights": [1, 2]}, "one for each"),
    ],
)
def test_wrong_input_is_refused_at_the_start(options, cause):
    with pytest.raises(InputError, match=cause):
        trl(**options)


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r")])
def test_a_file_is_the_same_as_its_rows(tmp_path, encoding, end):
    rows, path = [*ROWS, {"prompt": "é\u2028x", "answer": "1"}], tmp_path / "rows.jsonl"
    path.write_bytes("".join(json.dumps(row, ensure_ascii=False) + end for row in rows).encode(encoding))
    assert trl(train_dataset=path).fingerprint == trl(train_dataset=rows).fingerprint


@pytest.mark.parametrize("line", [b'{"prompt": "a"', b"[1]", b'{"prompt": "\xe9"}', b"[" * 100_000], ids=range(4))
def test_a_bad_line_is_named(tmp_path, line):
    (tmp_path / "rows.jsonl").write_bytes(b'{"prompt": "a"}\n\n' + line)
    with pytest.raises(InputError, match=r"rows\.jsonl:3: "):
        trl(train_dataset=tmp_path / "rows.jsonl")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_an_encoding_is_never_guessed(tmp_path, encoding):
    rows, path = [*ROWS, {"prompt": "é€", "answer": "1"}], tmp_path / "rows.jsonl"
    path.write_bytes("\r".join(json.dumps(row, ensure_ascii=False) for row in rows).encode(encoding))
    with pytest.raises(InputError, match=rf"rows\.jsonl:{11 if encoding != 'utf-32' else 1}: .*encoding="):
        trl(train_dataset=path)
    if encoding != "utf-32":
        assert trl(train_dataset=path, encoding=encoding).scenarios[0].train == rows


def test_a_mark_outranks_the_setting_and_a_nul_is_refused(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_bytes('{"prompt": "é"}'.encode("utf-8-sig"))
    assert splits(trl(train_dataset=path, encoding="cp1252"))[0] == ["é"]
    path.write_bytes('{"prompt": "e"}'.encode("utf-16-le"))
    with pytest.raises(InputError, match=r"rows\.jsonl:1: .*NUL.*encoding="):
        trl(train_dataset=path)
    with pytest.raises(InputError, match="encoding is 'klingon'"):
        trl(train_dataset=path, encoding="klingon")


def test_the_fingerprint_follows_the_data_and_the_scoring():
    changed = [
        trl(),
        trl(train_dataset=[*ROWS[:-1], {**ROWS[-1], "answer": "x"}]),
        trl(train_dataset=ROWS[::-1]),
        trl(eval_fraction=0.2),
        trl(reward_weights=[2]),
        trl(functools.partial(correct, level=1)),
        trl(functools.partial(correct, level=2)),
        trl(lambda **_: [0]),
        trl(lambda **_: [1]),
    ]
    assert len({it.fingerprint for it in changed}) == len(changed)
    assert trl(lambda **_: [2], version=changed[-1].version).fingerprint == changed[-1].fingerprint
    assert trl(train_dataset=ROWS[1:], version=changed[0].version).fingerprint != changed[0].fingerprint
