"""Files, globs and datasets on the Hub give the rows that `datasets` does, to `from_trl` and to `dataset` alike."""

import gzip
import io
import json
import random
import sys

import datasets
import numpy
import pytest

import hub
from harness import ROOT, lines
from support import Client, said
from troupe import InputError, from_trl
from troupe._trl import literal

FIXTURES = ROOT / "tests/fixtures/datasets"


def trl(data, **options):
    return from_trl(train_dataset=data, reward_funcs=lambda **_: [1], **{"eval_fraction": 0, "version": "1"} | options)


def rows(data, **options):
    return list(trl(data, **options).scenarios[0].train)


@pytest.mark.parametrize("name", ["verl.parquet", "verl-zstd.parquet", "verl-numpy.csv", "verl-pandas.csv"])
def test_every_format_gives_the_same_columns(name):
    found = [{column: it for column, it in row.items() if column != "Unnamed: 0"} for row in rows(FIXTURES / name)]
    assert found == lines(FIXTURES / "verl.jsonl")


@pytest.mark.parametrize("name", ["calls.jsonl", "calls.parquet", "calls-json.parquet", "calls-pandas.csv"])
def test_calls_and_tools_are_sent_without_arrows_padding(serve, name):
    _, row = lines(FIXTURES / "calls.jsonl")
    sent = serve(trl(FIXTURES / name)).start(1).opening
    assert said(sent) == [("user", "Ask the clock."), ("assistant", ""), ("tool", "7")] and not sent.tools
    fields = [{"tools": row["tools"]}, {"tool_calls": row["prompt"][1]["tool_calls"]}, {"tool_call_id": "a"}]
    assert [json.loads(it.fields) for it in sent.messages] == fields


def test_rewards_get_a_datasets_rows_as_it_gives_them():
    dataset = datasets.Dataset.from_list(lines(FIXTURES / "calls.jsonl")).select([1, 0])
    assert rows(dataset) == list(dataset) and trl(dataset).fingerprint == trl(list(dataset)).fingerprint


def test_a_tables_cells_keep_their_meaning(tmp_path):
    path = tmp_path / "rows.csv"
    text = 'prompt;whole;code;long;real;word;range;json\r\n1;2;007;12345678901234567890;2.5;None;[1, 2];"[""a""]"\r\n'
    path.write_bytes((text + '"[a]\r\nb";;8;1;3;NA;[0, 1];[]\r\n').encode("utf-16"))
    assert [list(row.values()) for row in rows(path)] == [
        ["1", 2, "007", "12345678901234567890", 2.5, "None", "[1, 2]", '["a"]'],
        ["[a]\nb", None, "8", "1", 3.0, "NA", "[0, 1]", "[]"],
    ]


@pytest.mark.parametrize(
    "text",
    [
        "prompt, answer\n\"a, b\", \"['c', 'd']\"\n",
        "\ufeffExport, May\n\nprompt;answer;\n \na, b;['c' 'd'];\n;;\n\ufeffprompt;answer;\n",
        "sep=|\r\nprompt|answer\r\na, b|['c', 'd']",
    ],
)
def test_an_untidy_table_reads_like_a_clean_one(tmp_path, text):
    (tmp_path / "rows.csv").write_bytes(text.encode())
    assert rows(tmp_path / "rows.csv") == [{"prompt": "a, b", "answer": ["c", "d"]}]


@pytest.mark.parametrize(
    ("broken", "words"),
    [
        ("a,1,000", "3 cells but the header has 2"),
        ('a,"b\nc,d', "a quote is not closed"),
        ("answer,prompt", "another order"),
        ("\"[{'role': 'user'\",1", "a message needs"),
    ],
)
def test_a_broken_table_names_its_line(tmp_path, broken, words):
    (tmp_path / "rows.csv").write_text(f'prompt,answer\n"a\nb",1\n{broken}\n')
    with pytest.raises(InputError, match=rf"rows\.csv:4: .*{words}"):
        trl(tmp_path / "rows.csv")


