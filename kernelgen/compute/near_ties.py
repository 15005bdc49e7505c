"""Finds the outputs that depend on how a top-k orders computed floats that differ only by rounding."""

from collections.abc import Mapping

import numpy as np

from kernelgen.compute.evaluator import Array, Tensors, along_rows, evaluate, order_of, tensor_of
from kernelgen.compute.operator import Formula, Operator
from kernelgen.expr.dtypes import FLOATS
from kernelgen.expr.nodes import Buffer, Expr, Op, const, walk

_EXACT = ("select", "cast", "neg", "abs", "min", "max", "floor", "ceil", "trunc", "rint")
_NOISE = {"float64": 64 * 2.0**-52, "float32": 64 * 2.0**-23}  # as a share of a row's typical element
_STEP = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float8_e4m3fn": 2.0**-3, "float8_e5m2": 2.0**-2}


def _rounded(operator: Operator) -> set[Buffer]:
    """The tensors whose last bits may differ between schedules."""
    found: set[Buffer] = set()
    for formula in operator.formulas:
        ops = (node for node in walk(formula.body) if isinstance(node, Op) and node.dtype in FLOATS)
        is_summed = formula.reducer == "add" and formula.buffer.dtype in FLOATS
        is_inexact = any(node.name not in _EXACT and const(0, node.dtype) not in node.args for node in ops)
        if is_summed or is_inexact or formula.body.buffers & found:
            found.add(formula.buffer)
    return found


def _ranked_floats(formula: Formula) -> Expr | None:
    nodes = walk(formula.body) if formula.reducer == "rank" else ()
    return next((node.args[0] for node in nodes if isinstance(node, Op) and node.name == "float_bits"), None)


def _rotated(formula: Formula, floats: Expr, tensors: Tensors) -> Array:
    """Within each run of nearly equal elements, every one takes the place of the one before it."""
    place, order = formula.axes.index(formula.ordered_axis), order_of(formula, tensors)
    values = np.moveaxis(np.take_along_axis(along_rows(formula, floats, tensors), order, place), place, -1)
    sizes, at = np.abs(values), np.arange(values.shape[-1])
    distinct = np.unique(sizes[np.isfinite(sizes)])  # so that a mask counts once
    noise = _NOISE[floats.dtype] * np.maximum(sizes, np.median(distinct) if distinct.size else 0)
    noise += max((_STEP.get(each.dtype, 0) for each in floats.buffers), default=0) * sizes
    is_near_next = (np.abs(np.diff(values, append=np.nan)) <= noise) & np.isfinite(values)
    first = np.maximum.accumulate(np.where(np.roll(is_near_next, 1, -1), 0, at), -1)
    places = np.moveaxis(np.where(is_near_next, at + 1, first)[..., : formula.ordered_axis.extent], -1, place)
    return np.take_along_axis(order, places, place).astype(np.int32)


@np.errstate(all="ignore")
def with_near_ties_changed(operator: Operator, inputs: Mapping[str, Array]) -> dict[str, Array] | None:
    """The outputs, if rounding had ordered all near ties otherwise. None if it can decide no order."""
    rounded = _rounded(operator)
    unsure = {
        each.buffer: its for each in operator.formulas if each.buffer in rounded and (its := _ranked_floats(each))
    }

    def computed(formula: Formula, tensors: Tensors) -> Array:
        floats = unsure.get(formula.buffer)
        return tensor_of(formula, tensors) if floats is None else _rotated(formula, floats, tensors)

    return evaluate(operator, inputs, computed) if unsure else None
