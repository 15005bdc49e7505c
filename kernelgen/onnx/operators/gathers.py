"""Operators whose indices are data.

One that is out of range is an error, which `kernelgen.graph.index_checks` finds. A GPU may report that late, so the
gather itself stays within its tensor, and gives NaN where its dtype has one.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import kernelgen as kg
from kernelgen.compute.value import Value
from kernelgen.expr.dtypes import FLOATS, INTEGERS
from kernelgen.graph.dims import equated_shape, require
from kernelgen.graph.nodes import ModelError, Node
from kernelgen.onnx.calls import NodeCall, Rule
from kernelgen.onnx.operands import Operand, Shape, replaced, reshaped
from kernelgen.onnx.operators.numerics import clamped


def _one_axis(node: Node, data: Shape, *_: Shape) -> Shape:
    return (data[node.attributes.get("axis", 0)],)


def _leading_axes(node: Node, data: Shape, indices: Shape, *_: Shape) -> Shape:
    return data[node.attributes.get("batch_dims", 0) :][: indices[-1]]


def _last_axis(_: Node, data: Shape, __: Shape) -> Shape:
    return data[-1:] or (1,)


def require_in_range(call: NodeCall, sizes: Shape, position: int = 1) -> None:
    if call[position].dtype not in INTEGERS:
        raise ModelError(f"its indices must be integers, not {call[position].dtype}")
    if (known := call.constant(position)) is not None and known.size:
        for column, size in zip(np.reshape(known, (-1, len(sizes))).T, sizes, strict=True):
            for index in (int(column.max()), int(column.min())):
                if not require(index < size if index >= 0 else index >= -size):
                    raise ModelError(f"the index {index} is outside an axis of size {size}")


def place_of(index: Value, size: int) -> Value:
    return clamped(kg.where(index < 0, index + size, index), 0, size - 1)


def _fetched(call: NodeCall | None, indices: Sequence[Value], sizes: Shape, read: Callable[..., Value]) -> Value:
    """`read` takes a place for each index."""
    if not all(require(size > 0) for size in sizes):
        raise ModelError("it gathers from an empty axis")
    pairs = list(zip(indices, sizes, strict=True))
    value = read(*(place_of(index, size) for index, size in pairs))
    if value.dtype not in FLOATS or (call and call.constant(1) is not None):
        return value
    return kg.where(kg.all(True, *((index >= -size) & (index < size) for index, size in pairs)), value, math.nan)


def rows_of(table: int) -> Callable[..., Shape]:
    """For `Rule.indexed`, where the indices are those of the rows of another input."""
    return lambda _, *shapes: shapes[table][:1] if table < len(shapes) else ()


def rows_at(table: Operand, indices: Operand) -> Operand:
    if table.rank != 2 or indices.dtype not in INTEGERS:
        raise ModelError(f"{indices.dtype} cannot index the rows of the shape {list(table.shape)}")

    def element(*at: Any) -> Value:
        return _fetched(None, [indices[at[:-1]]], table.shape[:1], lambda row: table[row, at[-1]])

    return Operand((*indices.shape, table.shape[1]), table.dtype, element)


def gathered(call: NodeCall, x: Operand, axis: int) -> Operand:
    """At the indices that are the node's second input."""
    indices, known, axis = call[1], call.constant(1), x.axis(axis)
    sizes, end = x.shape[axis : axis + 1], axis + indices.rank
    require_in_range(call, sizes)

    def element(*at: Any) -> Value:
        def read(place: Any) -> Value:
            return x[(*at[:axis], place, *at[end:])]

        if known is not None and known.size == 1:
            return read(known.item() + sizes[0] * (known.item() < 0))
        return _fetched(call, [indices[at[axis:end]]], sizes, read)

    return Operand(replaced(x.shape, axis, *indices.shape), x.dtype, element)


def _gather_elements(call: NodeCall) -> Operand:
    x, indices = call[0], call[1]
    axis = x.axis(call.attribute("axis", 0))
    if x.rank != indices.rank or not all(
        require(indices.shape[at] <= x.shape[at]) for at in range(x.rank) if at != axis
    ):
        raise ModelError(f"indices of the shape {list(indices.shape)} do not suit the shape {list(x.shape)}")
    require_in_range(call, sizes := _one_axis(call.node, x.shape, indices.shape))

    def element(*at: Any) -> Value:
        return _fetched(call, [indices[at]], sizes, lambda place: x[replaced(at, axis, place)])

    return Operand(indices.shape, x.dtype, element)


def _gather_nd(call: NodeCall) -> Operand:
    x, indices, shared = call[0], call[1], call.attribute("batch_dims", 0)
    outer = indices.rank - 1
    if (
        not 0 <= shared <= outer
        or shared + indices.shape[-1] > x.rank
        or equated_shape(x.shape[:shared], indices.shape[:shared]) is None
    ):
        raise ModelError(f"indices of the shape {list(indices.shape)} do not suit the shape {list(x.shape)}")
    require_in_range(call, sizes := _leading_axes(call.node, x.shape, indices.shape))

    def element(*at: Any) -> Value:
        own = [indices[(*at[:outer], k)] for k in range(len(sizes))]
        return _fetched(call, own, sizes, lambda *places: x[(*at[:shared], *places, *at[outer:])])

    return Operand((*indices.shape[:-1], *x.shape[shared + len(sizes) :]), x.dtype, element)


def _features(call: NodeCall) -> Operand:
    """scikit-learn's classifiers look their labels up with it."""
    x = call[0] if call[0].rank > 1 else reshaped(call[0], (1, call[0].size))
    indices = reshaped(call[1], (call[1].size,))
    require_in_range(call, sizes := _last_axis(call.node, x.shape, indices.shape))

    def element(*at: Any) -> Value:
        return _fetched(call, [indices[at[-1]]], sizes, lambda place: x[(*at[:-1], place)])

    return Operand((*x.shape[:-1], indices.size), x.dtype, element)


RULES: Mapping[str, Rule] = {
    "Gather": Rule(lambda call: gathered(call, call[0], call.attribute("axis", 0)), indexed={1: _one_axis}),
    "GatherElements": Rule(_gather_elements, indexed={1: _one_axis}),
    "GatherND": Rule(_gather_nd, indexed={1: _leading_axes}),
    "ArrayFeatureExtractor": Rule(_features, domain="ai.onnx.ml", indexed={1: _last_axis}),
}
