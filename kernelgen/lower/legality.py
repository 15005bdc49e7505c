"""What only a whole schedule can get wrong."""

import math
from collections.abc import Mapping, Sequence

from kernelgen.errors import ScheduleError
from kernelgen.expr.dtypes import size_of
from kernelgen.expr.nodes import Buffer, Expr
from kernelgen.ir.statements import BLOCK_AXES, GPU_AXES, THREAD_AXES
from kernelgen.lower.nest import Level, Nest
from kernelgen.machine import Gpu
from kernelgen.schedule.stage import Stage
from kernelgen.schedule.state import State

MAX_LANES, MAX_UNROLLED, MAX_ELEMENTS = 64, 4096, 2**32
_LIMITS = dict(zip(GPU_AXES, (2**31 - 1, 65535, 65535, 1024, 1024, 64), strict=True))


def scope_of(state: State, stage: Stage) -> str:
    is_spread = any(loop.kind in THREAD_AXES and not loop.reduces for loop in stage.loops)
    if not state.on_gpu:
        return "local" if stage.host else "global"
    scope = stage.scope or ("global" if stage.host is None else "shared" if is_spread else "local")
    if (scope == "global") != (stage.host is None):
        remedy = "which no other kernel can see; use compute_at" if stage.host is None else "but is computed at a loop"
        raise ScheduleError(f"{stage.name} is in {scope} memory, {remedy}")
    if scope == "local" and is_spread:
        raise ScheduleError(f"{stage.name} is local to each thread, so threads cannot share its elements out")
    return scope


def check_loops(state: State, stage: Stage, outer: Sequence[Level], own: Sequence[Level]) -> None:
    around = [level.loop.kind for level in outer]
    for at, (_, loop, var) in enumerate(own):
        what, guests = f"the loop {loop.name} of {stage.name}", state.guests(stage.name, loop.name)
        if loop.kind == "vector" and (at < len(own) - 1 or guests):
            raise ScheduleError(f"{what} is vectorized, so it must be innermost, with nothing computed at it")
        if var.extent > (
            most := {"vector": MAX_LANES, "unrolled": MAX_UNROLLED, "vthread": 64}.get(loop.kind, math.inf)
        ):
            raise ScheduleError(f"{what} has {var.extent} iterations, but a {loop.kind} loop may have {most}; split it")
        if loop.kind == "parallel" and "parallel" in around:
            raise ScheduleError(f"{what} is parallel within another parallel loop; fuse them")
        if loop.kind in BLOCK_AXES and outer:
            raise ScheduleError(f"{what} is bound to blocks, but {stage.name} is computed within another stage's block")
        if loop.kind in THREAD_AXES and loop.reduces:
            _check_reduction_across_threads(what, loop.kind in around, own)
        if stage.tensorized and at > stage.place_of(stage.tensorized) and guests:
            raise ScheduleError(f"{what} runs on tensor cores, so nothing can be computed at it")
        if (loop.ring or loop.alternates) and (loop.kind != "serial" or loop.slots or (loop.ring and loop.alternates)):
            raise ScheduleError(
                f"{what} {'has a ring' if loop.ring else 'alternates'}, so it must be a plain serial loop"
            )
        if (stage.is_tensor_copy or (stage.stores_tiles_at and at > stage.place_of(stage.stores_tiles_at))) and guests:
            raise ScheduleError(f"{what} is part of a tile's copy, so nothing can be computed at it")
        if loop.prefetched and (loop.slots or loop.kind == "vector"):
            raise ScheduleError(f"{what} is {'pipelined' if loop.slots else 'vectorized'}, so it cannot prefetch")
        if loop.slots and loop.kind not in ("serial", "unrolled"):
            raise ScheduleError(f"{what} is {loop.kind}, so it has no order of iterations to pipeline")
        around.append(loop.kind)
    if stage.formula.reducer == "rank":
        _check_ranking(state, stage)
    if stage.rolls and outer[-1].loop.kind not in ("serial", "unrolled"):
        raise ScheduleError(f"{stage.name} cannot roll along {outer[-1].loop.name}, whose iterations have no order")


def _check_ranking(state: State, stage: Stage) -> None:
    last = [axis.name for axis in (stage.formula.ordered_axis, *stage.formula.reduce_axes)]
    if [loop.name for loop in stage.loops[-2:] if loop.is_plain and not state.guests(stage.name, loop.name)] != last:
        raise ScheduleError(
            f"{stage.name} is a top-k, so {' and '.join(last)} must stay its last loops, "
            "unmarked and with nothing computed at them"
        )


def _check_reduction_across_threads(what: str, is_taken: bool, own: Sequence[Level]) -> None:
    if is_taken:
        raise ScheduleError(f"{what} reduces across threads that a loop around it has given different work")
    reducing = [level.loop.reduces for level in own]
    if reducing != sorted(reducing):
        raise ScheduleError(f"{what} reduces across threads, so the reduction loops must be the innermost")


def check_ready(nest: Nest, value: Expr, loops: int, nests: Mapping[str, Nest]) -> None:
    """For a value that a stage reads within only so many of its loops."""
    for its in (nests[buffer.name] for buffer in value.buffers if buffer.name in nests):
        if len(its.outer) > len(nest.outer) + loops:
            raise ScheduleError(
                f"{nest.stage.name} needs {its.stage.name} before its loop {nest.own[loops].loop.name} begins, "
                "so that must be computed further out"
            )


def check_buffer(buffer: Buffer) -> None:
    if buffer.size > MAX_ELEMENTS:
        raise ScheduleError(f"{buffer.name} would have {buffer.size} elements; the limit is {MAX_ELEMENTS}")
    row = buffer.shape[-1] * size_of(buffer.dtype)
    if buffer.is_swizzled and (buffer.scope != "shared" or len(buffer.shape) < 2 or row < 16 or row.bit_count() > 1):
        raise ScheduleError(
            f"to be swizzled, {buffer.name} must be shared, with rows of 16, 32, 64, ... bytes; they have {row}"
        )


def launch_extents(kernel: Sequence[Nest], gpu: Gpu) -> Mapping[str, int]:
    """Of the axes that one kernel's stages bind."""
    bound: dict[str, Level] = {}
    for level in (level for nest in kernel for level in nest.own if level.loop.kind in GPU_AXES):
        axis, extent = level.loop.kind, level.var.extent
        if (first := bound.setdefault(axis, level)).var.extent != extent:
            raise ScheduleError(
                f"{axis} has {first.var.extent} iterations in {first.stage} but {extent} in {level.stage}; "
                "split both by one factor"
            )
        if extent > _LIMITS[axis]:
            raise ScheduleError(f"{axis} has {extent} iterations in {level.stage}; the limit is {_LIMITS[axis]}")
    extents = {axis: bound[axis].var.extent for axis in GPU_AXES if axis in bound}
    if (threads := math.prod(extents.get(axis, 1) for axis in THREAD_AXES)) > gpu.max_threads:
        raise ScheduleError(f"{kernel[0].stage.name} has {threads} threads in a block; the limit is {gpu.max_threads}")
    return extents
