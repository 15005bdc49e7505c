"""Attention, as two products with a softmax between them."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import kernelgen as kg
from kernelgen.compute.value import Value
from kernelgen.expr.dtypes import BOOL
from kernelgen.graph.dims import is_fixed
from kernelgen.graph.nodes import ModelError
from kernelgen.onnx.calls import NodeCall, Rule
from kernelgen.onnx.operands import Operand, fitted, mapped, padded, reduced, reshaped, transposed, unsqueezed
from kernelgen.onnx.operators.products import matmul
from kernelgen.onnx.operators.shapes import joined


def by_head(x: Operand, heads: int) -> Operand:
    """With the axes batch, head, position and feature."""
    if x.rank == 4:
        return x
    if x.rank != 3 or heads < 1 or x.shape[2] % heads:
        raise ModelError(f"the shape {list(x.shape)} cannot be split into {heads} heads")
    return transposed(reshaped(x, (*x.shape[:2], heads, x.shape[2] // heads)), [0, 2, 1, 3])


def by_position(x: Operand) -> Operand:
    """With the heads side by side."""
    batch, heads, count, depth = x.shape
    return reshaped(transposed(x, [0, 2, 1, 3]), (batch, count, heads * depth))


def _with_past(call: NodeCall, position: int) -> Operand:
    x, past = by_head(call[position], call.attribute("kv_num_heads", 0)), call.optional(position + 3)
    return x if past is None else joined([past, x], 2).stored("present")


def _for_each_query(x: Operand, heads: int) -> Operand:
    """Several heads of queries may share one of keys and values."""
    if not x.shape[1] or heads % x.shape[1]:
        raise ModelError(f"{heads} heads of queries cannot share {x.shape[1]} of keys and values")
    sharing = heads // x.shape[1]
    return Operand((x.shape[0], heads, *x.shape[2:]), x.dtype, lambda n, h, *at: x[(n, h // sharing, *at)])


def _masked(call: NodeCall, scores: Operand) -> Operand:
    mask, past, lengths = call.optional(3), call.optional(4), call.optional(6)
    left, right = call.attribute("left_window_size", -1), call.attribute("right_window_size", -1)
    right = 0 if call.attribute("is_causal") else right
    if mask is not None:
        if mask.dtype == BOOL:
            mask = mapped(lambda is_seen: kg.where(is_seen, 0.0, -math.inf), mask, dtype=scores.dtype)
        if mask.rank and is_fixed(short := scores.shape[3] - mask.shape[-1]) and short > 0:
            mask = padded(mask, [(0, short)], -math.inf)
        scores = mapped(operator.add, scores, fitted(mask, scores.shape).cast(scores.dtype))
    if lengths is not None and lengths.shape != scores.shape[:1]:
        raise ModelError(f"its lengths have the shape {list(lengths.shape)}, for a batch of {scores.shape[0]}")

    def element(n: Any, h: Any, i: Any, j: Any) -> Value:
        ahead = j - i - (past.shape[2] if past else lengths[n] - scores.shape[2] if lengths else 0)
        is_seen = kg.all(left < 0 or ahead >= -left, right < 0 or ahead <= right, lengths is None or j < lengths[n])
        return kg.where(is_seen, scores[n, h, i, j], -math.inf)

    return Operand(scores.shape, scores.dtype, element)


def _weights(scores: Operand) -> Operand:
    """A softmax that gives zeros for a query that sees no key."""
    top = mapped(lambda top: kg.where(top == -math.inf, 0, top), reduced("max", scores, [3])).stored("top")
    power = mapped(lambda score, top: kg.exp(score - top), scores, unsqueezed(top, [3])).stored("power")
    scale = mapped(lambda total: kg.where(total == 0, 0, 1 / total), reduced("add", power, [3])).stored("scale")
    return mapped(operator.mul, power, unsqueezed(scale, [3])).stored("weights")


def attended(
    queries: Operand,
    keys: Operand,
    values: Operand,
    scale: float | None,
    cap: float,
    mask: Callable[[Operand], Operand],
) -> tuple[Operand, list[Operand]]:
    """All are by head. The list has the scores as they are scaled, capped, masked and normalized."""
    _, heads, _, depth = queries.shape
    factor = max(1, depth) ** -0.5 if scale is None else scale
    products = matmul(queries.wide(), transposed(_for_each_query(keys, heads), [0, 1, 3, 2]).wide()).stored("products")
    scaled = mapped(lambda product: product * factor, products)
    capped = mapped(lambda score: cap * kg.tanh(score / cap), scaled) if cap > 0 else scaled
    masked = mask(capped).stored("scores")
    weights = _weights(masked)
    return matmul(weights, _for_each_query(values, heads).cast(weights.dtype)), [scaled, capped, masked, weights]


def _attention(call: NodeCall) -> list[Operand]:
    queries, keys, values = by_head(call[0], call.attribute("q_num_heads", 0)), _with_past(call, 1), _with_past(call, 2)
    scale, cap = call.attribute("scale"), call.attribute("softcap", 0)
    y, scores = attended(queries, keys, values, scale, cap, lambda scores: _masked(call, scores))
    y = by_position(y.stored("mixed")) if call[0].rank == 3 else y
    shown = scores[call.attribute("qk_matmul_output_mode", 0)]
    return [y.cast(queries.dtype), keys, values, shown.cast(queries.dtype)]


RULES: Mapping[str, Rule] = {"Attention": Rule(_attention, choices={"qk_matmul_output_mode": range(4)})}
