"""Finds the sums of products whose factors are dequantized integers, however a model writes them.

Where the scales and zero points stay the same along the sum, it becomes a sum of products of bytes, with those
applied to the result. Where they change from block to block, the dequantization is moved into the sum.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kernelgen.compute.evaluator import Array, values_of
from kernelgen.compute.operator import Formula
from kernelgen.derive.structure import is_sum_of_products, moving, volume
from kernelgen.expr.nodes import Bounded, Buffer, Const, Expr, Load, Op, Var, const, sizes_in, walk
from kernelgen.expr.simplify import cast, make, select, substitute
from kernelgen.graph.flow import Flow, element

BYTES = ("int8", "uint8")
_DEEPEST = 2**31 // 255**2  # so that no sum can overflow


class Factor(NamedTuple):
    """It stands for `(levels - zero) * scale`."""

    levels: Expr  # of one byte
    zero: Expr
    scale: Expr | None

    @property
    def expr(self) -> Expr:
        centred = make("sub", cast(self.levels, self.zero.dtype), self.zero)
        return centred if self.scale is None else make("mul", centred, self.scale)

    @property
    def varying(self) -> frozenset[Var]:
        """What the scale and the zero point change with."""
        return self.zero.variables | (self.scale or self.zero).variables

    def at(self, places: dict[Var, Expr]) -> "Factor":
        levels, zero = substitute(self.levels, places), substitute(self.zero, places)
        return Factor(levels, zero, self.scale and substitute(self.scale, places))


class Blocks(NamedTuple):
    """A sum of products whose weights have a scale for each block."""

    data: Expr
    weights: Factor
    block: list[Var]  # the axis that counts the blocks, unless there is only one
    within: Var


def factor_of(expr: Expr) -> Factor | None:
    match expr:
        case Op("cast", (levels,)) if levels.dtype in BYTES and expr.dtype in ("float32", "int32"):
            return Factor(levels, const(0, expr.dtype), None)
        case Op("sub", (Op("cast") as wide, zero)) if found := factor_of(wide):
            return found._replace(zero=zero)
        case Op("mul", (centred, scale)) if expr.dtype == "float32" and (found := factor_of(centred)):
            return None if found.scale else found._replace(scale=scale)
    return None


def is_constant(flow: Flow, *parts: Expr | None) -> bool:
    given = [part for part in parts if part]
    is_sized = sizes_in(*given) or any(isinstance(var, Bounded) for part in given for var in part.variables)
    return not is_sized and all(part.buffers <= flow.constants.keys() for part in given)


def tabulated(flow: Flow, expr: Expr, axes: Sequence[Var]) -> Array:
    """A constant expression's values, with a dimension for each of these axes."""
    grid = dict(zip(axes, np.ix_(*(np.arange(axis.extent) for axis in axes)), strict=True))
    values = values_of(expr, grid, {buffer.name: flow.constants[buffer] for buffer in expr.buffers})
    return np.broadcast_to(values, [axis.extent for axis in axes])


def channel_of(data: Load, formula: Formula) -> Var | None:
    """The last reduction axis that is a whole dimension of the data."""
    channels = [
        at
        for at, size in zip(data.indices, data.buffer.shape, strict=True)
        if isinstance(at, Var) and at in formula.reduce_axes and at.extent == size > 1
        and sum(at in other.variables for other in data.indices) == 1
    ]  # fmt: skip
    return channels[-1] if channels else None


def blocks_of(flow: Flow, formula: Formula) -> Blocks | None:
    if not is_sum_of_products(formula) or not (depth := moving(formula.reduce_axes)) or not moving(formula.axes):
        return None
    (data, right), (*block, within), column = formula.body.children, depth, moving(formula.axes)[-1]
    if not (weights := factor_of(right)) or not weights.scale or not is_constant(flow, right):
        return None
    is_whole = right.variables == weights.levels.variables == {*depth, column} and column not in data.variables
    is_narrow = block or not isinstance(weights.levels, Load)
    is_fit = is_whole and is_narrow and not block[1:] and within not in weights.varying and within.extent % 8 == 0
    return Blocks(data, weights, block, within) if is_fit else None


def _whole(zero: Expr) -> Expr | None:
    """As an int32."""
    match zero:
        case Op("cast", (source,)) if source.dtype in BYTES:
            return cast(source, "int32")
        case Const(0):
            return const(0, "int32")
    return None


