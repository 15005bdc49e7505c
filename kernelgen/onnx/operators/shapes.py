"""Operators that move elements to places known in advance, and those that fill a shape."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import kernelgen as kg
from kernelgen.compute.value import Value
from kernelgen.expr.dtypes import FLOATS
from kernelgen.graph.dims import choice, divisor, equated, equated_shape, is_fixed, larger, most, require, smaller
from kernelgen.graph.nodes import ModelError
from kernelgen.onnx.calls import NodeCall, Rule
from kernelgen.onnx.operands import (
    Operand,
    checked_axes,
    checked_axis,
    checked_shape,
    common_shape,
    padded,
    replaced,
    reshaped,
    transposed,
    unsqueezed,
)
from kernelgen.onnx.operators.numerics import clamped
from kernelgen.onnx.weights import DTYPES


def _reshape(call: NodeCall) -> Operand:
    x, given = call[0], call.required(1)
    copies = not call.attribute("allowzero")
    shape = [x.shape[axis] if size == 0 and copies and axis < x.rank else size for axis, size in enumerate(given)]
    for size, own in zip(given, x.shape, strict=False):
        if copies and not is_fixed(size) and size != own:
            require(size > 0)  # a 0 would copy the input's size
    known = math.prod(size for size in shape if size != -1)
    if shape.count(-1) == 1 and most(known) > 0 and equated(x.size % known, 0) is not None:
        shape[shape.index(-1)] = x.size // known
    if not all(require(size >= 0) for size in shape):
        raise ModelError(f"the shape {list(x.shape)} cannot become {given}")
    return reshaped(x, shape)


def _flatten(call: NodeCall) -> Operand:
    x, axis = call[0], call.attribute("axis", 1)
    axis = axis if axis == x.rank else x.axis(axis)
    return reshaped(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _squeeze(call: NodeCall) -> Operand:
    x, given = call[0], call.integers(1, "axes")
    axes = checked_axes(given, x.rank) if given else [axis for axis, size in enumerate(x.shape) if size == 1]
    if any(equated(x.shape[axis], 1) is None for axis in axes):
        raise ModelError(f"the axes {given} of the shape {list(x.shape)} are not all of size 1")
    for size in x.shape:
        if not given and not is_fixed(size):
            require(size > 1)  # or the rank would vary
    return reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def _unsqueeze(call: NodeCall) -> Operand:
    axes = call.required(1, "axes")
    return unsqueezed(call[0], checked_axes(axes, call[0].rank + len(axes)))


def _transpose(call: NodeCall) -> Operand:
    x = call[0]
    if sorted(order := list(call.attribute("perm", range(x.rank)[::-1]))) != list(range(x.rank)):
        raise ModelError(f"`perm` is {order}, which is no order of the axes of the shape {list(x.shape)}")
    return transposed(x, order)


def joined(parts: Sequence[Operand], axis: int) -> Operand:
    is_alike = len({(part.rank, part.dtype) for part in parts}) == 1
    if not is_alike or (others := equated_shape(*(replaced(part.shape, axis) for part in parts))) is None:
        listed = " and ".join(f"{part.dtype}{list(part.shape)}" for part in parts)
        raise ModelError(f"{listed} cannot be joined along the axis {axis}")
    if len(parts := [part for part in parts if part.shape[axis]] or parts[:1]) == 1:
        return parts[0]
    first, second = joined(parts[: len(parts) // 2], axis), joined(parts[len(parts) // 2 :], axis)
    edge = first.shape[axis]
    return Operand(
        (*others[:axis], edge + second.shape[axis], *others[axis:]),
        first.dtype,
        lambda *at: kg.where(at[axis] < edge, first[at], second[replaced(at, axis, at[axis] - edge)]),
    )


def _concat(call: NodeCall) -> Operand:
    # Exporters join an empty vector to tensors of any rank.
    parts = [part for part in call.every() if part.shape != (0,)] or [call[0]]
    return joined(parts, parts[0].axis(call.attribute("axis")))


def _sliced(x: Operand, axis: int, start: int, stop: int, step: int = 1) -> Operand:
    count = larger(0, -((start - stop) // step) if step > 0 else -((stop - start) // -step))
    step = step if most(count) > 1 else 1  # one that is never taken may be too large for an index
    return Operand(replaced(x.shape, axis, count), x.dtype, lambda *at: x[replaced(at, axis, start + at[axis] * step)])


def _bound(given: int, size: int, low: int, high: int) -> Any:
    """A slice's start or end as a place from `low` to `high`."""
    given = max(-(2**31), min(given, 2**31)) if is_fixed(given) else given
    return choice(given < 0, smaller(larger(given + size, low), high), smaller(given, high))