def test_what_python_and_numpy_print_is_read_back():
    rng = random.Random(2)
    for _ in range(500):
        words = ["".join(rng.choices("a'\" \\,)]\né\x07", k=rng.randrange(5))) for _ in range(rng.randrange(1, 30))]
        array, nested = numpy.array(words), {"a": numpy.array(words), "b": None, "c": numpy.array([1.0, -2.5])}
        assert literal.read(str(words)) == literal.read(str(array)) == literal.read(str(list(array))) == words
        assert literal.read(str(nested)) == {"a": words, "b": None, "c": [1, -2.5]}
    for text in ("[a, b]", "[1, 2)", "[(1), 2]", "{1, 2}", "['a' ... 'z']", "[" * 9999):
        assert literal.read(text) is text


def test_a_glob_is_sorted_and_a_name_with_brackets_is_a_file(tmp_path):
    (data := tmp_path / "data [v2]").mkdir()
    for name in ("b.jsonl", "a.jsonl", "[ab].jsonl", ".hidden.jsonl"):
        (data / name).write_text(json.dumps({"prompt": name}))
    (data / "c.json").write_text(json.dumps({"data": [{"prompt": "c"}]}, indent=1))
    (data / "d.jsonl.gz").write_bytes(gzip.compress(b'{"prompt": "d"}'))
    assert [row["prompt"] for row in rows(data / "*.json*")] == ["[ab].jsonl", "a.jsonl", "b.jsonl", "c", "d"]
    assert rows(data / "[ab].jsonl") == [{"prompt": "[ab].jsonl"}]
    for at, name in enumerate(["empty", "verl"]):
        (data / f"[{at}].parquet").write_bytes((FIXTURES / f"{name}.parquet").read_bytes())
    assert len(rows(data / "*.parquet")) == 3
    with pytest.raises(InputError, match="no file matches"):
        trl(data / "*.csv")


def test_a_template_or_a_nested_field_makes_the_prompt(serve):
    row = {"q": "1 + 1 {x}", "m": {"n": 2.5, "a.b": "dot"}, "c": ["é", 3], "z": None}
    user = r'{q} {m.n} {c} {c.0}{z} {{q}} \boxed{} {"a": {q}}}'
    template = [{"role": "user", "content": user}, {"role": "assistant", "content": "It is"}]
    assert said(serve(trl([row], prompt_template=template)).start().opening) == [
        ("user", r'1 + 1 {x} 2.5 ["é",3] é {q} \boxed{} {"a": 1 + 1 {x}}'),
        ("assistant", "It is"),
    ]
    assert rows([row], prompt_field="m.a.b") == [row | {"prompt": "dot"}] and "prompt" not in row
    with pytest.raises(InputError, match=r"train_dataset\[0\]: it has no field `k`; the fields are 'n'"):
        trl([row], prompt_template="{m.k}")
    with pytest.raises(InputError, match="give the answer away"):
        trl([row | {"answer": 2}], prompt_template=r"{q} Write \boxed{answer}.")


def test_a_cell_that_says_prompt_is_no_header(tmp_path):
    (tmp_path / "rows.csv").write_text("question,kind\nOne?,reply\nTwo?,prompt\n")
    assert [it["prompt"] for it in rows(tmp_path / "rows.csv", prompt_field="question")] == ["One?", "Two?"]


@pytest.mark.parametrize("source", [FIXTURES / "verl.parquet", "owner/name"])
def test_a_missing_package_is_named_with_its_command(monkeypatch, source):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match="pip install datasets"):
        trl(source)


def repository(*names, card=None, mark=""):
    """Each data file has two rows, whose prompts say where they are."""
    files = {
        ".gitattributes": b"*.parquet filter=lfs\n",
        **({"README.md": f"---\n{card}\n---\n# Sums".encode()} if card else {}),
    }
    for name in names:
        dataset = datasets.Dataset.from_list([{"prompt": f"{name} {at}{mark}", "answer": at} for at in range(2)])
        write = dataset.to_parquet if ".parquet" in name else dataset.to_csv if ".csv" in name else dataset.to_json
        write(content := io.BytesIO())
        files[name] = gzip.compress(content.getvalue()) if name.endswith(".gz") else content.getvalue()
    return files


CARD = """license: mit
configs:
- config_name: main
  data_files:
  - split: train
    path: main/train-*
  - split: test
    path: [main/z.parquet, main/test-*]
- config_name: hints
  default: true
  data_files: "hints/*.parquet"
- config_name: folder
  data_dir: by name"""
