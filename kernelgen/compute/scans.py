"""Tensors whose elements depend on a whole run along one axis: scans, and the largest few."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from kernelgen.compute import functions
from kernelgen.compute.checks import check_formula
from kernelgen.compute.tensor import Tensor, checked_dtype, compute, defined, named_axes, position, reduce_axis
from kernelgen.compute.value import Value, alike, as_type, derived, working_type
from kernelgen.errors import DefinitionError
from kernelgen.expr.conditions import at_most
from kernelgen.expr.dtypes import BOOL, FLOATS, INDEX, integer_range
from kernelgen.expr.nodes import TRUE, ZERO, Op, length_of, walk


def _checked_axis(axis: Any, rank: int, of: str) -> int:
    if type(axis) is not int or not -rank <= axis < rank:
        raise DefinitionError(
            f"{of} has {rank} dimensions, so `axis` must be from {-rank} to {rank - 1}, not {axis!r:.60}"
        )
    return axis % rank


def _checked_tensor(given: Any, function: str) -> Tensor:
    if not isinstance(given, Tensor):
        raise DefinitionError(f"{function} takes a whole tensor, not {given!r:.60}; make one with kg.compute")
    return given


def _with(items: Sequence[Any], axis: int, new: Any) -> tuple[Any, ...]:
    return (*items[:axis], new, *items[axis + 1 :])


def scan(
    shape: Sequence[int | Value] | int | Value,
    function: Callable[..., Any],
    initial: Any = 0,
    axis: int = -1,
    reverse: bool = False,
    dtype: Any = "float32",
    name: str = "output",
) -> Tensor:
    """The tensor whose element is `function` of the element before it along `axis`, and of its indices.

    Before the first comes `initial`: a number, or a function of the other indices.
    """
    of, dtype = f"the scan {name!r}", checked_dtype(dtype)
    if not callable(function) or dtype == BOOL:
        raise DefinitionError(f"{of} needs a dtype of numbers, and a function such as lambda total, i: total + x[i]")
    axes = named_axes(shape, functools.partial(function, None), of)
    axis = _checked_axis(axis, len(axes), of)
    last, at = Value(length_of(axes[axis]) - 1, INDEX), list(map(position, axes))

    def flipped(indices: Sequence[Value]) -> tuple[Value, ...]:
        return _with(indices, axis, last - indices[axis]) if reverse else tuple(indices)

    _, first = alike("scan", Value(ZERO, dtype), initial(*at[:axis], *at[axis + 1 :]) if callable(initial) else initial)
    previous = derived(Op("previous", (first.node, axes[axis]), first.node.dtype), dtype, first)
    if (returned := function(previous, *flipped(at))) is None:
        raise DefinitionError(f"the function of {of} returns nothing")
    is_data = isinstance(returned, Value) and returned.dtype != INDEX
    if (value := returned if is_data else alike("scan", previous, returned)[1]).dtype != dtype:
        raise DefinitionError(f"mismatched dtypes: {of} has the dtype {dtype}, but its function gives {value.dtype}")
    check_formula(value, axes, of)
    is_final = not reverse and dtype == working_type(dtype)
    running = defined(
        name if is_final else "scan",
        working_type(dtype),
        axes,
        value,
        "scan" if previous.node in walk(value.node) else None,
    )
    return running if is_final else compute(running.shape, lambda *i: functions.cast(running[flipped(i)], dtype), name)


def cumsum(x: Tensor, axis: int = -1, reverse: bool = False, name: str = "output") -> Tensor:
    if _checked_tensor(x, "kg.cumsum").dtype == BOOL:
        raise DefinitionError("mismatched dtypes: a condition cannot be summed; use kg.cast")
    return scan(x.shape, lambda total, *at: total + x[at], 0, axis, reverse, x.dtype, name)


def _sort_key(value: Value) -> Value:
    """An int32 or an int64 that is ordered as the value is. NaN is the largest, and the two zeros are equal."""
    whole = "int64" if value.dtype.endswith("64") or value.dtype == "uint32" else "int32"
    least, most = integer_range(whole)
    if value.dtype in FLOATS:
        bits = derived(Op("float_bits", ((value + 0.0).node,), whole), whole, value)
        return functions.where(value == value, bits ^ (bits >> most.bit_length() & most), most)
    key = functions.cast(value, whole)
    return key ^ least if value.dtype == "uint64" else key


def top_k(
    x: Tensor, k: int | Value, axis: int = -1, largest: bool = True, names: tuple[str, str] = ("values", "indices")
) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest elements along an axis, in order, and their int32 indices. Ties keep their order."""
    axis = _checked_axis(axis, len(_checked_tensor(x, "kg.top_k").shape), repr(x))
    axes = named_axes(_with(x.shape, axis, k), lambda *_: None, f"the tensor {names[0]!r}")
    length, at = x.shape[axis], list(map(position, axes))
    if at_most(length_of(axes[axis]), x.buffer.actual_shape[axis]) is not TRUE:
        raise DefinitionError(f"kg.top_k cannot take {k} elements from an axis of {length}")
    among = reduce_axis(length)
    key = _sort_key(x[_with(at, axis, among)])
    key = key if largest else ~key
    ranked = derived(Op("ranked", (key.node, axes[axis]), key.dtype), key.dtype, key)
    indices = defined(names[1], "int32", axes, ranked, "rank", (among.var,))

    def clamped(index: Value) -> Value:
        """It changes none, but lets the compiler see that they are in range."""
        return functions.minimum(functions.maximum(index, 0), length - 1)

    def value(*at: Value) -> Value:
        return x[_with(at, axis, clamped(as_type(indices[at], INDEX)))]

    return compute(indices.shape, value, names[0]), indices
