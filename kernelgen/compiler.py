"""From a scheduled operator to source text: lowering, the passes in their order, and a printer."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from kernelgen.ir.statements import Program
from kernelgen.lower.loops import lower
from kernelgen.machine import Gpu, Machine
from kernelgen.passes.barriers import place_barriers
from kernelgen.passes.bound_checks import check_bounds
from kernelgen.passes.boundary_loads import unfold_edge_rules
from kernelgen.passes.cross_thread import reduce_across_threads
from kernelgen.passes.divisions import truncate_divisions
from kernelgen.passes.fenced_branches import fence_branches
from kernelgen.passes.flatten import flatten_indices
from kernelgen.passes.fuse_blocks import fuse_blocks
from kernelgen.passes.invariant_divisions import hoist_divisions
from kernelgen.passes.lift_attributes import lift_attributes
from kernelgen.passes.multicast import multicast_tiles
from kernelgen.passes.parallel_regions import form_teams
from kernelgen.passes.partition import partition_loops
from kernelgen.passes.pipeline import pipeline_loops
from kernelgen.passes.remainders import specialize_remainders
from kernelgen.passes.shared_memory import place_shared_memory
from kernelgen.passes.simplify import tidy
from kernelgen.passes.single_assignment import rename_apart
from kernelgen.passes.transposes import transpose_tiles
from kernelgen.passes.vectorize import vectorize_loops
from kernelgen.passes.virtual_threads import inject_virtual_threads
from kernelgen.passes.warpgroups import specialize_warpgroups
from kernelgen.passes.wide_access import widen_accesses
from kernelgen.printers import c, cuda, metal, opencl
from kernelgen.printers.source import Source
from kernelgen.schedule.state import State

Pass = Callable[[Program], Program]

_OPTIONAL = (fuse_blocks, lift_attributes, check_bounds)  # each is asked for by the step of its name
_LOOPS = (fuse_blocks, partition_loops, inject_virtual_threads, pipeline_loops)
_LAST = (check_bounds, rename_apart, truncate_divisions)
_ON_A_CPU = (specialize_remainders, flatten_indices, vectorize_loops, transpose_tiles, form_teams, lift_attributes)
_ON_A_GPU = (
    lift_attributes,
    place_barriers,
    reduce_across_threads,
    flatten_indices,
    place_shared_memory,
    widen_accesses,
)
CPU_PASSES = (tidy, unfold_edge_rules, *_LOOPS, *_ON_A_CPU, hoist_divisions, *_LAST)
GPU_PASSES = (tidy, *_LOOPS, *_ON_A_GPU, *_LAST)
OPENCL_PASSES = (tidy, *_LOOPS, *_ON_A_GPU, fence_branches, *_LAST)
CUDA_PASSES = (tidy, *_LOOPS, multicast_tiles, specialize_warpgroups, *_ON_A_GPU, *_LAST)
_PASSES = {"c": CPU_PASSES, "cuda": CUDA_PASSES, "opencl": OPENCL_PASSES, "metal": GPU_PASSES}
_PRINTERS = {"c": c.source, "cuda": cuda.source, "opencl": opencl.source, "metal": metal.source}


@contextlib.contextmanager
def deep_recursion() -> Iterator[None]:
    """Expressions are walked recursively, and a user's may be deep."""
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(max(before, 10_000))
    try:
        yield
    finally:
        sys.setrecursionlimit(before)


def _language(machine: Machine) -> str:
    return machine.language if isinstance(machine, Gpu) else "c"


def passes_for(state: State) -> list[Pass]:
    every = _PASSES[_language(state.machine)]
    return [each for each in every if each not in _OPTIONAL or each.__name__ in state.passes]


def programs(state: State) -> Iterator[tuple[str, Program]]:
    """The IR after lowering and after each pass."""
    yield "lower", (program := lower(state))
    for each in passes_for(state):
        yield each.__name__, (program := each(program))


def printed(program: Program, name: str) -> Source:
    """In the language of its machine."""
    return _PRINTERS[_language(program.machine)](program, name)


def source_of(state: State, name: str) -> Source:
    *_, (_, program) = programs(state)
    return printed(program, name)
