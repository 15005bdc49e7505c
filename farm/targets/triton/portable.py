"""Pickles `@triton.jit` functions as their source, so that a node needs neither the script nor its imports."""

import __future__

import importlib
import io
import linecache
import types
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle
from triton.runtime.jit import JITCallable

from farm.targets.triton.keys import jit_options
from farm.targets.triton.scope import UsedPart, is_library, scope_of
from farm.workers.pickling import pickled

PLACES: dict[
    str, tuple[str, int]
] = {}  # the file and the first line of each function that was unpickled, by its source


@dataclass(frozen=True)
class Pointer:
    """Stands for a tensor when Triton compiles: `offset` bytes into the array `name`."""

    name: str
    offset: int
    dtype: str

    def data_ptr(self) -> int:
        return self.offset


def _module(attributes: Mapping[str, Any]) -> types.ModuleType:
    vars(module := types.ModuleType("used_part")).update(attributes)
    return module


def _rebuilt(
    kind: type,
    source: str,
    file: str,
    line: int,
    scope: dict[str, Any],
    own: Mapping[str, Any],
    options: Mapping[str, Any],
) -> JITCallable:
    """At its own line of its own file, so that messages and line information point there."""
    text, scope = "\n" * (line - 1) + source, {**scope, "__name__": own["__module__"]}
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)  # where Triton reads the source
    defined: dict[str, Any] = {}
    exec(compile(text, file, "exec", __future__.annotations.compiler_flag), scope, defined)
    ((name, function),) = defined.items()
    for key, value in own.items():
        setattr(function, key, value)
    rebuilt: JITCallable = kind(function, **options)
    del linecache.cache[file]
    PLACES[source] = (file, line)
    scope.setdefault(name, rebuilt)
    return rebuilt


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """As cloudpickle's, for values that may hold Triton's functions."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, UsedPart):
            return _module, (dict(value),)
        if not isinstance(value, JITCallable):
            return super().reducer_override(value)
        if is_library(value):
            return _imported, (value.__module__, value.__name__)
        function = value.fn
        decorators = next(at for at, line in enumerate(value.raw_src) if line.lstrip().startswith("def "))
        own = {
            key: getattr(function, key) for key in ("__module__", "__annotations__", "__defaults__", "__kwdefaults__")
        }
        place = (function.__code__.co_filename, value.starting_line_number + decorators)
        return _rebuilt, (type(value), value.src, *place, scope_of(value), own, jit_options(value))


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def dumps(value: Any, pickler: type[Pickler] = Pickler) -> bytes:
    def dump(what: Any) -> bytes:
        pickler(file := io.BytesIO()).dump(what)
        return file.getvalue()

    return pickled(value, dump)
