"""Runs a build's PTX on the emulator. Its times are estimates."""

import collections
import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from farm.records.data_sets import USUAL
from farm.records.device import Device
from farm.records.errors import FarmError
from farm.records.job import Build
from farm.records.kernel import Extent, Launch, TensorMap, Workload
from farm.records.measurement import CandidateError
from farm.targets.c import toolchain as c_toolchain
from farm.targets.cuda import launch_limits
from farm.targets.cuda.ptxas import PTX
from farm.workers import host_cpu
from farm.workers.arrays import Array, Bytes, argument_values, as_bytes, packed, scalar
from farm.workers.buffers import GUARD_BYTES
from farm.workers.compare import same_bytes
from farm.workers.runner import HostCheckedRunner, Loaded
from farm.workers.sandbox import child
from ptxopt.emulator.architectures import ARCHITECTURES
from ptxopt.emulator.errors import KernelFaultError, LaunchError, UnsupportedError
from ptxopt.emulator.estimate import estimate_ms
from ptxopt.emulator.memory import Memory
from ptxopt.emulator.native import ATOMIC
from ptxopt.emulator.program import Counts, Program
from ptxopt.occupancy import MAX_THREADS, ClusterRules, most_threads
from ptxopt.parser import parse
from ptxopt.syntax import Function, PtxError
from ptxopt.tensor_maps import Tiling

# Raise this when a change to the counts or the estimate makes earlier estimates incomparable with new ones.
VERSION = 1
# In thread instructions, about two seconds' worth. Of a launch that would take more, blocks are sampled.
BUDGET = 300_000_000
_OTHER_DATA_SHARE = 16  # each data set but the usual one gets this fraction of it


def _resources_of(build: Build, launch: Launch) -> Mapping[str, Any]:
    found: Mapping[str, Any] = build.resources.get("kernels", {}).get(launch.function, build.resources)
    return found


def require_fit(resources: Mapping[str, Any], launch: Launch, device: Device, kernel: Function) -> None:
    geometry, known = launch.geometry, ARCHITECTURES[device.arch]
    assert geometry is not None
    launch_limits.require_fit(launch, device, resources["shared_bytes"], most_threads(resources["registers"]))

    def most_resident(cluster: Extent | None) -> int:
        shared_bytes = resources["shared_bytes"] + geometry.shared_bytes
        each = known.resident_blocks(math.prod(geometry.block), resources["registers"], shared_bytes)
        return each * known.multiprocessors // math.prod(cluster or ()) * math.prod(cluster or ())

    launch_limits.require_together(geometry, device, ClusterRules.of(kernel), most_resident)


def emulated_map(tensor_map: TensorMap, array_address: int) -> Array:
    tiling = Tiling(array_address + tensor_map.offset, *tensor_map.layout)
    for objection in tiling.objections():
        raise CandidateError("launch_error", f"the tensor map of {tensor_map.name}: {objection}")
    return np.frombuffer(tiling.emulated(), np.uint8)


class _Step:
    """One launch of a build."""

    def __init__(self, build: Build, launch: Launch, program: Program, values: Mapping[str, Array]) -> None:
        assert launch.geometry is not None
        self.geometry, self.resources, self.fills = launch.geometry, _resources_of(build, launch), launch.fills
        self._has_replicas = build.target == "triton"
        self._kernel, self._arguments = (
            program.kernel(launch.function),
            packed(argument_values(launch.arguments, values, emulated_map)),
        )

    def run(self, budget: int, unwritten: int | None, suffices: Callable[[], bool] | None) -> Counts:
        """The deadline is for each launch and, in one that must be run whole, for each block."""
        geometry, stale = self.geometry, None if unwritten is None else unwritten == 0xFF
        child.renew()
        return self._kernel.launch(
            *(geometry.grid, geometry.block, geometry.shared_bytes, self._arguments, budget, unwritten, stale),
            cluster=geometry.cluster,
            cooperative=geometry.cooperative,
            progress=child.renew,
            sample_suffices=suffices,
            has_replicas=self._has_replicas,
        )


