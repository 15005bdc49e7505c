"""A loaded module, whose kernels can be launched."""

import collections
import ctypes
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from ptxopt.emulator import native, sampling
from ptxopt.emulator.errors import KernelFaultError, LaunchError, UnsupportedError
from ptxopt.emulator.layout import Globals, offsets
from ptxopt.emulator.memory import Bytes, Memory
from ptxopt.emulator.sampling import Extent
from ptxopt.emulator.translate import translate
from ptxopt.emulator.warpgroups import registers_at_entry
from ptxopt.occupancy import ClusterRules
from ptxopt.syntax import Directive, Function, Module, Variable

MAX_BLOCK, MAX_GRID = (1024, 1024, 64), (2**31 - 1, 65535, 65535)
MAX_SHARED_SPAN = 1 << 20  # as in memory.c
# Beyond this many instructions, optimising the C takes longer than it saves.
_OPTIMISED_INSTRUCTIONS = 2500
_GRID_WORKSPACE_BYTES = 8  # its size and the grid's barrier, as cooperative_groups has it

_one_at_a_time = threading.Lock()  # the runtime's state is global


@dataclass(frozen=True)
class Counts:
    """What a launch did. Where only some blocks ran, the totals are scaled up to all of them."""

    blocks: int
    blocks_run: int  # without those that ran only to find races
    code_size: int  # in instructions
    totals: Mapping[str, int]  # native.COUNTERS, and warp instructions as `UNIT_instructions`
    most_written_by_a_block: int | None  # bytes; known only where blocks were sampled


def _check_geometry(function: Function, grid: Extent, block: Extent, cluster: Extent | None) -> None:
    if objection := ClusterRules.of(function).objection(grid, cluster):
        raise LaunchError(objection)
    for what, extent, limits in (("grid", grid, MAX_GRID), ("block", block, MAX_BLOCK)):
        if not all(1 <= length <= limit for length, limit in zip(extent, limits, strict=True)):
            raise LaunchError(f"the {what} {extent} exceeds the limit of {limits}")
    most, required = function.directive("maxntid"), function.directive("reqntid")
    if math.prod(block) > (limit := min(MAX_BLOCK[0], math.prod(most.numbers) if most else MAX_BLOCK[0])):
        raise LaunchError(f"needs {math.prod(block)} threads in a block; the limit for it is {limit}")
    if required and (*required.numbers, 1, 1)[:3] != tuple(block):
        raise LaunchError(f"the block {block} is not the {required.numbers} that .reqntid requires")


def _is_old_tritons(module: Module) -> bool:
    """Older Tritons, such as 3.6, put no proxy fence after `cp.async`, and leave it to ptxas to keep the registers of
    a wgmma's A apart. That was long the practice, and their users can do nothing about it."""
    version = next(item.text for item in module.items if isinstance(item, Directive) and item.name == "version")
    is_tritons = any(isinstance(item, Variable) and item.name == "global_smem" for item in module.items)
    return is_tritons and int(version.partition(".")[0]) < 9


def _window(content: Bytes, name: str, marks: Bytes | None = None) -> native.MemoryWindow:
    return native.MemoryWindow(
        content.ctypes.data, None if marks is None else marks.ctypes.data, content.size, name.encode()
    )


