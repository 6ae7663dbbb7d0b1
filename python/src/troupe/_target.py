"""Finds what a command is to serve."""

import importlib
import sys
from pathlib import Path

from ._environment import Environment
from ._errors import InputError
from ._trl.scorer import Scorer

KINDS: dict[str, type[Environment | Scorer]] = {"environment": Environment, "scorer": Scorer}
_MAKERS = {
    "environment": "troupe.Environment, troupe.from_trl or troupe.from_agent",
    "scorer": "troupe.Scorer([FUNCTION, ...])",
}


def load(target: str, kind: str | None = None) -> Environment | Scorer:
    """What `FILE.py[:NAME]` or `MODULE[:NAME]` names. Without a name, the module's only one of that `kind`."""
    source, _, name = target.partition(":")
    path = Path(source).resolve() if source.endswith(".py") else None
    if path is not None:
        if not path.is_file():
            raise InputError(f"there is no file {source}")
        # As for a script, the modules beside it can be imported.
        sys.path.insert(0, str(path.parent))
    module_name = source if path is None else path.stem
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise InputError(f"there is no module `{module_name}`; write FILE.py:NAME or MODULE:NAME") from None
    if path is not None and Path(module.__file__ or "") != path:
        raise InputError(f"{source} has the name of a module that is already imported; rename it")
    kinds = [kind] if kind else list(KINDS)
    found = {key: it for key, it in vars(module).items() if any(isinstance(it, KINDS[each]) for each in kinds)}
    if name in found or (not name and len(found) == 1):
        chosen: Environment | Scorer = found[name or next(iter(found))]
        return chosen
    hint = (
        f"name one of {', '.join(found)}"
        if found
        else f"make one with {', or '.join(map(_MAKERS.__getitem__, kinds))}, outside any `if __name__`"
    )
    raise InputError(f"{target} is not one {' or '.join(kinds)}; {hint}")
