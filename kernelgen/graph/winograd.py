"""Convolutions of stride 1 in fewer multiplications, by Winograd's minimal filtering.

A tile of the output is the transpose of a product of polynomials, which takes one multiplication for each point at
which they are evaluated. So the data's tiles are transformed, multiplied by the weights, which are transformed at
compile time, and transformed back. Each transform is a formula along one axis, and the usual rules schedule them all.

The transforms would spread a NaN or an infinity over its tile. So the data is listed in `Flow.screened`, and whoever
runs the flow must look at it first, and have a direct flow for data that does not suit.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kernelgen.compute.evaluator import Array
from kernelgen.compute.operator import Formula
from kernelgen.derive.structure import moving
from kernelgen.expr.conditions import all_of, below
from kernelgen.expr.division import floordiv, mod
from kernelgen.expr.lengths import axis_for
from kernelgen.expr.nodes import ZERO, Buffer, Expr, Load, Var, const, length_of, load
from kernelgen.expr.simplify import make, select, substitute
from kernelgen.graph.flow import Flow, element, is_padding
from kernelgen.graph.layouts import along, weights_of
from kernelgen.machine import Cpu

_POINTS = (0, 1, -1, 0.5, -2)  # and infinity. More of them, or 2 and -2, would round worse
_TRANSFORM_COST = 2.5  # of one of its multiplications, which waits for the cache, over one of the product's
_CACHED_BYTES = 8 << 20  # of transformed tensors. Larger ones wait for memory, the longer the wider a vector is
_BYTES_PER_PRODUCT = 5  # of weights, read while a core multiplies one vector. It is low, since they cost room too
_LEAST_GAIN = 1.2


class _Convolution(NamedTuple):
    """`[others, h, w, f]` is the sum of `data[others, h + r, w + s, c] * weights[r, s, c, f]`."""

    data: Buffer
    weights: Array
    others: Sequence[Var]
    h: Var
    w: Var
    f: Var


def _convolution(flow: Flow, formula: Formula) -> _Convolution | None:
    weights, depth = weights_of(flow, formula), moving(formula.reduce_axes)
    if weights is None or weights.dtype != "float32" or len(depth) != 3 or len(formula.axes) < 3:
        return None
    (*others, h, w, f), (r, s, c) = formula.axes, depth
    indices = (*(axis if axis.extent > 1 else ZERO for axis in others), h + r, w + s, c)
    data = [each for each in formula.body.children if isinstance(each, Load) and each.indices == indices]
    if not data or weights not in formula.body.children or weights.variables != {r, s, c, f} or r.extent != s.extent:
        return None
    values = along(flow, weights, (r, s, c, f))
    return _Convolution(data[0].buffer, values, others, h, w, f) if np.isfinite(values).all() else None


def _tile_size(flow: Flow, conv: _Convolution, lanes: int) -> int:
    """1 where the direct way is as good."""
    taps, _, channels, filters = conv.weights.shape
    inward, outward = -(-channels // lanes), -(-filters // lanes)
    others, height, width = map(flow.usual_volume, (conv.others, [conv.h], [conv.w]))

    def cost(tile: int) -> float:
        span, tiles = tile + taps - 1, others * -(-height // tile) * -(-width // tile)
        products = span**2 * channels * outward * max(tiles, 4 * lanes / _BYTES_PER_PRODUCT)
        transforms = tiles * span * (span + tile) * (span * inward + tile * outward) * (tile > 1)
        waiting = 1 + (4 * tiles * span**2 * (channels + filters) > _CACHED_BYTES) * lanes / 8
        reading = 4 * span**2 * channels * filters / _BYTES_PER_PRODUCT
        return float(products + reading / 2 + _TRANSFORM_COST * waiting * transforms) * (_LEAST_GAIN if tile > 1 else 1)

    return min(range(1, max(2, len(_POINTS) + 3 - taps)), key=cost)


def _powers(span: int, count: int) -> Array:
    """From a polynomial's `count` coefficients to its values at `span` points."""
    return np.vstack([np.vander(_POINTS[: span - 1], count, increasing=True), np.eye(count)[-1]])


