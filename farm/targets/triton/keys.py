"""How a Triton kernel, one of its calls and one of its configs are named in the store and in an export."""

import ast
import contextlib
import functools
import inspect
import re
import textwrap
import types
from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl
from triton.runtime.jit import JITCallable, JITFunction

from farm.records.candidate import Shape, Value
from farm.records.digest import digest
from farm.targets.triton.scope import is_library, scope_of

LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override")
_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
_LINE_INFORMATION = re.compile(rb"^\s*\.(?:loc|file)\s.*|//.*|^\$L__(?:tmp|func_\w+)\d+:", re.MULTILINE)


def jit_options(function: JITCallable) -> dict[str, Any]:
    return {name: getattr(function, name) for name in _JIT_OPTIONS} if isinstance(function, JITFunction) else {}


def _called_by(value: Any) -> list[Any]:
    """The functions that a plain one, such as a heuristic, names. Its other globals may be a script's data."""
    if not isinstance(value, types.FunctionType):
        return []
    read = inspect.getclosurevars(value)
    named = {**read.globals, **read.nonlocals}
    return [named[name] for name in sorted(named) if isinstance(named[name], types.FunctionType)]


def _outline(value: Any, within: tuple[int, ...] = ()) -> Any:
    """The same in every process and version of Python, and wherever in a file the functions stand."""

    def of(*parts: Any) -> list[Any]:
        return [_outline(part, (*within, id(value))) for part in parts]

    if id(value) in within:
        return None
    match value:
        case tl.constexpr():
            return of(value.value)
        case tuple() | list():
            return of(*value)
        case dict():
            return of(*value.items())
        case types.ModuleType():
            return value.__name__
        case JITCallable() | types.FunctionType() | type() if is_library(value):
            return f"{value.__module__}.{value.__name__}"
        case JITCallable():
            return [ast.unparse(value.parse()), *of(scope_of(value), jit_options(value))]
        case triton.runtime.Heuristics():
            return of(value.values, value.fn)
        case triton.runtime.KernelInterface():
            return of(value.fn)
        case types.FunctionType() | type():
            with contextlib.suppress(OSError, TypeError, ValueError):
                return [textwrap.dedent(inspect.getsource(value)), *of(*_called_by(value))]
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def source_key(kernel: Any) -> str:
    """Of its code, its heuristics, the functions that it calls, its globals, and Triton's version."""
    return digest(triton.__version__, _outline(kernel))


def _code_of(value: Any, within: tuple[Any, ...] = ()) -> Any:
    """Of a grid's function or a hook: its code, its callees', and the names that it closes over. Not its numbers."""
    if isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, types.MethodType):
        parts = [value.__func__]
    elif isinstance(value, types.CodeType):
        inner = [each for each in value.co_consts if isinstance(each, types.CodeType)]
        constants = [
            sorted(map(repr, each)) if isinstance(each, frozenset) else repr(each)
            for each in value.co_consts
            if each not in inner
        ]
        return [value.co_code, value.co_names, constants, *map(_code_of, inner)]
    elif isinstance(value, types.FunctionType) and not is_library(value) and value not in within:
        closed = [each.cell_contents for each in value.__closure__ or () if each != types.CellType()]
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        parts = [value.__code__, *closed, *(value.__defaults__ or ()), *filter(inspect.isfunction, named)]
    else:
        return value if isinstance(value, str) else getattr(value, "__name__", None) if callable(value) else None
    return [_code_of(each, (*within, value)) for each in parts]


def launch_key(autotuner: Any, grid: Any) -> str:
    """Of what a call does around the kernel. The numbers in a grid, or that a function reads, follow the call's sizes.

    Where all configs have the same hook, one more config leaves it as it is.
    """
    hooks = {digest(flat(each)): digest(_code_of(each.pre_hook)) for each in autotuner.configs}
    own = [
        _code_of(getattr(autotuner, name)) if getattr(autotuner, f"user_defined_{name}") else None
        for name in ("pre_hook", "post_hook")
    ]
    distinct = sorted(set(hooks.values()))
    return digest(_code_of(grid), sorted(hooks.items()) if distinct[1:] else distinct, own, autotuner.reset_to_zero)


def kernel_key(value: Any) -> str | None:
    """For a kernel among what a Python function reads, whose configs count too. None for any other value."""
    if not isinstance(value, JITCallable | triton.runtime.KernelInterface):
        return None
    configs, layer = [], value
    while not isinstance(layer, JITCallable):
        configs += [flat(each) for each in getattr(layer, "configs", ())]
        layer = layer.fn
    return digest(_outline(value), configs)


def ptx_key(ptx: bytes) -> str:
    """Without what says where the source lies."""
    return digest(_LINE_INFORMATION.sub(b"", re.split(rb"\.section\s+\.debug", ptx)[0]).split())


def as_value(value: Any) -> Value:
    """A constexpr as the store can hold it."""
    value = value.value if isinstance(value, tl.constexpr) else value
    value = value.item() if type(value).__module__ == "numpy" else value
    if isinstance(value, int | str) or (isinstance(value, float) and value - value == 0):
        return value
    if isinstance(value, JITCallable):  # the kernel calls it, and its own key does not cover it
        return f"{value.__name__}@{digest(_outline(value))[:8]}"
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))


def flat(config: triton.Config) -> dict[str, Value]:
    return {name: as_value(value) for name, value in config.all_kwargs().items()}


def shape_of(autotuner: Any, named: Mapping[str, Any]) -> Shape:
    """The values of its `key`, and then the dtype of each tensor."""
    key = {
        name: as_value(named[name]) for name in autotuner.keys if name in named and not hasattr(named[name], "data_ptr")
    }
    dtypes = {
        name: str(named[name].dtype).removeprefix("torch.")
        for name in autotuner.arg_names
        if hasattr(named.get(name), "data_ptr")
    }
    return {name: repr(value) if isinstance(value, float) else value for name, value in key.items()} | dtypes
