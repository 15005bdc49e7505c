"""Arranges a product for tensor cores so that its operands can be copied in aligned runs of up to 16 bytes.

Putting another reduction axis last is often enough. A window that slides along a tensor's last axis is aligned in no
order. A kernel of its own then first repacks the tensor with a reduction axis last, padded to whole runs.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kernelgen.compute.operator import Formula
from kernelgen.derive.gpu_tensor_cores import operand_type
from kernelgen.derive.knobs import Knobs
from kernelgen.derive.placement import inline_operands, with_cheap_producers
from kernelgen.derive.structure import aligned_run, moving, names, tiling_of, volume
from kernelgen.expr.dtypes import size_of
from kernelgen.expr.nodes import Expr, Load, Op, Var, is_multiple, loads_in, walk
from kernelgen.machine import Gpu
from kernelgen.passes.wide_access import as_copy
from kernelgen.schedule.loops import bind, fuse, reorder, split, unroll, vectorize
from kernelgen.schedule.steps import Recorder
from kernelgen.schedule.storage import (
    cache_read,
    cache_write,
    compute_at,
    keep_whole,
    layout,
    layout_reduction,
    narrowed,
    operands,
)

_THREADS, _TILE_SIDE = 128, 64
_MOST_TAPS = 9  # elements after the repacked axis, of which one thread still takes all


class _Operand(NamedTuple):
    value: Expr
    across: tuple[Var, ...]
    copied: int  # elements that all blocks together copy, with tiles of the usual size

    def run(self, depth: Sequence[Var]) -> int:
        return max(aligned_run(self.value, depth), aligned_run(self.value, self.across))


class _Plan(NamedTuple):
    copies: float  # that the product's kernel then makes
    depth: list[Var]
    run: int = 1
    repacked: tuple[_Operand, ...] = ()


def _operands(formula: Formula) -> list[_Operand]:
    sides, found = tiling_of(formula), []
    for part in operands(formula):
        across, other = reversed(sides) if part.variables.isdisjoint(sides.rows) else sides
        found.append(
            _Operand(narrowed(part) or part, tuple(across), volume(part.variables) * -(-volume(other) // _TILE_SIDE))
        )
    return found


def _dimension(element: Load, axis: Var) -> int | None:
    """The only one that the axis indexes, if it runs through all of it, or through one of its groups."""
    places = [at for at, index in enumerate(element.indices) if axis in index.variables]
    if len(places) != 1:
        return None
    start, size = element.indices[places[0]] - axis, element.buffer.shape[places[0]]
    is_plain = axis not in start.variables and is_multiple(start, axis.extent) and size % axis.extent == 0
    return places[0] if is_plain else None


def _can_repack(formula: Formula, value: Expr, axis: Var, run: int) -> bool:
    element, *others = loads_in(value)
    tests = [node.args[0] for node in walk(value) if isinstance(node, Op) and node.name == "select"]
    return (
        not others
        and element.dtype == value.dtype
        and _dimension(element, axis) is not None
        and sum(each.buffer == element.buffer for each in loads_in(formula.body)) == 1
        and all(test.buffers or axis not in test.variables for test in tests)
        and (axis.extent % run == 0 or as_copy(value) is not None)  # a function of the padding need not be zero
    )


def _repacking(formula: Formula, parts: Sequence[_Operand], depth: list[Var]) -> _Plan:
    axis, size = depth[-1], size_of(parts[0].value.dtype)
    # Padding is multiplied like the rest, so a short axis gets shorter runs.
    run = next((run for run in (16 // size, 8 // size) if -axis.extent % run <= axis.extent / 2), 4 // size)
    runs = {part: part.run([axis]) for part in parts}
    repacked = tuple(part for part in parts if runs[part] < run and _can_repack(formula, part.value, axis, run))
    copies = sum(part.copied / (run if part in repacked else runs[part]) for part in parts)
    return _Plan(copies * (1 + -axis.extent % run / axis.extent), depth, run, repacked)


def _is_worth_it(plan: _Plan, direct: _Plan) -> bool:
    """Only if it spares copies of single elements. Those of a window cost most, for their index arithmetic."""
    saved = 0.0
    for part in plan.repacked:
        if part.run(direct.depth) * size_of(part.value.dtype) < 4:
            is_window = volume(part.value.variables) != sum(buffer.size for buffer in part.value.buffers)
            saved += part.copied * (8 if is_window else 0.5)
    return saved >= sum(buffer.size for part in plan.repacked for buffer in part.value.buffers)


def _repack(do: Recorder, stage: str, element: Load, axis: Var, run: int) -> tuple[str, int]:
    """Returns the copy, and how many of its axes come before the place that this one had."""
    copy, at = do(cache_read, element.buffer.name, stage, "global"), _dimension(element, axis)
    assert at is not None
    loops = names(do.state[copy].formula.axes)
    group, within = do(split, copy, loops[at], axis.extent)
    do(reorder, copy, *loops[:at], group, *loops[at + 1 :], *do(split, copy, within, run))
    do(layout, copy)
    do(keep_whole, copy)
    return copy, at + 1


def _schedule_repacking(do: Recorder, copy: str, before: int, extent: int) -> None:
    """Each thread transposes a small tile in its registers, so that both its loads and its stores are wide."""
    *axes, runs, lane = do.state[copy].formula.axes
    outer, inner = names(axes[:before]), axes[before:]
    tile, length = do(cache_write, copy, "local"), volume(inner)
    widest = 16 // size_of(do.state[copy].formula.buffer.dtype)
    is_one_piece = length <= _MOST_TAPS  # a thread's tile is then contiguous in the tensor
    width = length if is_one_piece else math.gcd(length, 8)

    read = [do(fuse, tile, *names(inner))] if inner else []
    do(layout, tile)
    do(reorder, tile, runs.name, lane.name, *read)
    lanes = math.gcd(lane.extent * length, extent * length, widest) if is_one_piece else width
    turn, within = do(split, tile, do(fuse, tile, lane.name, *read), lanes)
    do(unroll, tile, turn)
    do(vectorize, tile, within)
    do(keep_whole, tile)

    places = do(split, copy, do(fuse, copy, *names(inner)), width) if inner else ()
    pairs, pair = do(split, copy, runs.name, min(2, runs.extent))  # two threads fill a sector
    do(reorder, copy, *(spread := [*outer, pairs, *places[:1], pair]), *places[1:], lane.name)
    block, thread = do(split, copy, do(fuse, copy, *spread), _THREADS)
    do(bind, copy, block, "blockIdx.x")
    do(bind, copy, thread, "threadIdx.x")
    for loop in places[1:]:
        do(unroll, copy, loop)
    do(vectorize, copy, lane.name)
    do(compute_at, tile, copy, thread)


def align_operands(do: Recorder, knobs: Knobs, gpu: Gpu, stage: str) -> set[str]:
    """Returns the stages that repack operands, which have their schedules."""
    if not operand_type(with_cheap_producers(do.state, stage), gpu):
        return set()
    inline_operands(do, stage, None)
    formula = do.state[stage].formula
    parts, depth = _operands(formula), moving(formula.reduce_axes)
    orders = [[*(axis for axis in depth if axis is not last), last] for last in reversed(depth)]
    plan = min(
        (_Plan(sum(part.copied / part.run(order) for part in parts), order) for order in orders),
        key=lambda each: each.copies,
    )
    other = min((_repacking(formula, parts, order) for order in orders), key=lambda each: each.copies)
    if other.repacked and other.copies < plan.copies and knobs.flag("REPACK", _is_worth_it(other, plan)):
        plan = other
    axis = plan.depth[-1]
    copies = [_repack(do, stage, loads_in(part.value)[0], axis, plan.run) for part in plan.repacked]
    do(reorder, stage, *names(plan.depth))
    if axis.extent % plan.run:
        do(split, stage, axis.name, plan.run)
    do(layout_reduction, stage)
    for copy, before in copies:
        _schedule_repacking(do, copy, before, axis.extent)
    return {copy for copy, _ in copies}
