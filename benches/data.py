"""Time the start on a large dataset, and its peak memory, against `datasets`.

python benches/data.py --rows 1000000

Each format is read by the `dataset` environment, by `troupe.from_trl`, and by `datasets` with an empty cache. Troupe
checks every row, hashes it and holds out a fifth. `datasets` is timed twice: as it loads and splits the file, which
reads no row in Python, and as it then also gives each row once.
"""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from runs import REPOSITORY, execute, positive, print_table

FORMATS = {"parquet": "parquet", "jsonl": "json", "csv": "csv"}
WORDS = ["apples", "crate", "each", "farmer", "half", "how", "left", "many", "more", "sells", "than", "the", "twice"]
LOAD = """import datasets, sys
splits = datasets.load_dataset(sys.argv[2], data_files=sys.argv[1], split="train").train_test_split(0.2)
"""
PROGRAMS = {
    "`from_trl`": "import sys, troupe; troupe.from_trl(train_dataset=sys.argv[1], reward_funcs=len, version='1')",
    "`datasets`": LOAD,
    "`datasets`, every row": LOAD + "sum(len(batch) for it in splits.values() for batch in it.iter(1000))",
}


def write(folder: Path, shape: str, count: int) -> None:
    import pandas

    rng = random.Random(0)

    def row(index: int) -> dict[str, Any]:
        question, answer = f"{' '.join(rng.choices(WORDS, k=30))} {index}?", str(rng.randrange(10_000))
        if shape == "flat":
            return {"prompt": question, "answer": answer}
        nested = {"reward_model": {"style": "rule", "ground_truth": answer}, "extra_info": {"index": index}}
        return {"prompt": [{"role": "user", "content": question}], **nested}

    frame = pandas.DataFrame(map(row, range(count)))
    frame.to_parquet(folder / "rows.parquet")
    frame.to_json(folder / "rows.jsonl", orient="records", lines=True)
    frame.to_csv(folder / "rows.csv", index=False)


def measure(command: list[str | Path]) -> str:
    with tempfile.TemporaryDirectory() as home:
        finished = execute(command, {"HF_HOME": home, "HF_HUB_OFFLINE": "1"})
        return f"{time.time() - finished.launched:.1f} s, {finished.peak_rss_mib:,.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--learner", type=Path, default=REPOSITORY / "target/release/learner")
    parser.add_argument("--rows", type=positive, default=1_000_000)
    parser.add_argument("--shapes", nargs="+", choices=["flat", "verl"], default=["flat", "verl"])
    parser.add_argument("--match", choices=["text", "numeric", "math"], default="math")
    parser.add_argument("--write", type=Path, metavar="DIR", help="only write the first shape's files there")
    args = parser.parse_args()
    if args.write:
        return write(args.write, args.shapes[0], args.rows)
    table = []
    for shape in args.shapes:
        with tempfile.TemporaryDirectory() as folder:
            # In a process of its own, since a child's peak memory starts at its parent's.
            execute([sys.executable, __file__, "--write", folder, "--shapes", shape, "--rows", str(args.rows)])
            field = "answer" if shape == "flat" else "reward_model.ground_truth"
            for extension, builder in FORMATS.items():
                rows, run = Path(folder, f"rows.{extension}"), Path(folder, "run.toml")
                options = f'train = "{rows.name}", answer_field = "{field}", match = "{args.match}"'
                run.write_text(f'env = {{ name = "dataset", options = {{ {options} }} }}')
                # With nothing typed, it ends once it has shown its first task.
                play: list[str | Path] = ["sh", "-c", 'exec "$0" play --config "$1" </dev/null']
                commands = [[*play, args.learner.with_name("env-server"), run]]
                commands += [[sys.executable, "-c", program, rows, builder] for program in PROGRAMS.values()]
                table.append([f"{shape}, {extension}", f"{rows.stat().st_size / 2**20:,.0f}", *map(measure, commands)])
    print_table(["Rows", "File, MiB", "`dataset`", *PROGRAMS], table)
    return None


if __name__ == "__main__":
    main()