SHARD = "-0000{}-of-00002.parquet"
LISTED = [f"main/train{SHARD.format(1)}", f"main/train{SHARD.format(0)}", "main/z.parquet", "main/test-0.parquet"]
LISTED += ["hints/a.parquet", "by name/train.parquet", "by name/val.parquet"]
# Each dataset's subset, split and revision.
ASKED = [
    ("listed", "main", "train", None),
    ("listed", "main", "test", "v1"),
    ("listed", None, "train", None),
    ("listed", "folder", "validation", None),
    ("sharded", None, "train", None),
    ("sharded", None, "train_sft", None),
    ("folders", None, "train", None),
    ("folders", None, "test", None),
    ("names", None, "train", None),
    ("names", None, "validation", None),
    ("plain", None, "train", None),
]
# `datasets` would also call two hosts besides the Hub: to count the download, and for its viewer's figures.
PEER = """
import datasets, json, sys, troupe
datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
found = []
for name, subset, split, revision in json.loads(sys.argv[1]):
    theirs = list(datasets.load_dataset(f"owner/{name}", subset, split=split, revision=revision))
    chosen = dict(subset=subset, split=split, revision=revision, eval_fraction=0, version="1")
    ours = troupe.from_trl(train_dataset=f"owner/{name}", reward_funcs=len, **chosen)
    assert list(ours.scenarios[0].train) == theirs
    found.append([row["prompt"] for row in theirs])
both = troupe.from_trl(train_dataset="owner/listed", subset="main", eval_split="test", reward_funcs=len).scenarios[0]
assert both.eval[0]["prompt"] == "main/z.parquet 0" and len(both.train) == 4
for wrong in ({"subset": "mian"}, {"subset": "main", "split": "dev"}):
    try:
        troupe.from_trl(train_dataset="owner/listed", reward_funcs=len, **wrong)
    except troupe.InputError as error:
        print(error)
open("found.json", "w").write(json.dumps(found))
"""


def test_a_dataset_on_the_hub_has_the_rows_that_datasets_finds_there(folder):
    sharded = [f"data/{split}{SHARD.format(at)}" for split in ("train", "train_sft") for at in (1, 0)]
    held = {
        "listed": repository(*LISTED, card=CARD),
        "sharded": repository(*sharded, "train.parquet", card="language: [en]"),
        "folders": repository("x/training/b.csv", "train-2/a.csv", "eval/a.csv", "test.csv", "train/.hidden.csv"),
        "names": repository("b_train.jsonl", "train1.jsonl", "a/dev.jsonl.gz", "pretrain.jsonl", "__x__/train.jsonl"),
        "plain": repository("b.parquet", "a/c.parquet", "other.csv") | {"LICENSE": b"Free"},
    }
    revisions = {f"owner/{name}": {"main": files} for name, files in held.items()}
    revisions["owner/listed"]["v1"] = repository(*LISTED, card=CARD, mark=" of old")
    with hub.serving(revisions) as url:
        variables = {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        errors = folder.run(
            sys.executable, "-c", PEER, json.dumps(ASKED), HF_HOME=str(folder.path / "peer"), **variables
        )
        assert "'main', 'hints', 'folder'" in errors and "its splits are `train`, `test`" in errors
        found = json.loads((folder.path / "found.json").read_text())
        for (name, subset, split, revision), prompts in zip(ASKED, found, strict=True):
            options = {
                "train": f"owner/{name}",
                "subset": subset,
                "split": split,
                "revision": revision,
                "eval_fraction": 0,
            }
            settings = [f"env.options.{key} = {json.dumps(it)}" for key, it in options.items() if it is not None]
            (folder.path / "run.toml").write_text("\n".join(['env.name = "dataset"', "eval.every = 0", *settings]))
            with folder.spawn("env-server", "--config", "run.toml", "--bind=127.0.0.1:0", **variables) as server:
                client = Client(server.url())
                count = client.describe().scenarios[0].train_tasks
                assert [said(client.start(seed).opening)[0][1] for seed in range(count)] == prompts, (name, split)
                client.channel.close()
    cached = "import troupe; troupe.from_trl(train_dataset='owner/folders', eval_split='test', reward_funcs=len)"
    folder.run(sys.executable, "-c", cached, HF_HOME=str(folder.path / "peer"))
