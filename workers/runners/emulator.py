"""Runs a build's PTX on the emulator. Its times are estimates."""

import contextlib
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ptxopt.emulator.architectures import ARCHITECTURES
from ptxopt.emulator.errors import KernelFaultError, LaunchError, UnsupportedError
from ptxopt.emulator.estimate import estimate_ms
from ptxopt.emulator.memory import Memory
from ptxopt.emulator.native import WRITTEN
from ptxopt.emulator.program import Counts, Program
from ptxopt.occupancy import MAX_THREADS, most_threads
from ptxopt.parser import parse
from ptxopt.syntax import PtxError
from records.device import Device
from records.errors import FarmError
from records.job import Build
from records.kernel import Workload
from records.measurement import CandidateError
from workers.arrays import Array, Bytes, as_bytes, packed, scalar
from workers.compare import same_bytes
from workers.runners import GUARD_BYTES, Loaded, cpu_device, launch_limits
from workers.sandbox import child
from workers.toolchains import c
from workers.toolchains.ptxas import PTX

# Raise this when a change to the counts or the estimate makes earlier estimates incomparable with new ones.
VERSION = 1
# In thread instructions, about two seconds' worth. Of a launch that would take more, blocks are sampled.
BUDGET = 300_000_000


class _Emulated(Loaded):
    def __init__(self, runner: "EmulatorRunner", build: Build, program: Program, values: Mapping[str, Array]) -> None:
        (self._launch,) = build.launches
        self._runner, self._resources = runner, build.resources
        self._kernel = program.kernel(self._launch.function)
        self._arguments = packed([values[name] for name in self._launch.arguments])
        self._estimate_ms = math.nan
        self._outputs_before: Mapping[str, Bytes] = {}
        self._notes: Mapping[str, str] = {}

    def _launch_once(self, budget: int | None, unwritten: int | None) -> Counts:
        geometry = self._launch.geometry
        assert geometry is not None
        self._runner.set_outputs(self._outputs_before)
        return self._kernel.launch(
            geometry.grid, geometry.block, geometry.shared_bytes, self._arguments, budget, unwritten
        )

    def _launch_past_padding(self, budget: int | None) -> Counts:
        """Threads beyond an edge often read shared memory that nobody filled, and throw the result away. Such a
        read is let pass, and noted, if two very different contents of that memory give the same outputs."""
        try:
            return self._launch_once(budget, None)
        except KernelFaultError as fault:
            if not fault.is_unwritten_read:
                raise
            self._launch_once(budget, 0xFF)
            with_nans = self._runner.outputs()
            counts = self._launch_once(budget, 0x00)
            if not all(same_bytes(with_nans[name], content) for name, content in self._runner.outputs().items()):
                raise
            self._notes = {"harmless_read": str(fault)}
            return counts

    def _run(self, budget: int | None) -> Counts:
        try:
            return self._launch_past_padding(budget)
        except LaunchError as error:
            raise CandidateError("launch_error", str(error)) from None
        except KernelFaultError as fault:
            raise CandidateError("wrong_result" if fault.silent_on_a_gpu else "crash", str(fault)) from None

    def call(self) -> float:
        runner, geometry = self._runner, self._launch.geometry
        assert geometry is not None
        self._outputs_before = runner.outputs()
        counts, checked = self._run(BUDGET), {}
        if counts.blocks_run < counts.blocks:
            checked = {name: marks == WRITTEN for name, marks in runner.marks.items()}
            if not any(mask.any() for mask in checked.values()):
                # Only sums over all blocks come out, so only all blocks can be checked. These have shown that they end.
                with child.waiting(0):
                    counts, checked = self._run(None), {}
            elif (counts.most_written_by_a_block or 0) * counts.blocks < (needed := runner.poisoned_bytes):
                most = f"{counts.blocks} blocks that write at most {counts.most_written_by_a_block} bytes each"
                raise CandidateError("wrong_result", f"{most} cannot fill {needed} bytes of output")
        self.unchecked = {name: ~mask for name, mask in checked.items()}
        extent = {"sampled": bool(checked), "blocks": counts.blocks, "blocks_run": counts.blocks_run}
        self.conditions = {**extent, **self._notes, "counts": dict(counts.totals)}
        method = runner.workload.method
        self._estimate_ms = estimate_ms(
            ARCHITECTURES[runner.device.arch],
            counts,
            math.prod(geometry.block),
            self._resources,
            geometry.shared_bytes,
            sum(arg.nbytes for arg in runner.workload.args),
            cold=method.cache == "cold",
            with_launch=method.timer != "cycles",
        )
        return self._estimate_ms

    def time(self, calls: int) -> float:
        return self._estimate_ms


