"""The steps for sm_90's asynchronous units: tensor copies, `wgmma`, and the warpgroups that drive them."""

import dataclasses

from kernelgen.errors import ScheduleError
from kernelgen.ir.statements import BLOCK_AXES
from kernelgen.machine import Gpu
from kernelgen.schedule.loops import tensorize
from kernelgen.schedule.state import State

MAX_SLOTS, MAX_CLUSTER = 16, 8


def _require_warpgroups(state: State) -> None:
    if not isinstance(state.machine, Gpu) or not state.machine.has_warpgroups:
        raise ScheduleError("only CUDA on sm_90 has this step")
    if state.operator.sizes:
        raise ScheduleError("this step needs sizes that are known at compile time")


def ring(state: State, stage: str, loop: str, slots: int) -> None:
    """Have a warpgroup of its own fill the shared tiles that are computed at this loop, up to `slots` tiles ahead."""
    _require_warpgroups(state)
    if not 1 <= slots <= MAX_SLOTS:
        raise ScheduleError(f"a ring has from 1 to {MAX_SLOTS} slots")
    state.put(state[stage].with_loop(dataclasses.replace(state[stage].loop(loop), ring=slots)))


def alternate(state: State, stage: str, loop: str) -> None:
    """Have two warpgroups take its iterations in turn, so that one's epilogue runs beside the other's products."""
    _require_warpgroups(state)
    if (old := state[stage].loop(loop)).reduces:
        raise ScheduleError(f"{loop} is a reduction loop, whose iterations depend on each other")
    state.put(state[stage].with_loop(dataclasses.replace(old, alternates=True)))


def tensor_copy(state: State, stage: str) -> None:
    """Fill a shared tile with TMA, in boxes of its last two axes."""
    _require_warpgroups(state)
    state.change(stage, is_tensor_copy=True)


def tensorize_warpgroups(state: State, stage: str, loop: str) -> None:
    """Run all that is within this reduction loop as `wgmma`, which reads its operands from shared memory."""
    _require_warpgroups(state)
    tensorize(state, stage, loop)
    state.change(stage, by_warpgroups=True)


def store_tiles(state: State, stage: str, loop: str) -> None:
    """Gather what a warp stores in an iteration of this loop in shared memory, and write it out in whole rows."""
    _require_warpgroups(state)
    if state[stage].formula.reducer:
        raise ScheduleError(f"{stage} is a reduction, which reads what it stores; use cache_write first")
    state.change(stage, stores_tiles_at=state[stage].loop(loop).name)


def cluster(state: State, stage: str, loop: str) -> None:
    """Make the blocks along this loop a cluster. They share the work of each tensor copy that they have in common."""
    _require_warpgroups(state)
    if (axis := state[stage].loop(loop).kind) not in BLOCK_AXES:
        raise ScheduleError(f"the loop {loop} must be bound to blocks first")
    if (blocks := state[stage].extents()[loop]) > MAX_CLUSTER:
        raise ScheduleError(f"the loop {loop} has {blocks} iterations, but a cluster may have {MAX_CLUSTER} blocks")
    state.change(stage, cluster=axis)