class _Emulated(Loaded):
    def __init__(
        self, runner: "EmulatorRunner", steps: Sequence[_Step], scratch: Sequence[Bytes], variables: Sequence[Bytes]
    ) -> None:
        self._runner, self._steps, self._scratch = runner, steps, scratch
        self._writable = [*runner.writable(), *scratch, *variables]
        self._estimate_ms = math.nan
        self._earlier_marks: Mapping[str, Bytes] = {}  # of the launches before the last
        self._notes: Mapping[str, str] = {}

    def _launch(self, step: _Step, budget: int, unwritten: int | None) -> Counts:
        """Only the last launch can be sampled, since it may read all that the others write. Of those the sample is
        run first, which finds a fault or an endless loop at the grid's far end early."""
        for fill in step.fills:
            content = np.tile(np.frombuffer(bytes.fromhex(fill.element), np.uint8), fill.count)
            self._runner.write(fill.name, GUARD_BYTES + fill.offset, content)
        if step is not self._steps[-1]:
            return step.run(budget, unwritten, None)
        self._earlier_marks = {name: marks.copy() for name, marks in self._runner.marks.items() if self._steps[1:]}
        for marks in self._runner.marks.values():
            marks.fill(0)
        return step.run(budget, unwritten, self._sample_suffices)

    def _sample_suffices(self) -> bool:
        """A sum over all blocks, or a `verify` function, needs all blocks."""
        every = self._runner.marks.values()
        if self._runner.workload.method.has_verify or any(marks.max(initial=0) >= ATOMIC for marks in every):
            return False
        return any(marks.any() for marks in every)

    def _launch_past_padding(self, budget: int) -> list[Counts]:
        """Threads beyond an edge often read what nobody filled or another writes, and throw the result away. Such a
        read is let pass, and noted, if very different contents of that memory give the same outputs."""
        every: list[Counts] = []
        for step in self._steps:
            before = [(content, content.copy()) for content in self._writable]
            try:
                every.append(self._launch(step, budget, None))
            except KernelFaultError as fault:
                if not fault.is_doubtful_read:
                    raise
                rest = self._steps[len(every) :]
                self._repeat(rest, before, budget, 0xFF)
                with_nans = self._runner.outputs()
                for huge in (0x7B, 0xFB):  # of either sign, since a maximum or a minimum ignores a NaN
                    counts = self._repeat(rest, before, budget, huge)
                    if not all(same_bytes(with_nans[name], each) for name, each in self._runner.outputs().items()):
                        raise
                self._notes = {"harmless_read": str(fault)}
                return every + counts
        return every

    def _repeat(
        self, steps: Sequence[_Step], before: Sequence[tuple[Bytes, Bytes]], budget: int, unwritten: int
    ) -> list[Counts]:
        for content, saved in before:
            content[:] = saved
        return [self._launch(step, budget, unwritten) for step in steps]

    def _run(self, budget: int) -> list[Counts]:
        for marks in self._runner.marks.values():
            marks.fill(0)
        for content in self._scratch:
            content.fill(0xFF)
        try:
            return self._launch_past_padding(budget)
        except (LaunchError, UnsupportedError) as error:
            raise CandidateError("launch_error", str(error)) from None
        except KernelFaultError as fault:
            raise CandidateError("wrong_result" if fault.silent_on_a_gpu else "crash", str(fault)) from None

    def call(self) -> float:
        runner = self._runner
        is_usual = runner.workload.data_set == USUAL
        every, checked = self._run(BUDGET if is_usual else BUDGET // _OTHER_DATA_SHARE), {}
        if (last := every[-1]).blocks_run < last.blocks:
            # What earlier launches left in an output is not final if the last one writes there too.
            checked = {
                name: (marks if marks.any() else self._earlier_marks.get(name, marks)) != 0
                for name, marks in runner.marks.items()
            }
            needed = runner.poisoned_bytes - sum(map(np.count_nonzero, self._earlier_marks.values()))
            if is_usual and (last.most_written_by_a_block or 0) * last.blocks < needed:
                most = f"{last.blocks} blocks that write at most {last.most_written_by_a_block} bytes each"
                raise CandidateError("wrong_result", f"{most} cannot fill {needed} bytes of output")
        self.unchecked = {name: ~mask for name, mask in checked.items()}
        blocks = {"blocks": sum(each.blocks for each in every), "blocks_run": sum(each.blocks_run for each in every)}
        totals: collections.Counter[str] = collections.Counter()
        for counts in every:
            totals.update(counts.totals)
        self.conditions = {"sampled": bool(checked), **blocks, **self._notes, "counts": dict(totals)}
        self._estimate_ms = sum(map(self._estimate, self._steps, every))
        return self._estimate_ms

    def _estimate(self, step: _Step, counts: Counts) -> float:
        workload = self._runner.workload
        return estimate_ms(
            ARCHITECTURES[self._runner.device.arch],
            counts,
            math.prod(step.geometry.block),
            step.resources,
            step.geometry.shared_bytes,
            sum(arg.nbytes for arg in workload.args) + sum(content.size for content in self._scratch),
            cold=workload.method.cache == "cold",
            with_launch=workload.method.timer != "cycles",
        )

    def time(self, calls: int) -> float:
        return self._estimate_ms


class EmulatorRunner(HostCheckedRunner):
    """Runs PTX on the emulator."""

    @staticmethod
    def devices(arch: str | None) -> list[Device]:
        """One for each core: estimates do not disturb each other."""
        if arch is None or arch not in ARCHITECTURES:
            raise FarmError(f"there is no emulator:{arch}; choose from {', '.join(ARCHITECTURES)}")
        c_toolchain.compiler()
        known = ARCHITECTURES[arch]
        limits = {"capability": int(arch[3:]), "multiprocessors": known.multiprocessors, "max_threads": MAX_THREADS}
        limits |= {"shared_bytes": known.shared_kibibytes << 10, "l2_bytes": known.l2_mebibytes << 20}
        name, memory = f"emulator:{arch}", host_cpu.memory_bytes()
        device = Device("emulator", name, arch, f"emulator {VERSION}", memory, limits, is_simulated=True)
        return [
            dataclasses.replace(device, index=index, uid=f"emulator-{index}")
            for index in range(len(os.sched_getaffinity(0)))
        ]

    def __init__(self, device: Device, workload: Workload, data: Mapping[str, Bytes], folder: Path) -> None:
        self.device, self.workload, self._data, self._memory = device, workload, data, Memory()
        buffers = [arg for arg in workload.args if arg.is_buffer]
        self._buffers = {arg.name: np.empty(arg.nbytes + 2 * GUARD_BYTES, np.uint8) for arg in buffers}
        self.marks = {arg.name: np.zeros(arg.nbytes, np.uint8) for arg in buffers if arg.is_output}
        self.poisoned_bytes = sum(arg.nbytes for arg in buffers if arg.is_output and not arg.has_data)
        self._addresses = {}
        self._variables: list[tuple[str, Bytes]] = []  # that hold an array arg
        self._workspaces = [arg.name for arg in buffers if arg.role == "scratch"]  # each build has a size of its own
        for name, buffer in self._buffers.items():
            if name in self._workspaces:
                continue
            # Without its guard zones, so that the emulator itself reports a stray access, with its thread and line.
            allocation = self._memory.adopt(buffer[GUARD_BYTES:-GUARD_BYTES], name)
            allocation.marks, self._addresses[name] = self.marks.get(name), allocation.address
            allocation.is_input = name not in self.marks

    def write(self, name: str, offset: int, content: Bytes) -> None:
        self._buffers[name][offset : offset + content.size] = content

    def read(self, name: str) -> Bytes:
        return self._buffers[name]

    def outputs(self) -> dict[str, Bytes]:
        return {name: self._buffers[name].copy() for name in self.marks}

    def writable(self) -> list[Bytes]:
        """What a launch may change: outputs, their marks, and scratch args."""
        return [*(self._buffers[name] for name in (*self.marks, *self._workspaces)), *self.marks.values()]

    def load(self, build: Build) -> _Emulated:
        values = {arg.name: scalar(arg) for arg in build.args if arg.shape is None}
        values |= {name: np.array(address, np.uint64) for name, address in self._addresses.items()}
        scratch = {name: self._memory.allocate(size, name) for name, size in build.scratch.items()}
        values |= {name: np.array(allocation.address, np.uint64) for name, allocation in scratch.items()}
        for arg in build.workspaces:
            own = self._memory.adopt(self._buffers[arg.name][GUARD_BYTES:][: arg.nbytes], arg.name)
            values[arg.name] = np.array(own.address, np.uint64)
        try:
            with child.waiting():  # translating is our work, not the candidate's
                program = Program(parse(build.files[PTX]), self._memory)
                for launch in build.launches:
                    function = program.module.kernels[launch.function]
                    require_fit(_resources_of(build, launch), launch, self.device, function)
                for name, symbol in build.symbols.items():
                    content = self._data[name] if name in self._data else as_bytes(values[name])
                    launch_limits.require_room(name, content.size, (variable := program.variable(symbol)).size)
                    variable[: content.size] = content
                    self._variables += [(name, variable[: content.size])] * (name in self._data)
                steps = [_Step(build, launch, program, values) for launch in build.launches]
                return _Emulated(self, steps, [each.content for each in scratch.values()], program.variables())
        except KeyError as error:
            raise CandidateError("launch_error", f"the module has no variable {error}") from None
        except (UnsupportedError, PtxError) as error:
            raise CandidateError("launch_error", str(error)) from None

    def switch_to(self, workload: Workload, data: Mapping[str, Bytes]) -> None:
        self.workload = workload
        for name, variable in self._variables:
            variable[:] = data[name]


RUNNER = EmulatorRunner
