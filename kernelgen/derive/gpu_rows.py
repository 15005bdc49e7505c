"""The rules for all but contractions on a GPU: threads along rows that they reduce, in tiles, or one to an element."""

from collections.abc import Collection, Iterable

from kernelgen.derive.knobs import Knobs, up_to
from kernelgen.derive.placement import can_inline, group_of
from kernelgen.derive.structure import (
    cost,
    dense_tail,
    feeders,
    is_dense_along,
    moving,
    names,
    runs_along_depth,
    stride_along,
    volume,
    widest,
)
from kernelgen.expr.nodes import Expr, Var, loads_in
from kernelgen.machine import Gpu
from kernelgen.schedule.loops import bind, fuse, partition, reduce_by, reorder, split, unroll, vectorize
from kernelgen.schedule.steps import Recorder
from kernelgen.schedule.storage import cache_read, cache_write, compute_at, compute_inline, pad_rows

_UNROLLED_WORK = 200


def _lanes(expr: Expr, axes: list[Var]) -> int:
    """How many elements a thread can load at once along these."""
    run = dense_tail(expr, axes)
    most = 16 // min((each.buffer.nbytes // each.buffer.size for each in loads_in(expr)), default=widest(expr))
    return (
        next(lanes for lanes in (8, 4, 2, 1) if lanes <= most and volume(run) % lanes == 0)
        if axes and is_dense_along(expr, run)
        else 1
    )


def _threads(knobs: Knobs, name: str, most: int, usual: int, others: Iterable[int]) -> int:
    return min(most, knobs.choose(name, min(most, usual), (each for each in others if each <= most)))


def _all_loops(do: Recorder, stage: str) -> list[str]:
    return [loop.name for loop in do.state[stage].loops if not loop.reduces]


def _in_registers(do: Recorder, stage: str, loop: str) -> None:
    """The reductions of which the stage is an epilogue."""
    for name in feeders(do.state, stage):
        formula = do.state[name].formula
        work = 1 + cost(formula.body)
        for axis in reversed(moving(formula.reduce_axes)):
            is_small = (work := work * axis.extent) <= _UNROLLED_WORK
            do(unroll, name, axis.name, None if is_small else 4)
            if not is_small:
                break
        do(compute_at, name, stage, loop)


def _along_x(do: Recorder, stage: str, loop: str, threads: int, lanes: int) -> None:
    outer, inner = do(split, stage, loop, threads * lanes)
    thread, lane = do(split, stage, inner, lanes)
    do(bind, stage, thread, "threadIdx.x")
    do(vectorize, stage, lane)
    do(unroll, stage, outer, 4)


def _is_deep(do: Recorder, stage: str) -> bool:
    return runs_along_depth(formula := do.state[stage].formula) and volume(formula.reduce_axes) > 8


