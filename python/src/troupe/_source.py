"""Source files as syntax, so that comments, layout and the release of Python make no difference."""

import ast
import sys
from collections import defaultdict
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import CodeType

from ._fingerprint import digest


class Source:
    """One file. Raises OSError, SyntaxError or ValueError if it is not Python."""

    def __init__(self, file: str) -> None:
        self._path = Path(file)
        self._tree = ast.parse(self._path.read_bytes())
        for node in ast.walk(self._tree):
            # Where and how widely it is served changes no score.
            if isinstance(node, ast.Call) and _called(node) == "serve" and ast.unparse(node.func) == "troupe.serve":
                node.args, node.keywords = node.args[:1], []
            elif isinstance(node, ast.Call) and _called(node) in ("Environment", "from_trl"):
                node.keywords = [it for it in node.keywords if it.arg != "max_episodes"]
        self.digest = _digest(self._tree)
        self.literals = {repr(node.value) for node in ast.walk(self._tree) if isinstance(node, ast.Constant)}
        self._functions: defaultdict[int, list[ast.AST]] = defaultdict(list)
        for node in ast.walk(self._tree):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
                self._functions[min(it.lineno for it in [node, *getattr(node, "decorator_list", ())])].append(node)

    def function(self, code: CodeType) -> list[str]:
        """A hash of each function that begins where `code` does."""
        return list(map(_digest, self._functions[code.co_firstlineno]))

    def imports(self) -> Iterator[tuple[str, str]]:
        """The name and file of each module that it imports anywhere. None of them is run."""
        for node in ast.walk(self._tree):
            match node:
                case ast.Import(names):
                    for alias in names:
                        yield from _files(alias.name, None)
                case ast.ImportFrom(module, names, level):
                    within = [str(self._path.parents[level - 1])] if 0 < level <= len(self._path.parents) else None
                    if within and not module:
                        yield ".", f"{within[0]}/__init__.py"
                    for alias in names:
                        yield from _files(f"{module}.{alias.name}" if module else alias.name, within)
                case ast.Call(args=[ast.Constant(str(name)), *_]) if _called(node) in ("import_module", "__import__"):
                    yield from _files(name, None)


def _called(call: ast.Call) -> str | None:
    return getattr(call.func, "attr", getattr(call.func, "id", None))


def _files(name: str, within: list[str] | None) -> Iterator[tuple[str, str]]:
    """The module and the packages above it, as far as they exist."""
    for part in filter(None, name.split(".")):
        spec: ModuleSpec | None
        if within is not None:
            spec = PathFinder.find_spec(part, within)
        else:
            spec = getattr(sys.modules[part], "__spec__", None) if part in sys.modules else find_spec(part)
        if spec is None:
            return
        if spec.has_location and spec.origin:
            yield part, spec.origin
        within = list(spec.submodule_search_locations or ())


def _digest(tree: ast.AST) -> str:
    # Newer releases add fields, which are empty for the same text.
    def shape(value: object) -> object:
        if isinstance(value, list):
            return list(map(shape, value))
        return type(value).__name__ if isinstance(value, ast.AST) else ascii(value)

    nodes = (
        {name: shape(value) for name, value in ast.iter_fields(node) if value is not None and value != []}
        for node in ast.walk(tree)
    )
    return digest(ascii(list(nodes)))