class _Rewriter:
    def __init__(self, flow: Flow, formula: Formula, conv: _Convolution, tile: int) -> None:
        self._flow, self._formula, self._conv, self._tile = flow, formula, conv, tile
        self._span = tile + len(conv.weights) - 1
        self._counts = [floordiv(length_of(axis) + tile - 1, tile) for axis in (conv.h, conv.w)]  # of tiles
        self.formulas: list[Formula] = []

    def _add(self, stage: str, axes: Sequence[Var], body: Expr, depth: Var | None = None) -> Buffer:
        buffer = self._flow.buffer(stage, "float32", map(length_of, axes))
        self._flow.origins[buffer] = list(self._flow.origins[self._formula.buffer])
        self.formulas.append(Formula(buffer, tuple(axes), body, "add" if depth else None, (depth,) if depth else ()))
        return buffer

    def _read(self, buffer: Buffer, *last: Expr) -> Load:
        return load(buffer, (*element(buffer, self._conv.others).indices, *last))

    def inward(self, padding: Formula | None) -> Buffer:
        """`[others, tile row * span + a, tile column * span + b, c]`."""
        conv, tile, span = self._conv, self._tile, self._span
        counts, c, k = (
            self._counts,
            Var("c", conv.weights.shape[2]),
            Var("k", span),
        )
        h, w = (axis_for(name, count * tile + span - tile) for name, count in zip("hw", counts, strict=True))
        a, b = (axis_for(name, count * span) for name, count in zip("ab", counts, strict=True))
        value: Expr = (read := self._read(conv.data, h, w, c))
        if padding:
            value = substitute(padding.body, dict(zip(padding.axes, read.indices, strict=True)))
        inside = all_of(map(below, (h, w), conv.data.actual_shape[-3:-1]))
        padded = self._add("padded", (*conv.others, h, w, c), select(inside, value, const(0, "float32")))
        table = self._flow.constant(np.linalg.inv(_powers(span, span)).T.astype(np.float32))

        def term(axis: Var, read: Load) -> Expr:
            return make("mul", load(table, (mod(axis, span), k)), read)

        down = self._add(
            "down", (*conv.others, a, w, c), term(a, self._read(padded, floordiv(a, span) * tile + k, w, c)), k
        )
        return self._add(
            "across", (*conv.others, a, b, c), term(b, self._read(down, a, floordiv(b, span) * tile + k, c)), k
        )

    def product(self, data: Buffer) -> Buffer:
        """`[others, tile row, tile column, a, b, f]`, so that a tile lies in one piece."""
        conv, span = self._conv, self._span
        powers = _powers(span, len(conv.weights))
        weights = np.tensordot(np.kron(powers, powers), conv.weights.reshape(-1, *conv.weights.shape[2:]), 1)
        table = self._flow.constant(weights.astype(np.float32).reshape(span, span, *weights.shape[1:]))
        a, b, c = Var("a", span), Var("b", span), Var("c", data.shape[-1])
        h, w = map(axis_for, "hw", self._counts)
        row, column = element(data, (h, w)).indices
        body = make("mul", self._read(data, row * span + a, column * span + b, c), element(table, (a, b, c, conv.f)))
        return self._add("product", (*conv.others, h, w, a, b, conv.f), body, c)

    def outward(self, product: Buffer) -> None:
        conv, tile, span = self._conv, self._tile, self._span
        table, k = self._flow.constant(_powers(span, tile).T.astype(np.float32)), Var("k", span)
        h, w, f, b = conv.h, conv.w, conv.f, axis_for("b", self._counts[1] * span)
        read = self._read(product, floordiv(h, tile), floordiv(b, span), k, mod(b, span), f)
        down = self._add("down", (*conv.others, h, b, f), make("mul", load(table, (mod(h, tile), k)), read), k)
        body = make("mul", load(table, (mod(w, tile), k)), self._read(down, h, floordiv(w, tile) * span + k, f))
        self.formulas.append(Formula(self._formula.buffer, self._formula.axes, body, "add", (k,)))


def _zero_padding(producer: Formula | None) -> Formula | None:
    is_fit = producer and is_padding(producer) and producer.body.children[2] is const(0, "float32")
    return producer if producer and is_fit and len(producer.body.buffers) == 1 else None


def _largest_datum(conv: _Convolution, tile: int) -> float:
    """With none larger, no stage can overflow."""
    span = tile + len(conv.weights) - 1
    tables = np.linalg.inv(_powers(span, span)).T, _powers(span, len(conv.weights)), _powers(span, tile).T
    growth = np.prod([np.abs(table).sum(1).max() ** 2 for table in tables])
    weights = np.abs(conv.weights).max((0, 1)).sum(0, np.float64).max()
    return float(np.finfo(np.float32).max / 2 / growth / max(weights, 1))


def _rewritten(flow: Flow, formula: Formula, producers: Mapping[Buffer, Formula], cpu: Cpu) -> list[Formula]:
    conv = _convolution(flow, formula)
    if conv is None or (tile := _tile_size(flow, conv, cpu.vector_bytes // 4)) == 1:
        return [formula]
    rewriter, padding = _Rewriter(flow, formula, conv, tile), _zero_padding(producers.get(conv.data))
    rewriter.outward(rewriter.product(rewriter.inward(padding)))
    flow.tiled.append(formula.buffer)
    (source,) = padding.body.buffers if padding else (conv.data,)
    flow.screened[source] = min(_largest_datum(conv, tile), flow.screened.get(source, np.inf))
    return rewriter.formulas


def filter_minimally(flow: Flow, cpu: Cpu) -> None:
    """After channels have been put last."""
    producers = {formula.buffer: formula for formula in flow.formulas}
    flow.formulas = [new for formula in flow.formulas for new in _rewritten(flow, formula, producers, cpu)]
    flow.prune()
