"""Runs a Python function with its Triton kernels on the emulator. Its time is the sum of their estimates."""

import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from farm.records.device import Device
from farm.records.job import Build
from farm.records.kernel import Arg, Workload
from farm.records.measurement import CandidateError, Status
from farm.targets.cuda.emulator import EmulatorRunner
from farm.targets.python import importing
from farm.targets.python.candidate import FunctionCandidate
from farm.triton import emulation
from farm.triton.launch import EmulatedLaunch, LaunchFaultError, NotEmulatedError
from farm.workers.arrays import Bytes
from farm.workers.buffers import GUARD_BYTES
from farm.workers.runner import HostCheckedRunner, Loaded
from farm.workers.sandbox import child

# By the kind of a fault. Any other is a crash.
_STATUSES: Mapping[str | None, Status] = {
    "race": "wrong_result",
    "uninitialised": "wrong_result",
    "launch": "launch_error",
}
_LONGEST_LAUNCH_S = 600.0


def activate(arch: str) -> emulation.EmulatorDriver:
    driver = emulation.activate(arch)
    torch.empty(0, device="cuda")  # from then on, memory that torch did not allocate counts as the device's
    return driver


class _Estimated(Loaded):
    compiles_at_first = True  # and an autotuned kernel tries its configs then

    def __init__(self, driver: emulation.EmulatorDriver, candidate: FunctionCandidate) -> None:
        self._driver, self._candidate, self._estimates = driver, candidate, list[float]()

    def _launch(self, launch: EmulatedLaunch) -> None:
        """Emulating is slow, and it finds an endless loop by itself, so it does not count against the deadline."""
        began = time.monotonic()
        child.postpone(_LONGEST_LAUNCH_S)
        try:
            self._driver.run(launch)
        except LaunchFaultError as fault:
            raise CandidateError(_STATUSES.get(fault.finding.kind, "crash"), str(fault)) from None
        except NotEmulatedError as error:
            raise CandidateError("launch_error", str(error)) from None
        finally:
            child.postpone(time.monotonic() - began - _LONGEST_LAUNCH_S)
        self._estimates.append(launch.estimate_ms)

    def call(self) -> float:
        self._estimates, self._driver.on_launch = [], self._launch
        with self._candidate.running():
            self._candidate.call()
            self._candidate.deliver()
        if not any(self._estimates):
            raise CandidateError("launch_error", "it launches no Triton kernel, and the emulator can time nothing else")
        self.conditions = {"launches": len(self._estimates)}
        return self.time(1)

    def time(self, calls: int) -> float:
        return sum(self._estimates)


class EmulatedFunctionRunner(HostCheckedRunner):
    """Each tensor's storage is its buffer without the guard zones, so the emulator itself finds a stray access."""

    @staticmethod
    def devices(arch: str | None) -> list[Device]:
        return EmulatorRunner.devices(arch)

    def __init__(self, device: Device, workload: Workload, data: Mapping[str, Bytes], folder: Path) -> None:
        self._driver, self._method = activate(device.arch), workload.method
        buffers = [arg for arg in workload.args if arg.is_buffer]
        self._memory = {arg.name: np.empty(arg.nbytes + 2 * GUARD_BYTES, np.uint8) for arg in buffers}
        torch.set_num_threads(1)  # each core is a device of its own

    def write(self, name: str, offset: int, content: Bytes) -> None:
        self._memory[name][offset : offset + content.size] = content

    def read(self, name: str) -> Bytes:
        return self._memory[name]

    def load(self, build: Build) -> Loaded:
        self._driver.on_launch = self._driver.run  # a module may launch as it is imported
        return _Estimated(self._driver, FunctionCandidate(build, self._method, self._memory_of, gpu=0))

    def close(self) -> None:
        importing.forget_all()

    def _memory_of(self, arg: Arg) -> Bytes:
        return self._memory[arg.name][GUARD_BYTES:][: arg.nbytes]


RUNNER = EmulatedFunctionRunner