class EmulatorRunner:
    MIN_SAMPLE_MS: ClassVar[float] = 0.0

    @staticmethod
    def devices(arch: str | None) -> list[Device]:
        """One for each core: estimates do not disturb each other."""
        if arch is None or arch not in ARCHITECTURES:
            raise FarmError(f"there is no emulator:{arch}; choose from {', '.join(ARCHITECTURES)}")
        c.compiler()
        known = ARCHITECTURES[arch]
        limits = {"capability": int(arch[3:]), "multiprocessors": known.multiprocessors, "max_threads": MAX_THREADS}
        limits |= {"shared_bytes": known.shared_kibibytes << 10, "l2_bytes": known.l2_mebibytes << 20}
        name, memory = f"emulator:{arch}", cpu_device.memory_bytes()
        return [
            Device("emulator", name, arch, f"emulator {VERSION}", memory, limits, index=index, uid=f"emulator-{index}")
            for index in range(len(os.sched_getaffinity(0)))
        ]

    def __init__(self, device: Device, workload: Workload, data: Mapping[str, Bytes], folder: Path) -> None:
        self.device, self.workload, self._data, self._memory = device, workload, data, Memory()
        buffers = [arg for arg in workload.args if arg.is_buffer]
        self._buffers = {arg.name: np.empty(arg.nbytes + 2 * GUARD_BYTES, np.uint8) for arg in buffers}
        self.marks = {arg.name: np.zeros(arg.nbytes, np.uint8) for arg in buffers if arg.is_output}
        self.poisoned_bytes = sum(arg.nbytes for arg in buffers if not arg.has_data)
        self._addresses = {}
        for name, buffer in self._buffers.items():
            # Without its guard zones, so that the emulator itself reports a stray access, with its thread and line.
            allocation = self._memory.adopt(buffer[GUARD_BYTES:-GUARD_BYTES], name)
            allocation.marks, self._addresses[name] = self.marks.get(name), allocation.address

    def write(self, name: str, offset: int, content: Bytes) -> None:
        self._buffers[name][offset : offset + content.size] = content

    def read(self, name: str) -> Bytes:
        return self._buffers[name]

    def outputs(self) -> dict[str, Bytes]:
        return {name: self._buffers[name].copy() for name in self.marks}

    def set_outputs(self, contents: Mapping[str, Bytes]) -> None:
        for name, marks in self.marks.items():
            self.write(name, 0, contents[name])
            marks.fill(0)

    def load(self, build: Build) -> _Emulated:
        values = {arg.name: scalar(arg) for arg in build.args if arg.shape is None}
        values |= {name: np.array(address, np.uint64) for name, address in self._addresses.items()}
        for launch in build.launches:
            threads = most_threads(build.resources["registers"])
            launch_limits.require_fit(launch, self.device, build.resources["shared_bytes"], threads)
        try:
            with child.waiting():  # translating is our work, not the candidate's
                program = Program(parse(build.files[PTX]), self._memory)
                for name, symbol in build.symbols.items():
                    content = self._data[name] if name in self._data else as_bytes(values[name])
                    launch_limits.require_room(name, content.size, (variable := program.variable(symbol)).size)
                    variable[: content.size] = content
                return _Emulated(self, build, program, values)
        except KeyError as error:
            raise CandidateError("launch_error", f"the module has no variable {error}") from None
        except (UnsupportedError, PtxError) as error:
            raise CandidateError("launch_error", str(error)) from None

    def timing(self) -> contextlib.AbstractContextManager[dict[str, Any]]:
        return contextlib.nullcontext({})

    def close(self) -> None:
        """Its memory is NumPy's, and goes with it."""


RUNNER = EmulatorRunner
