"""Rotary position embedding."""

from collections.abc import Mapping
from typing import Any

import kernelgen as kg
from kernelgen.compute.value import Value
from kernelgen.graph.nodes import ModelError
from kernelgen.onnx.calls import RUNTIME, NodeCall, Rule
from kernelgen.onnx.operands import Operand, fitted, reshaped
from kernelgen.onnx.operators.attention import by_head, by_position
from kernelgen.onnx.operators.gathers import rows_at, rows_of


def rotated(x: Operand, cos: Operand, sin: Operand, is_interleaved: bool) -> Operand:
    """`x` is by head. The others have the axes batch, position and pair of features; further features stay."""
    (batch, _, count, depth), half = x.shape, cos.shape[-1] if cos.rank else 0
    if not 0 < 2 * half <= depth:
        raise ModelError(f"cosines of the shape {list(cos.shape)} do not suit heads of {depth} features")
    cos, sin = (fitted(each, (batch, count, half)).wide() for each in (cos, sin))

    def element(n: Any, h: Any, i: Any, f: Any) -> Value:
        def turned(pair: Any, other: Any, sign: int) -> Value:
            own = x.wide()[n, h, i, f] * cos.broadcast((n, i, pair))
            return own + sign * x.wide()[n, h, i, other] * sin.broadcast((n, i, pair))

        if is_interleaved:
            y = kg.where(f % 2 == 0, turned(f // 2, f // 2 * 2 + 1, -1), turned(f // 2, f // 2 * 2, 1))
        else:
            y = kg.where(f < half, turned(f, f + half, -1), turned(f - half, f - half, 1))
        return kg.where(f < 2 * half, y, x.wide()[n, h, i, f])

    return Operand(x.shape, x.dtype, element)


def _embedded(call: NodeCall, cos: Operand, sin: Operand, positions: Operand | None) -> Operand:
    x, width = call[0], call.attribute("rotary_embedding_dim", 0)
    half = cos.shape[-1] if cos.rank else 0
    heads = call.attribute("num_heads", 0) or (x.shape[-1] // (2 * half) if x.rank and half and not width else 0)
    y = by_head(x, heads)
    if 2 * half != (width or y.shape[3]):
        raise ModelError(f"cosines of the shape {list(cos.shape)} do not rotate {width or y.shape[3]} features")
    if positions is not None:
        cos, sin = rows_at(cos, positions).stored("cos"), rows_at(sin, positions).stored("sin")
    y = rotated(y, cos, sin, call.attribute("interleaved", 0))
    return y if x.rank == 4 else by_position(y)


def _of_runtime(call: NodeCall) -> Operand:
    """One position stands for that of the first token."""
    positions = call[1]
    if positions.size == 1 and call[0].rank > 2:
        first = reshaped(positions, ())
        positions = Operand((1, call[0].shape[-2]), first.dtype, lambda _, i: first[()] + i)
    return _embedded(call, call[2], call[3], positions)


RULES: Mapping[str, Rule] = {
    "RotaryEmbedding": Rule(lambda call: _embedded(call, call[1], call[2], call.optional(3)), indexed={3: rows_of(1)}),
    f"{RUNTIME}.RotaryEmbedding": Rule(
        _of_runtime,
        choices={"is_packed_batching": (0,), "scale": (1.0,)},
        domain=RUNTIME,
        indexed={1: rows_of(2)},
        inputs=range(4),
        attributes={"scale": float}
        | dict.fromkeys(("interleaved", "num_heads", "rotary_embedding_dim", "is_packed_batching"), int),
    ),
}