class EmulatedKernel:
    """A PTX kernel that is translated to C and loaded, ready to launch on the CPU."""

    def __init__(self, module: Module, function: Function, module_globals: Globals, memory: Memory) -> None:
        translation, self._is_lenient = translate(module, function, module_globals), _is_old_tritons(module)
        self._function, self._translation, self._globals, self._memory = function, translation, module_globals, memory
        self._size = sum(block.total() for block in translation.basic_blocks)
        self._library = native.load(translation.text, optimise=self._size <= _OPTIMISED_INSTRUCTIONS)
        self._registers = registers_at_entry(function) if translation.is_asynchronous else 0
        self.parameter_bytes = offsets(function.parameters)[1]
        self.static_shared_bytes = translation.shared.static_bytes

    def launch(
        self,
        grid: Extent,
        block: Extent,
        shared_bytes: int,
        parameters: bytes,
        budget: int | None = None,
        unwritten: int | None = None,
        stale: bool | None = None,
        *,
        cluster: Extent | None = None,
        cooperative: bool = False,
        most_loops: int = 0,
        has_replicas: bool = False,
        progress: Callable[[], None] | None = None,
        sample_suffices: Callable[[], bool] | None = lambda: True,
    ) -> Counts:
        """Run every block or, if that would take more than `budget` thread instructions, a sample of whole clusters.
        All are run even then if they signal to each other, if the launch is cooperative, or if `sample_suffices` is
        None or says no. In those cases `progress` is called now and then, so long as blocks go on finishing.

        Reading shared memory that was never written is a fault, unless `unwritten` gives the byte that it holds. So
        is a read of global memory that races with a write, unless `stale` says whether it gets the old value. So is
        a block whose threads go round loops more than `most_loops` times in all, unless that is 0.

        With `has_replicas`, threads may store to one word of shared memory on one line. Triton has every lane store
        its copy of a sum, and the copies are rounded differently.
        """
        _check_geometry(self._function, grid, block, cluster)
        cluster = cluster or ClusterRules.of(self._function).declared
        if len(parameters) < self.parameter_bytes:
            raise LaunchError(f"the kernel takes {self.parameter_bytes} bytes of arguments, not {len(parameters)}")
        if self._translation.shared.dynamic_start + shared_bytes > MAX_SHARED_SPAN:
            raise LaunchError(f"needs {self.static_shared_bytes + shared_bytes} bytes of shared memory")
        arguments = np.frombuffer(parameters + bytes(1), np.uint8)[: self.parameter_bytes]
        workspace = np.zeros(_GRID_WORKSPACE_BYTES, np.uint8)
        grid_workspace = self._memory.adopt(workspace, "the grid's barrier").address if cooperative else 0
        windows, occupied = self._windows(arguments), self._translation.shared.occupied(shared_bytes)
        launch = native.LaunchState(
            entry=ctypes.cast(self._library.entry, ctypes.c_void_p),
            windows=windows,
            window_count=len(windows),
            shared_layout=occupied,
            shared_span=len(occupied),
            dynamic_shared=shared_bytes,
            total_shared=self.static_shared_bytes + shared_bytes,
            sites=len(self._translation.sites),
            basic_blocks=len(self._translation.basic_blocks),
            unwritten=256 if unwritten is None else unwritten,
            racing_reads=native.FAULTING if stale is None else native.STALE if stale else native.FRESH,
            is_asynchronous=self._translation.is_asynchronous,
            is_lenient=self._is_lenient,
            registers=self._registers,
            grid=tuple(grid),
            block=tuple(block),
            cluster=tuple(cluster or (1, 1, 1)),
            is_explicit_cluster=cluster is not None,
            grid_workspace=grid_workspace,
            most_loops=most_loops,
            has_replicas=has_replicas,
        )
        with _one_at_a_time:
            try:
                return self._run_within(budget, launch, progress, sample_suffices)
            finally:
                native.runtime().emu_finish()
                if cooperative:
                    self._memory.free(grid_workspace)

    def _windows(self, arguments: Bytes) -> "ctypes.Array[native.MemoryWindow]":
        allocations = self._memory.windows
        windows = (native.MemoryWindow * (max(allocations, default=native.GLOBAL) + 1))()
        windows[native.PARAMETER] = _window(arguments, "the parameters")
        windows[native.CONSTANT] = _window(self._globals.constant_bank, "constant memory")
        for number, allocation in allocations.items():
            windows[number] = _window(allocation.content, allocation.name, allocation.marks)
            windows[number].is_input, windows[number].is_mapped = allocation.is_input, allocation.is_mapped
            windows[number].watch = allocation.watch.address if allocation.watch else None
        return windows

    def _run_within(
        self,
        budget: int | None,
        launch: native.LaunchState,
        progress: Callable[[], None] | None,
        sample_suffices: Callable[[], bool] | None,
    ) -> Counts:
        """From here on the grid counts clusters, which without any are blocks."""
        x, y, z = (
            1 if launch.grid_workspace else n // each for n, each in zip(launch.grid, launch.cluster, strict=True)
        )
        grid, total, blocks = (x, y, z), x * y * z, math.prod(launch.grid)
        reporting = native.CALLBACK(progress) if progress else native.CALLBACK()
        # A block that drives the asynchronous units is often persistent, and does the work of many.
        if sample_suffices is None or launch.grid_workspace or launch.is_asynchronous:
            launch.progress = reporting
        if budget is None or launch.grid_workspace:
            return Counts(blocks, blocks, self._size, dict(+self._run(launch, range(total))), None)
        first = self._run(launch, [0])
        # Starting a thread costs about as much as 50 instructions, and a tensor core's product as one.
        cost = first["thread_instructions"] + 50 * math.prod(launch.block) * blocks // total + first["tensor_work"]
        cost += first["warpgroup_work"] // 16 + first["bulk_shared_bytes"] // 4  # which the runtime does in bulk
        if cost * total <= budget or len(sample := sampling.sampled_blocks(grid)) == total:
            return Counts(blocks, blocks, self._size, dict(first + self._run(launch, range(1, total))), None)
        if launch.signals:
            # A later block may wait in vain where the first did not wait at all.
            launch.progress, launch.most_loops = reporting, budget + 100 * cost + 1000 * total
            return Counts(blocks, blocks, self._size, dict(first + self._run(launch, range(1, total))), None)
        each = [first, *(self._run(launch, [number]) for number in sample[1:])]
        if sample_suffices is None or not sample_suffices():
            launch.progress = reporting
            rest = self._run(launch, np.delete(np.arange(total), sample))
            return Counts(blocks, blocks, self._size, dict(sum(each, rest)), None)
        weights = [sampling.weight(number, grid) for number in sample]
        totals = {
            key: sum(w * counts[key] for w, counts in zip(weights, each, strict=True)) for key in sum(each, first)
        }
        self._look_for_races(launch, grid, sample)
        most_written = math.ceil(max(counts["written_bytes"] for counts in each) * total / blocks)
        return Counts(blocks, len(sample) * blocks // total, self._size, totals, most_written)

    def _look_for_races(self, launch: native.LaunchState, grid: Extent, sample: Sequence[int]) -> None:
        """The sampled blocks lie far apart, so they may share no memory though others do."""
        self._run(launch, neighbours := sampling.neighbours(grid))
        done = {*sample, *neighbours}
        # Where all blocks would store far more than an allocation holds, some must store to the same bytes.
        crowded = [
            window
            for window in launch.windows[: launch.window_count]
            if window.stored_bytes * math.prod(grid) > 1.5 * window.size * len(done)
        ]
        for number in sampling.scattered(grid, done) if crowded else ():
            if all(window.is_shared for window in crowded):
                break
            self._run(launch, [number])

    def _run(self, launch: native.LaunchState, clusters: npt.ArrayLike) -> collections.Counter[str]:
        mixes = self._translation.basic_blocks
        visits, numbers = np.zeros(len(mixes), np.uint64), np.array(clusters, np.uint64)
        launch.warp_visits, launch.counts = visits.ctypes.data, (0,) * len(native.COUNTERS)
        outcome = native.runtime().emu_run(ctypes.byref(launch), numbers.ctypes, ctypes.c_uint64(len(numbers)))
        if outcome == native.LACKING:
            raise UnsupportedError(self._translation.lacking[launch.lacked])
        if outcome == native.FAULTED:
            raise KernelFaultError(launch.message.decode(errors="replace"))
        launch.continues = True
        counts = collections.Counter(dict(zip(native.COUNTERS, launch.counts, strict=True)))
        for times, mix in zip(visits.tolist(), mixes, strict=True):
            counts.update({f"{unit}_instructions": times * count for unit, count in mix.items()})
        return counts


class Program:
    """A PTX module loaded into emulated `memory`. A kernel is translated when it is first asked for."""

    def __init__(self, module: Module, memory: Memory) -> None:
        if not any(
            isinstance(item, Directive) and (item.name, item.text) == ("address_size", "64") for item in module.items
        ):
            raise UnsupportedError("the emulator needs .address_size 64")
        self.module, self._memory = module, memory
        self._globals = Globals(module, memory)
        self._kernels: dict[str, EmulatedKernel] = {}

    def kernel(self, name: str) -> EmulatedKernel:
        """Raises KeyError if the module has none of this name."""
        if name not in self._kernels:
            self._kernels[name] = EmulatedKernel(self.module, self.module.kernels[name], self._globals, self._memory)
        return self._kernels[name]

    def variable(self, name: str) -> Bytes:
        """A global or constant variable's bytes, to read or to write. Raises KeyError if there is none."""
        return self._globals.contents[name]

    def variables(self) -> list[Bytes]:
        return list(self._globals.contents.values())

    def unload(self) -> None:
        self._globals.free()
