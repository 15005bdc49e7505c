"""Operators whose indices are data. One that is out of range reads the nearest element."""

from collections.abc import Mapping
from typing import Any

import kernelgen as kg
from kernelgen.compute.value import Value
from kernelgen.expr.dtypes import INTEGERS
from kernelgen.graph.nodes import ModelError
from kernelgen.onnx.calls import Call, Rule
from kernelgen.onnx.operands import Operand, replaced, reshaped
from kernelgen.onnx.operators.numerics import clamped


def _place(index: Value, size: int) -> Value:
    if index.dtype not in INTEGERS:
        raise ModelError(f"its indices must be integers, not {index.dtype}")
    if not size:
        raise ModelError("it gathers from an empty axis")
    return clamped(kg.where(index < 0, index + size, index), 0, size - 1)


def _require_in_range(call: Call, size: int) -> None:
    known = call.constant(1)
    if known is not None and (outside := known[(known < -size) | (known >= size)]).size:
        raise ModelError(f"the index {outside[0]} is outside an axis of size {size}")


def _gather(call: Call) -> Operand:
    x, indices, known = call[0], call[1], call.constant(1)
    axis = x.axis(call.attribute("axis", 0))
    size, end = x.shape[axis], axis + indices.rank
    _require_in_range(call, size)

    def element(*at: Any) -> Value:
        place = known.item() % size if known is not None and known.size == 1 else _place(indices[at[axis:end]], size)
        return x[(*at[:axis], place, *at[end:])]

    return Operand(replaced(x.shape, axis, *indices.shape), x.dtype, element)


def _gather_elements(call: Call) -> Operand:
    x, indices = call[0], call[1]
    axis = x.axis(call.attribute("axis", 0))
    if x.rank != indices.rank or any(indices.shape[at] > x.shape[at] for at in range(x.rank) if at != axis):
        raise ModelError(f"indices of the shape {list(indices.shape)} do not suit the shape {list(x.shape)}")
    _require_in_range(call, x.shape[axis])
    return Operand(indices.shape, x.dtype, lambda *at: x[replaced(at, axis, _place(indices[at], x.shape[axis]))])


def _gather_nd(call: Call) -> Operand:
    x, indices, shared = call[0], call[1], call.attribute("batch_dims", 0)
    outer = indices.rank - 1
    if not 0 <= shared <= outer or shared + indices.shape[-1] > x.rank or x.shape[:shared] != indices.shape[:shared]:
        raise ModelError(f"indices of the shape {list(indices.shape)} do not suit the shape {list(x.shape)}")
    depth = indices.shape[-1]

    def element(*at: Any) -> Value:
        places = (_place(indices[(*at[:outer], k)], x.shape[shared + k]) for k in range(depth))
        return x[(*at[:shared], *places, *at[outer:])]

    return Operand((*indices.shape[:-1], *x.shape[shared + depth :]), x.dtype, element)


def _features(call: Call) -> Operand:
    """scikit-learn's classifiers look their labels up with it."""
    x = call[0] if call[0].rank > 1 else reshaped(call[0], (1, call[0].size))
    indices, size = reshaped(call[1], (call[1].size,)), x.shape[-1]
    return Operand((*x.shape[:-1], indices.size), x.dtype, lambda *at: x[(*at[:-1], _place(indices[at[-1]], size))])


RULES: Mapping[str, Rule] = {
    "Gather": Rule(_gather),
    "GatherElements": Rule(_gather_elements),
    "GatherND": Rule(_gather_nd),
    "ArrayFeatureExtractor": Rule(_features, domain="ai.onnx.ml"),
}