class _Finder:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._producers = {formula.buffer: formula for formula in flow.formulas if not formula.reducer}
        self._factors: dict[Buffer, Factor | None] = {}
        self.formulas: list[Formula] = []

    def _add(self, stage: str, axes: Sequence[Var], body: Expr, origin: Formula, depth: Sequence[Var] = ()) -> Load:
        self.formulas.append(new := self._flow.formula(stage, axes, body, origin, depth))
        return element(new.buffer, new.axes)

    def _factor(self, expr: Expr) -> Factor | None:
        """Through paddings and moves too, which are then done on the levels."""
        match expr:
            case Load(buffer, indices) if buffer in self._producers:
                if buffer not in self._factors:
                    self._factors[buffer] = self._stored(self._producers[buffer])
                found = self._factors[buffer]
                return found and found.at(dict(zip(self._producers[buffer].axes, indices, strict=True)))
            case Op("select", (inside, value, Const(0))) if not inside.buffers and (found := self._factor(value)):
                if not found.varying and (zero := _whole(found.zero)):
                    is_cast = isinstance(zero, Op) and zero.args[0].dtype == found.levels.dtype
                    outside = zero.children[0] if is_cast else const(0, found.levels.dtype)
                    if is_cast or isinstance(zero, Const):
                        return found._replace(levels=select(inside, found.levels, outside))
                return None
        return factor_of(expr)

    def _stored(self, producer: Formula) -> Factor | None:
        found = self._factor(producer.body)
        if not found or is_constant(self._flow, found.levels):
            return found
        if isinstance(found.levels, Load) and not isinstance(producer.body, Load):
            return found
        return found._replace(levels=self._add("levels", producer.axes, found.levels, producer))

    def _in_integers(self, formula: Formula, data: Factor, weights: Factor) -> Formula | None:
        flow, depth, zero = self._flow, moving(formula.reduce_axes), _whole(data.zero)
        own = [axis for axis in moving(formula.axes) if axis in weights.levels.variables]
        if (
            not isinstance(data.levels, Load)
            or not (zero and own and channel_of(data.levels, formula))
            or not data.levels.variables.isdisjoint(own)
            or not weights.levels.variables >= {*depth, *weights.zero.variables}
            or not (data.varying | weights.varying).isdisjoint(depth)
            or (volume(depth) > _DEEPEST and formula.body.dtype != "int32")
        ):
            return None
        zeros = tabulated(flow, weights.zero, own)
        if not (np.abs(zeros) < 256).all() or (zeros % 1).any():
            return None
        levels, inner = tabulated(flow, weights.levels, [*own, *depth]), tuple(range(len(own), len(own) + len(depth)))
        centred = levels.astype(np.int16) - np.expand_dims(zeros.astype(np.int16), inner)
        # Weights that do not fit a byte around their own zero point are centred on the middle of their dtype.
        rest = np.zeros(zeros.shape, np.int16)
        if centred.min() < -128 or centred.max() > 127:
            rest = zeros.astype(np.int16) - 128 * (levels.dtype == np.uint8)
        table = flow.constant((centred + np.expand_dims(rest, inner)).astype(np.int8), (-127, 127))
        wide = cast(data.levels, "int32")
        body = make("mul", wide, cast(element(table, [*own, *depth]), "int32"))
        total: Expr = self._add("total", formula.axes, body, formula, depth)
        if not isinstance(zero, Const):
            sums = flow.constant(centred.sum(inner, np.int32), (-999, 999))
            total = make("sub", total, make("mul", zero, element(sums, own)))
        if rest.any():
            rows = self._add("rows", [axis for axis in formula.axes if axis not in own], wide, formula, depth)
            total = make("sub", total, make("mul", rows, element(flow.constant(rest.astype(np.int32), (-9, 9)), own)))
        total, scales = cast(total, formula.body.dtype), [each for each in (data.scale, weights.scale) if each]
        if scales:
            total = make("mul", total, make("mul", *scales) if scales[1:] else scales[0])
        return Formula(formula.buffer, formula.axes, total)

    def _in_blocks(self, formula: Formula, data: Expr, weights: Factor) -> Formula | None:
        body, depth = make("mul", data, weights.expr), formula.reduce_axes
        for node in walk(weights.scale or weights.zero):
            match node:
                case Op("floordiv", (Var() as axis, Const(size))) if depth == (axis,) and axis.extent % size == 0:
                    depth = (Var(f"{axis.name}_block", axis.extent // size), Var(axis.name, size))
                    body = substitute(body, {axis: depth[0] * size + depth[1]})
        changed = dataclasses.replace(formula, body=body, reduce_axes=depth)
        return changed if blocks_of(self._flow, changed) else None

    def add(self, formula: Formula) -> None:
        changed = None
        for data, other in (formula.body.children, formula.body.children[::-1]) if is_sum_of_products(formula) else ():
            if is_constant(self._flow, data) or not (weights := self._factor(other)):
                continue
            if not changed and is_constant(self._flow, *weights):
                levels = self._factor(data)
                changed = levels and self._in_integers(formula, levels, weights)
                changed = changed or self._in_blocks(formula, data, weights)
        self.formulas.append(changed or formula)


def find_quantized_products(flow: Flow) -> None:
    finder = _Finder(flow)
    for formula in flow.formulas:
        finder.add(formula)
    flow.formulas = finder.formulas
    flow.prune()
