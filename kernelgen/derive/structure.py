"""What the rules want to know of a formula: its reuse, its cost, and which way its reads run through memory."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kernelgen.compute.operator import Formula
from kernelgen.expr.division import floordiv, mod, recombined
from kernelgen.expr.dtypes import BOOL, INDEX, size_of
from kernelgen.expr.facts import NO_FACTS
from kernelgen.expr.nodes import (
    ZERO,
    Bounded,
    Expr,
    Load,
    Op,
    Var,
    is_multiple,
    length_of,
    loads_in,
    stride_of,
    walk,
    weighted,
)
from kernelgen.expr.simplify import substitute
from kernelgen.schedule.stage import data_limits
from kernelgen.schedule.state import State
from kernelgen.schedule.storage import operands

_COSTS = {"exp": 12, "log": 16, "tanh": 18, "erf": 20, "sqrt": 8, "div": 6, "floordiv": 10, "mod": 10}
_COSTS |= {"sin": 30, "cos": 30, "pow": 80, "exp_of_negative": 10}
_WIDEST_PANEL = 16


def moving(axes: Iterable[Var]) -> list[Var]:
    return [axis for axis in axes if axis.extent > 1]


def volume(axes: Iterable[Var]) -> int:
    return math.prod(axis.extent for axis in axes)


def evaluated_axes(formula: Formula) -> list[Var]:
    """Its body is evaluated once for each point of these."""
    shared = formula.ordered_axis if formula.reducer == "rank" else None
    return [axis for axis in (*formula.axes, *formula.reduce_axes) if axis is not shared]


def iterations(formula: Formula) -> int:
    return volume(evaluated_axes(formula))


def least_volume(axes: Iterable[Var]) -> int:
    """At the smallest run-time sizes."""
    return math.prod(NO_FACTS.bounds(length_of(axis)).low for axis in axes)


def names(axes: Iterable[Var]) -> list[str]:
    return [axis.name for axis in axes]


def cost(body: Expr, each: int | None = None) -> int:
    """Roughly, in instructions, unless `each` operation is to count alike. A load is free."""
    return sum(
        each or _COSTS.get(node.name, 1)
        for node in walk(body)
        if isinstance(node, Op) and node.dtype not in (INDEX, BOOL)
    )


def widest(*bodies: Expr) -> int:
    """The bytes of the widest data that they compute with."""
    return max((size_of(node.dtype) for node in walk(*bodies) if node.dtype not in (INDEX, BOOL)), default=4)


def _unfused(axes: Sequence[Var], fused: Expr) -> dict[Var, Expr]:
    return {axis: mod(floordiv(fused, volume(axes[at + 1 :])), axis.extent) for at, axis in enumerate(axes)}


def _offset(element: Load, values: Mapping[Var, Expr]) -> Expr:
    offset = weighted((at, math.prod(element.buffer.shape[axis + 1 :])) for axis, at in enumerate(element.indices))
    return recombined(substitute(offset, values), NO_FACTS)


def stride_along(element: Load, axes: Sequence[Var]) -> int | None:
    """In elements, for one step of these axes fused into one. None if it varies."""
    fused = Var("fused:", volume(axes))
    return stride_of(_offset(element, _unfused(axes, fused)), fused)


def aligned_run(expr: Expr, axes: Sequence[Var]) -> int:
    """How many steps of these axes, fused into one, each load can take as one aligned access under one condition."""
    tests = [node.args[0] for node in walk(expr) if isinstance(node, Op) and node.name == "select"]
    loads = [each for each in loads_in(expr) if not each.variables.isdisjoint(axes)]
    run = math.gcd(volume(axes), 16 // max(size_of(each.dtype) for each in (expr, *loads)))
    while run > 1:
        lane = Var("lane:", run)
        values = _unfused(axes, Var("run:", volume(axes) // run) * run + lane)
        offsets = [offset for each in loads if lane in (offset := _offset(each, values)).variables]
        if all(stride_of(at, lane) == 1 and is_multiple(at - lane, run) for at in offsets) and all(
            test.buffers or lane not in substitute(test, values).variables for test in tests
        ):
            break
        run //= 2
    return run


def is_dense_along(expr: Expr, axes: Sequence[Var]) -> bool:
    """Whether each load either stays put or runs straight through memory."""
    return all(stride_along(element, axes) in (0, 1) for element in loads_in(expr))


def is_in_panels(part: Expr, formula: Formula, columns: Sequence[Var], lanes: int) -> bool:
    """Whether an operand lies as packing would lay it: runs of a few whole vectors of columns, down the depth."""
    depth, lane = moving(formula.reduce_axes), Var("lane:", lanes)
    if not isinstance(part, Load) or not depth or len(columns) != 1:
        return False
    (column,) = columns
    inner = substitute(part, {column: Var("vector:", -(-column.extent // lanes)) * lanes + lane})
    assert isinstance(inner, Load)
    return stride_along(inner, [lane]) == 1 and stride_along(inner, depth) in range(lanes, 4 * lanes + 1, lanes)


def _are_fusable(axes: Sequence[Var]) -> bool:
    """A fused loop would run through all of an inner axis's largest extent, whatever its run-time length."""
    return not any(isinstance(axis, Bounded) for axis in axes[1:])


def dense_tail(expr: Expr, axes: Sequence[Var]) -> list[Var]:
    """The most of the last axes that can be fused into one dense run, but at least the last."""
    tails = (list(axes[at:]) for at in range(len(axes)) if _are_fusable(axes[at:]))
    return next((tail for tail in tails if is_dense_along(expr, tail)), list(axes[-1:]))