def _by_rows(do: Recorder, knobs: Knobs, gpu: Gpu, head: str, apart: Collection[str]) -> set[str] | None:
    """Each row's reductions are taken across a row of threads, all of which then hold the result."""
    state, apart, axes = do.state, set(apart), moving(do.state[head].formula.axes)
    group = group_of(state, head, apart)
    if (depth := max((its.depth for name, its in group.items() if _is_deep(do, name)), default=None)) is None:
        return None

    def is_one_number(name: str) -> bool:
        return not group[name].overlaps and all(
            group[name].axes.get(axis) in axes[:depth] for axis in moving(state[name].formula.axes)
        )

    while misfit := next(
        (name for name in list(group)[1:] if group[name].depth < depth or not is_one_number(name)), None
    ):
        if can_inline(state, misfit) and group[misfit].depth >= depth and not group[misfit].overlaps:
            do(compute_inline, misfit)
        else:
            apart.add(misfit)
        group = group_of(state, head, apart)
    if not (deep := [name for name in group if _is_deep(do, name)]):
        return None
    length = max(volume(state[name].formula.reduce_axes) for name in deep)
    usual = (
        min(256, max(8, 1 << (length // 16).bit_length()))
        if volume(axes[:depth]) >= 64
        else min(1024, max(32, 1 << (length // 8).bit_length()))
    )
    threads = _threads(knobs, "THREADS", gpu.max_threads, usual, up_to(length, (4, 8, 16, 32, 64, 128, 256, 512, 1024)))
    rows = min(
        gpu.max_threads // threads,
        64,
        knobs.choose("ROWS", max(1, 128 // usual), up_to(volume(axes[:depth]), (1, 2, 4, 8, 16, 32))),
    )
    means = knobs.choose("REDUCE_BY", "shuffle", ["shared"]) if gpu.has_warps else "shared"
    is_wide = knobs.flag("WIDE", True)
    formula = state[head].formula
    outer = [*names(axis for axis in formula.axes if axis.extent == 1), *names(axes[:depth])]
    do(reorder, head, *outer, *names(axes[depth:]))
    block, row = do(split, head, do(fuse, head, *outer), rows)
    do(bind, head, block, "blockIdx.x")
    do(bind, head, row, "threadIdx.y")
    if rest := axes[depth:]:
        _along_x(do, head, do(fuse, head, *names(rest)), threads, _lanes(formula.body, rest) if is_wide else 1)
    for name in list(group)[1:]:
        if (its := state[name].formula).reducer:
            lanes = _lanes(its.body, moving(its.reduce_axes)) if is_wide else 1
            _along_x(do, name, do(fuse, name, *names(its.reduce_axes)), threads, lanes)
            do(reduce_by, name, means)
        do(compute_at, name, head, row)
    return set(group)


def _turned_copy(do: Recorder, head: str) -> Var | None:
    """Has a read that runs across the rows go through shared memory. Returns the axis along which it is dense."""
    axes = moving(do.state[head].formula.axes)
    for each in (reads := loads_in(do.state[head].formula.body)):
        across = next((axis for axis in axes[:-1] if stride_along(each, [axis]) == 1), None)
        is_plain = all(isinstance(at, Var) or not at.variables for at in each.indices) and each.variables == set(axes)
        if (
            across
            and is_plain
            and (stride_along(each, axes[-1:]) or 0) > 2
            and [its.buffer for its in reads].count(each.buffer) == 1
            and each.buffer.name in do.state.arguments
        ):
            do(pad_rows, do(cache_read, each.buffer.name, head), 1)
            return across
    return None


def _in_tiles(do: Recorder, knobs: Knobs, gpu: Gpu, head: str, apart: Collection[str]) -> set[str] | None:
    """A block first computes, in shared memory, what its tile of the head needs of each producer."""
    state, axes = do.state, moving(do.state[head].formula.axes)
    across = _turned_copy(do, head)
    group, apart = group_of(state, head, apart), set(apart)
    while misfit := next((name for name, its in group.items() if its.depth < len(axes) or _is_deep(do, name)), None):
        group = group_of(state, head, apart := apart | {misfit})
    for name in list(group)[1:]:
        if state[name].formula.reducer and not any(name in feeders(state, its.name) for its in state.readers(name)):
            do(cache_write, name)
    group = group_of(state, head, apart)
    fed = {its for name in group for its in feeders(state, name)}
    if not axes or not (members := [name for name in list(group)[1:] if name not in fed]):
        return None
    across = across or (axes[-2] if axes[1:] else None)
    wide = _threads(knobs, "TILE_COLUMNS", min(256, gpu.max_threads), 32 if across else 256, (16, 32, 64, 128, 256))
    tall = min(gpu.max_threads // wide, knobs.choose("TILE_ROWS", 8, (1, 2, 4, 8, 16))) if across else 1
    items = min(8, knobs.choose("ITEMS", 4, (1, 2, 4, 8)))
    top: list[str] = []
    rows: list[str] = []
    left, column = do(split, head, axes[-1].name, wide * (1 if across else items))
    if across:
        *top, within = do(split, head, across.name, tall * items)
        item, *rows = do(split, head, within, tall)
    else:
        item, column = do(split, head, column, wide)
    outer = [*names(axis for axis in state[head].formula.axes if axis not in (across, axes[-1])), *top, left]
    do(reorder, head, *outer, item, *rows, column)
    block, thread = do(fuse, head, *outer), do(fuse, head, *rows, column)
    for loop, axis in ((block, "blockIdx.x"), (item, "vthread"), (thread, "threadIdx.x")):
        do(bind, head, loop, axis)
    if gpu.may_branch_to_barriers and knobs.flag("PARTITION", False):
        do(partition, head, block)
    _in_registers(do, head, thread)
    for name in members:
        _, its_thread = do(split, name, do(fuse, name, *_all_loops(do, name)), wide * tall)
        do(bind, name, its_thread, "threadIdx.x")
        _in_registers(do, name, its_thread)
        do(compute_at, name, head, block)
    return {*group, *fed}


def _by_elements(do: Recorder, knobs: Knobs, gpu: Gpu, head: str) -> set[str]:
    formula = do.state[head].formula
    fed, most = feeders(do.state, head), _lanes(formula.body, moving(formula.axes))
    threads = _threads(knobs, "THREADS", gpu.max_threads, 128, (32, 64, 128, 256, 512))
    items = min(8, knobs.choose("ITEMS", 1, up_to(volume(formula.axes) / 4096, (1, 2, 4, 8))))
    lanes = most if most > 1 and not fed and knobs.flag("WIDE", True) else 1
    block, within = do(split, head, do(fuse, head, *_all_loops(do, head)), items * threads * lanes)
    item, within = do(split, head, within, threads * lanes)
    thread, lane = do(split, head, within, lanes)
    for loop, axis in ((block, "blockIdx.x"), (item, "vthread"), (thread, "threadIdx.x")):
        do(bind, head, loop, axis)
    do(vectorize, head, lane)
    if items > 1 and knobs.flag("PARTITION", True):
        do(partition, head, block)
    _in_registers(do, head, thread)
    return {head, *fed}


def schedule_rows(do: Recorder, knobs: Knobs, gpu: Gpu, head: str, apart: Collection[str], may_tile: bool) -> set[str]:
    """Returns the stages that it has scheduled."""
    if do.state[head].formula.reducer:
        do(cache_write, head)
    done = _by_rows(do, knobs, gpu, head, apart) or (_in_tiles(do, knobs, gpu, head, apart) if may_tile else None)
    return done or _by_elements(do, knobs, gpu, head)
