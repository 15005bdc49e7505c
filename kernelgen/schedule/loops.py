"""The steps that reshape and mark one stage's loops."""

import dataclasses

from kernelgen.compute.operator import unused
from kernelgen.errors import ScheduleError
from kernelgen.ir.statements import BLOCK_AXES, THREAD_AXES, Slot
from kernelgen.schedule.stage import Fuse, Loop, Split
from kernelgen.schedule.state import State

MAX_STAGES = 8  # of a pipeline


def require_unmarked(state: State, stage: str, name: str) -> Loop:
    if not (loop := state[stage].loop(name)).is_plain or name in (
        state[stage].tensorized,
        state[stage].stores_tiles_at,
    ):
        raise ScheduleError(f"the loop {name} is marked already; reshape loops first, and mark them afterwards")
    if guests := state.guests(stage, name):
        raise ScheduleError(f"{guests[0].name} is computed at the loop {name}; reshape loops before compute_at")
    return loop


def split(state: State, stage: str, loop: str, factor: int | None = None, parts: int | None = None) -> tuple[str, str]:
    """Into `loop.o` and `loop.i`. The inner one has `factor` iterations, or the outer one `parts`."""
    if (factor is None) == (parts is None) or not 0 < (factor or parts or 0) < 2**31:
        raise ScheduleError("give either a positive `factor` or a positive number of `parts`")
    reduces, old = require_unmarked(state, stage, loop).reduces, state[stage]
    outer, inner, at = unused(f"{loop}.o", old.names), unused(f"{loop}.i", old.names), old.place_of(loop)
    loops = (*old.loops[:at], Loop(outer, reduces), Loop(inner, reduces), *old.loops[at + 1 :])
    state.change(stage, loops=loops, relations=(*old.relations, Split(loop, outer, inner, factor, parts)))
    return outer, inner


def fuse(state: State, stage: str, *loops: str) -> str:
    """Neighbours, outermost first, into one whose name is theirs with `_` between."""
    if not loops:
        raise ScheduleError("name the loops to fuse")
    outer = state[stage].loop(loops[0]).name
    for inner in loops[1:]:
        old, at = state[stage], state[stage].place_of(outer)
        first, second = require_unmarked(state, stage, outer), require_unmarked(state, stage, inner)
        if old.place_of(inner) != at + 1:
            raise ScheduleError(f"{inner} is not the loop just inside {outer}; reorder them first")
        if first.reduces != second.reduces:
            raise ScheduleError(f"only one of {outer} and {inner} is a reduction loop")
        whole = unused(f"{outer}_{inner}", old.names)
        new = (*old.loops[:at], Loop(whole, first.reduces), *old.loops[at + 2 :])
        state.change(stage, loops=new, relations=(*old.relations, Fuse(outer, inner, whole)))
        outer = whole
    return outer


def reorder(state: State, stage: str, *loops: str) -> None:
    """These loops take each other's places in this order. The others stay where they are."""
    if len(set(loops)) < len(loops):
        raise ScheduleError("a loop is named twice")
    old, new = state[stage], list(state[stage].loops)
    for at, name in zip(sorted(map(old.place_of, loops)), loops, strict=True):
        new[at] = old.loop(name)
    state.change(stage, loops=tuple(new))


def _mark(state: State, stage: str, name: str, kind: str, may_reduce: bool) -> None:
    if (loop := state[stage].loop(name)).kind != "serial" or loop.unroll > 1:
        raise ScheduleError(f"the loop {name} is {'unrolled' if loop.unroll > 1 else loop.kind} already")
    if loop.reduces and not may_reduce:
        raise ScheduleError(f"{name} is a reduction loop, whose iterations depend on each other; use rfactor first")
    state.put(state[stage].with_loop(dataclasses.replace(loop, kind=kind)))


def parallel(state: State, stage: str, loop: str) -> None:
    """Share its iterations among the CPU's threads."""
    if state.on_gpu:
        raise ScheduleError("a GPU has no parallel loops; use bind")
    _mark(state, stage, loop, "parallel", may_reduce=False)


def vectorize(state: State, stage: str, loop: str) -> None:
    """Run its iterations as the lanes of a vector. It must end up innermost."""
    _mark(state, stage, loop, "vector", may_reduce=True)


