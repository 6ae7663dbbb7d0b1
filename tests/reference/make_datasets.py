"""Writes the same few rows as `datasets`, pandas and pyarrow save them, for the tests of the `dataset` environment.

python tests/reference/make_datasets.py tests/fixtures/datasets
"""

import argparse
import datetime
import decimal
import json
from pathlib import Path
from typing import Any

import datasets
import pandas
import pyarrow
import pyarrow.parquet

COLOURS = [["grey", "gray"], ['it\'s "teal"', "blue-green"], ["écru"]]
WEATHER = {"name": "weather", "description": "Looks out.", "parameters": {"properties": {"city": {"type": "string"}}}}
CLOCK = {"name": "clock", "description": "Tells the time.", "parameters": {"properties": {"zone": {"type": "integer"}}}}


def verl(index: int) -> dict[str, Any]:
    return {
        "data_source": "colours",
        "prompt": [{"role": "system", "content": "One word."}, {"role": "user", "content": f"Colour {index}?\nSay."}],
        "reward_model": {"style": "rule", "ground_truth": COLOURS[index][0]},
        "extra_info": {"index": index, "accepted": COLOURS[index]},
        "answer": COLOURS[index],
    }


def calling(tool: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": tool["name"], "arguments": arguments}, "id": "a"}
    prompt = [
        {"role": "user", "content": f"Ask the {tool['name']}."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "7", "tool_call_id": "a"},
    ]
    return {"prompt": prompt, "tools": [{"type": "function", "function": tool}], "answer": 7}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    out.mkdir(parents=True, exist_ok=True)
    kinds = {
        "verl": list(map(verl, range(len(COLOURS)))),
        "calls": [calling(WEATHER, {"city": "Oslo"}), calling(CLOCK, {"zone": 2})],
    }
    for name, rows in kinds.items():
        (out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        datasets.Dataset.from_list(rows).to_parquet(out / f"{name}.parquet")
        pandas.DataFrame(rows).to_csv(out / f"{name}-pandas.csv")
    datasets.Dataset.from_list(kinds["calls"], on_mixed_types="use_json").to_parquet(out / "calls-json.parquet")
    # Its lists are numpy's arrays.
    datasets.Dataset.from_list(kinds["verl"]).to_csv(out / "verl-numpy.csv")
    table = pyarrow.Table.from_pylist(kinds["verl"])
    for codec in ("none", "gzip", "zstd", "lz4", "brotli"):
        options = {"row_group_size": 2, "data_page_version": "2.0", "store_schema": False, "write_statistics": False}
        pyarrow.parquet.write_table(table, out / f"verl-{codec}.parquet", compression=codec, **options)
    pyarrow.parquet.write_table(table.slice(0, 0), out / "empty.parquet", store_schema=False)
    types = {
        "prompt": pyarrow.array(["?"]).dictionary_encode(),
        "float": pyarrow.array([0.1], "float32"),
        "whole": [18.0],
        "long": [2**62 + 1],
        "decimal": [decimal.Decimal("-0.050")],
        "boolean": [True],
        "date": [datetime.date(2020, 5, 1)],
        "bytes": [b"raw"],
        "nothing": [float("nan")],
        "map": pyarrow.array([[("key", "value")]], pyarrow.map_("string", "string")),
    }
    pyarrow.parquet.write_table(pyarrow.table(types), out / "types.parquet", store_schema=False)


if __name__ == "__main__":
    main()