def is_aligned(reader: Formula, producer: Formula) -> bool:
    """Whether each element of one reads just the same element of the other."""
    reads = [element for element in loads_in(reader.body) if element.buffer == producer.buffer]
    same_shape = [axis.extent for axis in moving(reader.axes)] == [axis.extent for axis in moving(producer.axes)]
    return len(reads) == 1 and same_shape and [at for at in reads[0].indices if at is not ZERO] == moving(reader.axes)


def feeders(state: State, stage: str) -> list[str]:
    """The reductions of which the stage is only an epilogue."""
    formula = state[stage].formula
    return [
        name
        for name, its in state.stages.items()
        if its.formula.is_reduction and not formula.reducer and its.formula.buffer in formula.body.buffers
        and name not in state.arguments and not its.host and len(state.readers(name)) == 1
        and is_aligned(formula, its.formula)
    ]  # fmt: skip


def reads_per_element(state: State, stage: str) -> float:
    buffer = state[stage].formula.buffer
    readers = [reader.formula for reader in state.readers(stage)]
    reads = (iterations(its) for its in readers for each in loads_in(its.body) if each.buffer == buffer)
    return sum(reads) / buffer.size


class Tiling(NamedTuple):
    """A contraction's row and column axes. Each operand lacks one of them, so a tile of both reuses its loads."""

    rows: list[Var]
    columns: list[Var]

    def others(self, formula: Formula) -> list[Var]:
        return [axis for axis in formula.axes if axis not in (*self.rows, *self.columns)]


def tiling_of(formula: Formula) -> Tiling:
    """The columns end with its last axis. There may be no rows."""
    axes, parts = (
        moving(formula.axes),
        [part for part in operands(formula) if part.variables & set(formula.reduce_axes)],
    )

    def users(axis: Var) -> set[Expr]:
        return {part for part in parts if axis in part.variables}

    def run_ending_at(last: int) -> list[Var]:
        first = last
        while first and users(axes[first - 1]) == users(axes[last]) and _are_fusable(axes[first - 1 : last + 1]):
            first -= 1
        return axes[first : last + 1]

    if not axes:
        return Tiling([], [])
    free = [
        at
        for at, axis in enumerate(axes)
        if users(axis) and users(axes[-1]) and users(axis).isdisjoint(users(axes[-1]))
    ]
    return Tiling(run_ending_at(free[-1]) if free else [], run_ending_at(len(axes) - 1))


def ragged_axes(formula: Formula) -> frozenset[Var]:
    """Those along which data gives its reduction different extents. A tile across them could skip no terms."""
    reads = loads_in(*data_limits(formula.body, formula.reducer))
    return frozenset(axis for read in reads for axis in read.variables if axis in formula.axes)


def is_contraction(formula: Formula) -> bool:
    return formula.is_reduction and not ragged_axes(formula) and bool(tiling_of(formula).rows)


def is_sum_of_products(formula: Formula) -> bool:
    return formula.reducer == "add" and isinstance(formula.body, Op) and formula.body.name == "mul"


def products_in(body: Expr) -> int:
    """How many it adds up, if it is a product or a dot product of the fields of words."""
    return {"mul": 1, "dot2": 2, "dot4": 4, "sum_halves": 4}.get(body.name, 0) if isinstance(body, Op) else 0


def panel_of(part: Expr, column: Var) -> int | None:
    """If it reads several tensors along this axis, such as levels and scales, in like panels: the width of those."""
    reads = [each for each in loads_in(part) if column in each.variables]
    widths = {each.buffer.shape[-1] * (each.indices[-1] is mod(column, each.buffer.shape[-1])) for each in reads}
    is_fit = len({each.buffer for each in reads}) > 1 and len(widths) == 1 and 0 < max(widths) <= _WIDEST_PANEL
    return widths.pop() if is_fit else None


def decoded_panel(formula: Formula) -> int | None:
    """The same, of a sum that decodes several weights in each of its terms."""
    if formula.reducer != "add" or not (axes := moving(formula.axes)) or len(operands(formula)) <= 2:
        return None
    is_apart = all(
        each.variables.isdisjoint(axes[:-1]) for each in loads_in(formula.body) if axes[-1] in each.variables
    )
    return panel_of(formula.body, axes[-1]) if is_apart else None


def runs_along_depth(formula: Formula) -> bool:
    """Whether a reduction reads memory in order along its reduction axes, and not along its last axis."""
    axes, depth = moving(formula.axes), moving(formula.reduce_axes)
    if not depth or not axes or axes[-1] in ragged_axes(formula):
        return bool(depth)
    strides = [(stride_along(each, axes[-1:]), stride_along(each, depth[-1:])) for each in loads_in(formula.body)]
    scattered = [along for across, along in strides if across is None or abs(across) > 2]
    return 1 in scattered and volume(dense_tail(formula.body, depth)) >= 3


def streams(formula: Formula) -> bool:
    """Whether it is a long reduction down the columns of a tensor, each element of which it reads once."""
    is_long = volume(formula.reduce_axes) > 32 and bool(moving(formula.axes)) and not runs_along_depth(formula)
    is_once = any(2 * buffer.size > iterations(formula) for buffer in formula.body.buffers)
    return (is_long and formula.is_reduction and not ragged_axes(formula) and is_once) or bool(decoded_panel(formula))