def unroll(state: State, stage: str, loop: str, factor: int | None = None) -> None:
    """Wholly, or `factor` iterations at a time."""
    if factor is not None and not 0 < factor <= 1024:
        raise ScheduleError("the factor must be from 1 to 1024")
    _mark(state, stage, loop, "serial" if factor else "unrolled", may_reduce=True)
    state.put(state[stage].with_loop(dataclasses.replace(state[stage].loop(loop), unroll=factor or 1)))


def bind(state: State, stage: str, loop: str, axis: str) -> None:
    """To `blockIdx.x`, `threadIdx.y` and so on, or to `vthread`. A reduction loop may go to `threadIdx.x`."""
    if axis not in (known := (*BLOCK_AXES, *THREAD_AXES, "vthread")):
        raise ScheduleError(f"{axis!r} is not an axis; choose from {', '.join(known)}")
    if axis != "vthread" and not state.on_gpu:
        raise ScheduleError(f"a CPU has no {axis}; use parallel")
    if axis != "vthread" and (taken := [each.name for each in state[stage].loops if each.kind == axis]):
        raise ScheduleError(f"the loop {taken[0]} is bound to {axis} already")
    _mark(state, stage, loop, axis, may_reduce=axis == THREAD_AXES[0])


def reduce_by(state: State, stage: str, means: str) -> None:
    """How threads combine a bound reduction loop: by `shuffle`, if the block's shape allows, or `shared` memory."""
    if means not in ("shuffle", "shared"):
        raise ScheduleError(f"{means!r} is neither shuffle nor shared")
    if not any(loop.reduces and loop.kind in THREAD_AXES for loop in state[stage].loops):
        raise ScheduleError(f"no reduction loop of {stage} is bound to threads")
    state.change(stage, reduces_by=means)


def tensorize(state: State, stage: str, loop: str) -> None:
    """Run all that is within this reduction loop on tensor cores. It then has two loads and the products."""
    if not state.on_gpu or not state[stage].loop(loop).reduces or not state[stage].formula.is_reduction:
        raise ScheduleError("only a reduction loop on a GPU can be tensorized")
    state.change(stage, tensorized=loop)


def partition(state: State, stage: str, *loops: str) -> None:
    """Cut these loops, or all of the stage's, where the conditions within them change."""
    for name in loops or [loop.name for loop in state[stage].loops]:
        state.put(state[stage].with_loop(dataclasses.replace(state[stage].loop(name), partitioned=True)))


def prefetch(state: State, stage: str, loop: str, tensor: str, ahead: int, of_reads: bool = False) -> None:
    """Stream an input into the cache in memory's order, so many elements ahead of the kernel's own progress.

    With `of_reads`, each iteration instead fetches what lies that far beyond its own reads.
    """
    if state.on_gpu or tensor in state.stages or tensor not in state.arguments:
        raise ScheduleError("only an input can be prefetched, and only on a CPU")
    if not 0 <= ahead < 2**31:
        raise ScheduleError("`ahead` must be a number of elements, from 0 to 2**31 - 1")
    old = state[stage].loop(loop)
    new = dataclasses.replace(old, prefetched=(*old.prefetched, (state.arguments[tensor], ahead, of_reads)))
    state.put(state[stage].with_loop(new))


def pipeline(
    state: State,
    stage: str,
    loop: str,
    stages: tuple[int, ...],
    order: tuple[int, ...] | None = None,
    asynchronous: tuple[int, ...] = (),
) -> None:
    """Overlap iterations. `stages` and `order` have an entry for each stage computed at the loop, and one for the rest.

    A statement of stage s runs s iterations late. The copies of `asynchronous` stages are waited for only when read.
    """
    order = tuple(range(len(stages))) if order is None else order
    if len(order) != len(stages) or not stages:
        raise ScheduleError(f"an annotation is missing: there are {len(stages)} stages and {len(order)} orders")
    if len(set(order)) < len(order):
        raise ScheduleError(f"the order {order} repeats a place")
    if not all(0 <= each < MAX_STAGES for each in stages):
        raise ScheduleError(f"a stage must be from 0 to {MAX_STAGES - 1}")
    if unknown := set(asynchronous) - set(stages):
        raise ScheduleError(f"no statement has the asynchronous stage {min(unknown)}")
    slots = tuple(Slot(late, place, late in asynchronous) for late, place in zip(stages, order, strict=True))
    state.put(state[stage].with_loop(dataclasses.replace(state[stage].loop(loop), slots=slots)))