def _split(call: NodeCall) -> list[Operand]:
    x, count = call[0], len(call.node.outputs)
    axis = x.axis(call.attribute("axis", 0))
    size, part = x.shape[axis], -(-x.shape[axis] // count)
    sizes = call.integers(1, "split") or [*[part] * (count - 1), size - part * (count - 1)]
    if len(sizes) != count or equated(sum(sizes), size) is None or not all(require(each >= 0) for each in sizes):
        raise ModelError(f"an axis of size {size} cannot be split into {count} parts of the sizes {sizes}")
    return [_sliced(x, axis, *ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def _slice(call: NodeCall) -> Operand:
    y, starts, ends = call[0], call.required(1, "starts"), call.required(2, "ends")
    axes = checked_axes(call.integers(3, "axes") or range(len(starts)), y.rank)
    steps = call.integers(4) or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise ModelError(f"the starts {starts}, ends {ends}, axes {axes} and steps {steps} make no slice")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size, back = y.shape[axis], int(step < 0)
        y = _sliced(y, axis, _bound(start, size, 0, size - back), _bound(end, size, -back, size - back), step)
    return y


def _expand(call: NodeCall) -> Operand:
    x = call[0]
    shape = common_shape(x.shape, checked_shape(call.required(1), "its result", is_stored=False))
    return Operand(shape, x.dtype, lambda *at: x.broadcast(at))


def _tile(call: NodeCall) -> Operand:
    x, repeats = call[0], call.required(1)
    if len(repeats) != x.rank:
        raise ModelError(f"the repeats {repeats} do not suit the shape {list(x.shape)}")

    def place(index: Any, size: int, times: int) -> Any:
        return index if times == 1 else index % divisor(size)

    shape = tuple(size * times for size, times in zip(x.shape, repeats, strict=True))
    return Operand(shape, x.dtype, lambda *at: x[tuple(map(place, at, x.shape, repeats))])


def _folded(mode: str, index: Any, size: int) -> Any:
    """The place within an axis whose element is repeated at one outside it."""
    if mode == "edge" or size == 1:
        return clamped(index, 0, size - 1)
    if mode == "wrap":
        return index % divisor(size)
    phase = index % divisor(2 * size - 2)
    return kg.minimum(phase, 2 * size - 2 - phase)


def _pad(call: NodeCall) -> Operand:
    x, given, mode = call[0], call.required(1, "pads"), call.attribute("mode", "constant")
    axes = checked_axes(call.integers(3) or range(x.rank), x.rank)
    if len(given) != 2 * len(axes):
        raise ModelError(f"the pads {given} are not two for each of {len(axes)} axes")
    by_axis = {axis: (given[at], given[len(axes) + at]) for at, axis in enumerate(axes)}
    pads = [by_axis.get(axis, (0, 0)) for axis in range(x.rank)]
    y = padded(x, pads, call.scalar(2, call.attribute("value", 0)))
    if mode == "constant" or not y.size:
        return y
    for axis, (before, after) in enumerate(pads):
        x = _sliced(x, axis, larger(0, -before), x.shape[axis] - larger(0, -after))
    if not all(require(size > 0) for size in x.shape):
        raise ModelError(f"the mode {mode!r} has no elements to repeat")

    def element(*at: Any) -> Value:
        places = zip(at, pads, x.shape, strict=True)
        return x[
            tuple(
                _folded(mode, i - larger(0, pad[0]), size) if max(map(most, pad)) > 0 else i for i, pad, size in places
            )
        ]

    return Operand(y.shape, x.dtype, element)


def _blocks(call: NodeCall) -> Operand:
    x, side, is_crd = call[0], call.attribute("blocksize"), call.attribute("mode") == "CRD"
    spreads = call.node.op == "DepthToSpace"
    divided, unit = (x.shape[1:2], side**2) if spreads else (x.shape[2:], side)
    if x.rank != 4 or side < 1 or equated(0, *(size % unit for size in divided)) is None:
        raise ModelError(f"a `blocksize` of {side} does not suit the shape {list(x.shape)}")
    n, c, h, w = x.shape
    if spreads:
        c //= side**2
        split = reshaped(x, (n, c, side, side, h, w) if is_crd else (n, side, side, c, h, w))
        moved = transposed(split, [0, 1, 4, 2, 5, 3] if is_crd else [0, 3, 4, 1, 5, 2])
        return reshaped(moved, (n, c, h * side, w * side))
    h, w = h // side, w // side
    moved = transposed(reshaped(x, (n, c, h, side, w, side)), [0, 1, 3, 5, 2, 4] if is_crd else [0, 3, 5, 1, 2, 4])
    return reshaped(moved, (n, c * side**2, h, w))


def _trilu(call: NodeCall) -> Operand:
    x, diagonal = call[0], call.scalar(1, 0)
    if x.rank < 2:
        raise ModelError(f"it takes matrices, not the shape {list(x.shape)}")
    diagonal = max(-most(x.shape[-2]), min(diagonal, most(x.shape[-1]))) if isinstance(diagonal, int) else diagonal

    def element(*at: Any) -> Value:
        offset = at[-1] - at[-2]
        is_kept = offset >= diagonal if call.attribute("upper", 1) else offset <= diagonal
        return kg.where(is_kept, x[at], kg.cast(0, x.dtype))

    return Operand(x.shape, x.dtype, element)


def _eye_like(call: NodeCall) -> Operand:
    if call[0].rank != 2:
        raise ModelError(f"it takes a matrix, not the shape {list(call[0].shape)}")
    dtype = DTYPES.get(call.attribute("dtype"), call[0].dtype)
    return Operand(call[0].shape, dtype, lambda i, j: j - i == call.attribute("k", 0))


def _one_hot(call: NodeCall) -> Operand:
    indices, depth, values = call[0].cast("int64"), int(call.scalar(1)), reshaped(call[2], (2,))
    axis = checked_axis(call.attribute("axis", -1), indices.rank + 1)

    def element(*at: Any) -> Value:
        index = indices[replaced(at, axis)]
        return kg.where((index == at[axis]) | (index == at[axis] - depth), values[1], values[0])

    return Operand((*indices.shape[:axis], depth, *indices.shape[axis:]), values.dtype, element)


def _constant_of_shape(call: NodeCall) -> Operand:
    value = call.attribute("value", np.zeros(1, np.float32))
    return Operand(tuple(call.required(0)), value.dtype.name, lambda *_: value.item())


def _range(call: NodeCall) -> Operand:
    (start, limit, step), dtype = (call.scalar(position) for position in range(3)), call[0].dtype
    is_real = dtype in FLOATS and is_fixed(start, limit)
    if not is_real:
        if any(isinstance(each, float) and each % 1 for each in (start, limit, step)):
            raise ModelError(f"a range from {start} to {limit} in steps of {step} is symbolic, but not whole")
        start, limit, step = (int(each) if isinstance(each, float) else each for each in (start, limit, step))
    if step == 0 or (is_real and not math.isfinite((limit - start) / step)):
        raise ModelError(f"there is no range from {start} to {limit} in steps of {step}")
    sign = 1 if step > 0 else -1
    count = math.ceil((limit - start) / step) if is_real else -((start - limit) * sign // (step * sign))
    return Operand((larger(0, count),), dtype, lambda i: start + kg.cast(i, "float64" if is_real else "int64") * step)


RULES: Mapping[str, Rule] = {
    "Reshape": Rule(_reshape, constant=(1,)),
    "Flatten": Rule(_flatten),
    "Squeeze": Rule(_squeeze, constant=(1,)),
    "Unsqueeze": Rule(_unsqueeze, constant=(1,)),
    "Transpose": Rule(_transpose),
    "Concat": Rule(_concat),
    "Split": Rule(_split, constant=(1,)),
    "Slice": Rule(_slice, constant=(1, 2, 3, 4)),
    "Expand": Rule(_expand, constant=(1,)),
    "Tile": Rule(_tile, constant=(1,)),
    "Pad": Rule(_pad, constant=(1, 3), choices={"mode": ("constant", "edge", "reflect", "wrap")}),
    "DepthToSpace": Rule(_blocks, choices={"mode": ("DCR", "CRD")}),
    "SpaceToDepth": Rule(_blocks, choices={"mode": ("DCR", "CRD")}),
    "Trilu": Rule(_trilu),
    "EyeLike": Rule(_eye_like, choices={"dtype": DTYPES}),
    "OneHot": Rule(_one_hot, constant=(1,)),
    "ConstantOfShape": Rule(_constant_of_shape, constant=(0,)),
    "Range": Rule(_range, constant=(0, 1, 2)),
}
