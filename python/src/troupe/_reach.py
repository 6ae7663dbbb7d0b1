"""What a function or an object holds and names, found without running it."""

import functools
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

Parts = Iterator[tuple[str, Any]]

_INSTALLED = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "platstdlib", "purelib", "platlib")]
_INSTALLED.append(Path(__file__).resolve().parent)


@functools.cache
def is_local(file: str) -> bool:
    """Whether code is the user's own: not Python's, this package's or that of an installed one."""
    if file.startswith("<"):
        return not file.startswith("<frozen")
    path = Path(file).resolve()
    return not {"site-packages", "dist-packages"} & set(path.parts) and not any(map(path.is_relative_to, _INSTALLED))


def file_of(kind: type) -> str | None:
    """The file that defines a class."""
    return getattr(sys.modules.get(kind.__module__), "__file__", None)


def is_local_class(kind: type) -> bool:
    """One that was typed at a prompt or loaded by its path has no module with a file."""
    file = file_of(kind)
    return is_local(file) if file else not is_standard(kind)


def is_standard(code: Any) -> bool:
    """Whether a function or a class is Python's or this package's, neither of which holds a reward."""
    package = str(code.__module__).partition(".")[0]
    return package == "troupe" or package in sys.stdlib_module_names


def held(value: Any) -> Parts:
    """Defaults, closures, arguments, items and attributes, by name. Of installed objects, only callable ones'."""
    kind = type(value)
    if issubclass(kind, functools.partial):
        yield from [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    elif kind is MethodType:
        yield from [("func", value.__func__), ("self", value.__self__)]
    elif kind is FunctionType:
        yield from [("defaults", value.__defaults__), ("keywords", value.__kwdefaults__), *vars(value).items()]
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            try:
                yield name, cell.cell_contents
            except ValueError:  # It is not assigned yet.
                continue
    elif issubclass(kind, staticmethod | classmethod):
        yield "func", value.__func__
    elif issubclass(kind, property):
        yield "func", value.fget
    elif issubclass(kind, re.Pattern):
        yield "pattern", value.pattern
    elif issubclass(kind, dict):
        yield from ((repr(key) if type(key) in (str, int) else "", item) for key, item in list(value.items()))
    elif issubclass(kind, list | tuple | set | frozenset):
        yield from (("", item) for item in list(value))
    elif issubclass(kind, type):
        if not is_standard(value):
            yield from (it for it in vars(value).items() if type(it[1]) is FunctionType or not it[0].startswith("__"))
            yield from (("base", base) for base in value.__bases__)
    elif not issubclass(kind, ModuleType) and (callable(value) or is_local_class(kind)):
        yield "class", kind
        yield from list(getattr(value, "__dict__", {}).items())


def named(function: FunctionType) -> Parts:
    """The globals that a function's code names, and what it names in those that are modules."""
    names = sorted({name for code in codes(function.__code__) for name in code.co_names})
    scopes, seen = [("", function.__globals__)], set()
    for prefix, scope in scopes:
        for name in filter(scope.__contains__, names):
            yield prefix + name, (value := scope[name])
            if inspect.ismodule(value) and id(value) not in seen:
                seen.add(id(value))
                scopes.append((f"{prefix}{name}.", vars(value)))


def codes(code: CodeType) -> Iterator[CodeType]:
    """It, and the code that is nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes(constant)
