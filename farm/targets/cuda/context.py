"""What a sandbox keeps on its GPU from one job to the next."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from farm.records.device import Device
from farm.records.gpu_errors import KERNEL_FAULTS, MACHINE_FAULTS
from farm.records.kernel import Geometry
from farm.records.measurement import CandidateError, Status, WorkerError
from farm.targets.cuda import gpus
from farm.targets.cuda.libcuda import Driver, DriverError
from farm.workers.arrays import Array

RESULT_WORDS = 32  # of 8 bytes
_ONE_THREAD = Geometry((1, 1, 1), (1, 1, 1))
_BLOCK, _BLOCKS_PER_MULTIPROCESSOR, _LEAST_PER_THREAD = 256, 8, 16
# The GPU gives each context that has work about two milliseconds in turn.
_PROBE_NS = 5_000_000


@contextlib.contextmanager
def failing_as(status: Status | None) -> Iterator[None]:
    """Turn the driver's errors into the candidate's failure. For None, or if the machine caused it, the worker's."""
    try:
        yield
    except DriverError as error:
        if status is None or error.code in MACHINE_FAULTS:
            raise WorkerError(f"the GPU failed: {error}") from None
        raise CandidateError("crash" if error.code in KERNEL_FAULTS else status, str(error)) from None


def word(number: int) -> Array:
    """An address or a count, as a kernel's argument."""
    return np.array(number, np.uint64)


class GpuContext:
    """A stream, two events, and the farm's own kernels. They are PTX, so that a node needs no compiler for them."""

    def __init__(self, driver: Driver, device: Device) -> None:
        self.driver, self.device = driver, device
        driver.use_device(device.index)
        self.stream, self.start, self.end = driver.create_stream(), driver.create_event(), driver.create_event()
        self._module = driver.load_module(Path(__file__).with_name("check_kernels.ptx").read_bytes())
        self._function = functools.cache(lambda name: driver.function(self._module, f"kernelfarm_{name}"))
        self.results = driver.allocate(8 * RESULT_WORDS)

    def delay(self, nanoseconds: int) -> None:
        """Keep the stream busy, so that what is queued behind this then runs with no gaps."""
        self.driver.launcher(
            self._function("delay"), _ONE_THREAD, self.stream, [word(nanoseconds), word(self.results)]
        )()

    def share_lost(self) -> float:
        """The share of the next few milliseconds in which the GPU does another process's work."""
        with failing_as(None):
            self.delay(_PROBE_NS)
            lost_ns, all_ns = self.read_results(2)
        return lost_ns / max(all_ns, 1)

    def launch_over(self, count: int, name: str, *values: Array) -> None:
        """One of our kernels, which loops over `count` elements."""
        most = _BLOCKS_PER_MULTIPROCESSOR * self.device.limits["multiprocessors"]
        blocks = min(most, 1 + count // (_BLOCK * _LEAST_PER_THREAD))
        geometry = Geometry((blocks, 1, 1), (_BLOCK, 1, 1))
        self.driver.launcher(self._function(name), geometry, self.stream, [word(count), *values])()

    def clear_results(self) -> None:
        self.driver.fill(self.results, bytes(8), RESULT_WORDS, self.stream)

    def read_results(self, words: int) -> list[int]:
        self.driver.download(results := np.empty(words, np.uint64), self.results)
        return list(map(int, results))


_contexts: dict[int, GpuContext] = {}


def context_of(device: Device) -> GpuContext:
    """It lasts as long as the process."""
    if device.index not in _contexts:
        with failing_as(None):
            _contexts[device.index] = GpuContext(gpus.driver(), device)
    return _contexts[device.index]
