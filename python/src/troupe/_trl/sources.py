"""Where a dataset's rows are: in an object, in files, or on the Hugging Face Hub."""

import glob
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._errors import InputError
from . import files
from .files import Part

Data = Iterable[Mapping[str, Any]] | str | os.PathLike[str]
"""A `datasets.Dataset`, a list of dicts, the path or glob of some files, or a dataset's folder or name on the Hub."""

_NAME = re.compile(r"(?!.*\.(parquet|jsonl?|ndjson|csv|tsv|tab|txt|gz|xlsx)(\.|$))\w[\w.-]*/\w[\w.-]*", re.IGNORECASE)


@dataclass(frozen=True)
class Reading:
    """The arguments of `from_trl` that say how rows are read."""

    subset: str | None = None
    split: str | None = None
    eval_split: str | None = None
    revision: str | None = None
    prompt_field: str = "prompt"
    prompt_template: str | Iterable[Mapping[str, str]] | None = None
    encoding: str = "utf-8"


def has_splits(data: object) -> bool:
    """Whether `data` is a dataset's folder or name. Whatever is on this machine wins over the Hub."""
    if not isinstance(data, str | os.PathLike):
        return False
    return Path(data).is_dir() or (isinstance(data, str) and bool(_NAME.fullmatch(data)) and not Path(data).exists())


def parts(data: Data, name: str, reading: Reading, *, is_eval: bool) -> list[Part]:
    """The rows of the argument `name`, in order."""
    if isinstance(data, str | os.PathLike):
        if has_splits(data):
            return [_split(os.fspath(data), reading, is_eval=is_eval)]
        return [files.of_file(path, reading.encoding) for path in _paths(Path(data))]
    if isinstance(data, Mapping):
        raise InputError(f"{name} must be a list of rows or one split, but has the keys {list(data)!r:.200}")
    if not isinstance(data, Sized):
        raise InputError(f"{name} has no length, and tasks are chosen by index; pass list(dataset.take(N))")
    kind: Any = getattr(sys.modules.get("datasets"), "Dataset", ())
    dataset: Any = data
    if isinstance(data, kind) and dataset.format["type"] is None:
        return [files.of_dataset(dataset, lambda at: f"{name}[{at}]")]
    return [files.of_list(list(data), name)]


def _paths(pattern: Path) -> list[Path]:
    """Sorted. Folders at its start that exist are taken as they are spelt."""
    if pattern.exists() or not re.search(r"[*?[]", str(pattern)):
        return [pattern]
    folder = next(it for it in pattern.parents if it.is_dir())
    found = glob.glob(str(pattern.relative_to(folder)), root_dir=folder, recursive=True)  # noqa: PTH207
    if paths := [folder / it for it in sorted(found) if not (folder / it).is_dir()]:
        return paths
    raise InputError(f"no file matches {pattern}")


def _split(name: str, reading: Reading, *, is_eval: bool) -> Part:
    datasets = files.library("datasets", f"the dataset {name}")
    given = reading.eval_split if is_eval else reading.split
    with files.blaming(f"the dataset {name}"):
        builder = datasets.load_dataset_builder(name, reading.subset, revision=reading.revision)
        # Offline, it knows only the splits in its cache.
        splits = list(map(str, builder.config.data_files or builder.info.splits))
        split = given or ("train" if not is_eval else splits[0] if len(splits) == 1 else "test")
        if split not in splits:
            raise InputError(f"{name} has no split `{split}`; its splits are {', '.join(f'`{it}`' for it in splits)}")
        dataset = datasets.load_dataset(name, reading.subset, split=split, revision=reading.revision)
    return files.of_dataset(dataset, lambda at: f"{name}, split {split}: row {at + 1}")
