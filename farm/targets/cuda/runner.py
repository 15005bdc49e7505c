"""Holds a workload's buffers on an NVIDIA GPU, and loads builds there."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from farm.records.device import Device
from farm.records.job import Build
from farm.records.kernel import Extent, Fill, Geometry, Launch, Workload
from farm.records.measurement import CandidateError
from farm.targets.cuda import gpus, launch_limits, nvml
from farm.targets.cuda.buffers import DeviceBuffers
from farm.targets.cuda.context import context_of, failing_as, word
from farm.targets.cuda.libcuda import DeviceAttribute, Driver, DriverError, FunctionAttribute, has_attributes
from farm.targets.cuda.masters import masters_of
from farm.targets.cuda.ptxas import CUBIN
from farm.targets.cuda.tensor_maps import encoded
from farm.targets.cuda.timing import Enqueue, Launches, SelfTimed
from farm.workers.arrays import Array, Bytes, argument_values, as_bytes, scalar, whole_fill
from farm.workers.buffers import GUARD_BYTES, Buffers, Master, input_masters
from farm.workers.runner import Loaded, Runner
from ptxopt.cycles import COUNTER
from ptxopt.occupancy import MAX_CLUSTER, ClusterRules

# More dynamic shared memory than this, with the static counted in, must be asked for.
USUAL_SHARED_BYTES = 48 << 10
_CLUSTER_ATTRIBUTES = (
    FunctionAttribute.CLUSTER_SIZE_MUST_BE_SET,
    FunctionAttribute.REQUIRED_CLUSTER_WIDTH,
    FunctionAttribute.REQUIRED_CLUSTER_HEIGHT,
    FunctionAttribute.REQUIRED_CLUSTER_DEPTH,
)


class CudaRunner(Runner):
    """Launches kernels on an NVIDIA GPU."""

    MIN_SAMPLE_MS: ClassVar[float] = 0.2  # events tick in about half a microsecond
    RUNS_ON_THIS_THREAD: ClassVar[bool] = False

    @staticmethod
    def devices(arch: str | None) -> list[Device]:
        return gpus.describe_all()

    @staticmethod
    def require_health(device: Device) -> None:
        context_of(device).share_lost()

    @failing_as(None)
    def __init__(self, device: Device, workload: Workload, data: Mapping[str, Bytes], folder: Path) -> None:
        self._context = context = context_of(device)
        self._driver, self._device, self._timer = context.driver, device, workload.method.timer
        self._data, self._masters = input_masters(workload, data), masters_of(context)
        self._masters.begin_job()
        self._held = contextlib.ExitStack()
        self._args = [arg for arg in workload.args if arg.is_buffer]
        self._addresses = {arg.name: self._allocate(arg.nbytes + 2 * GUARD_BYTES) for arg in self._args}
        self._resets: list[Enqueue] = []
        self._symbol_setters: list[Callable[[], None]] = []
        for arg in filter(lambda arg: arg.is_restored, self._args):
            restore = (self._addresses[arg.name] + GUARD_BYTES, self._on_device(self._data[arg.name]), arg.nbytes)
            self._resets.append(functools.partial(self._driver.copy, *restore, context.stream))
        if workload.method.cache == "cold":
            size = 2 * device.limits["l2_bytes"]  # twice, since the cache does not simply drop what is oldest
            self._resets.append(functools.partial(self._driver.fill, self._allocate(size), b"\0", size, context.stream))

    def buffers(self) -> Buffers:
        return DeviceBuffers(self._context, self._masters, self._args, self._addresses)

    @failing_as("launch_error")
    def load(self, build: Build) -> Loaded:
        plain, _ = self._load(build, build.files)
        if self._timer != "cycles":
            return plain
        # Each multiprocessor has a clock of its own, so blocks that run one after another cannot be added up.
        blocks = sum(math.prod(launch.geometry.grid) for launch in build.launches if launch.geometry)
        if blocks > (most := self._device.limits["multiprocessors"]):
            raise CandidateError("launch_error", f'the timer "cycles" takes at most {most} blocks, not {blocks}')
        timed, modules = self._load(build, build.support)
        kilohertz = self._driver.device_attribute(self._device.index, DeviceAttribute.CLOCK_RATE)
        counter, _ = self._driver_for(build).variable(modules[CUBIN], COUNTER)
        return SelfTimed(self._context, plain, timed, counter, kilohertz)

    @failing_as(None)
    def switch_to(self, workload: Workload, data: Mapping[str, Bytes]) -> None:
        self._data = input_masters(workload, data)
        self._masters.begin_job()
        for set_symbol in self._symbol_setters:
            set_symbol()

    def sensors(self) -> nvml.Sensors:
        return nvml.Sensors(self._device.uid)

    def timing(self) -> contextlib.AbstractContextManager[dict[str, Any]]:
        return nvml.watching(self._device.uid, self._context.share_lost)

    def close(self) -> None:
        # After a fault nothing can be freed, and the process is about to be replaced.
        with contextlib.suppress(DriverError):
            self._driver.synchronize(self._context.stream)
            self._held.close()

    def _allocate(self, nbytes: int) -> int:
        address = self._driver.allocate(nbytes)
        self._held.callback(self._driver.free, address)
        return address

    def _on_device(self, master: Master) -> int:
        if (address := self._masters.address(master)) is None:
            self._driver.upload(address := self._allocate(master.content.size), master.content)
        return address

    def _driver_for(self, build: Build) -> Driver:
        return self._driver.for_launches(build.launches)

    def _load(self, build: Build, files: Mapping[str, bytes]) -> tuple[Launches, dict[str, Any]]:
        # Running out of memory is put down to the machine, but this much could never fit.
        if (needed := sum(build.scratch.values()) + sum(arg.nbytes for arg in self._args)) > self._device.memory_bytes:
            raise CandidateError("launch_error", f"needs {needed} bytes; the GPU has {self._device.memory_bytes}")
        values: dict[str, Array] = {arg.name: scalar(arg) for arg in build.args if arg.shape is None}
        values |= {name: word(address + GUARD_BYTES) for name, address in self._addresses.items()}
        values |= {name: word(self._allocate(size)) for name, size in build.scratch.items()}
        modules, driver = {}, self._driver_for(build)
        for name in dict.fromkeys(launch.module for launch in build.launches):
            modules[name] = module = driver.load_module(files[name])
            self._held.callback(driver.unload_module, module)
            for arg_name, symbol in build.symbols.items():
                variable = driver.variable(module, symbol)
                self._symbol_setters.append(functools.partial(self._set_symbol, *variable, arg_name, values))
                self._symbol_setters[-1]()
        launchers: list[Enqueue] = []
        for launch in build.launches:
            launchers += [
                *map(self._filler, launch.fills),
                self._launcher(driver, modules[launch.module], launch, values),
            ]
        fills = [self._filler(whole_fill(arg)) for arg in build.workspaces if arg.fill is not None]
        launches = Launches(self._context, launchers, self._resets, fills, as_graph=self._timer == "graph")
        self._held.callback(launches.close)
        return launches, modules

    def _filler(self, fill: Fill) -> Enqueue:
        start, element = self._addresses[fill.name] + GUARD_BYTES + fill.offset, bytes.fromhex(fill.element)
        return functools.partial(self._driver.fill, start, element, fill.count, self._context.stream)

    def _set_symbol(self, address: int, size: int, name: str, scalars: Mapping[str, Array]) -> None:
        content = as_bytes(scalars[name]) if name in scalars else self._data[name].content
        launch_limits.require_room(name, content.size, size)
        if name in scalars:
            self._driver.upload(address, content)
        else:
            self._driver.copy(address, self._on_device(self._data[name]), content.size, self._context.stream)

    def _launcher(self, driver: Driver, module: Any, launch: Launch, values: Mapping[str, Array]) -> Enqueue:
        function, geometry = driver.function(module, launch.function), launch.geometry
        assert geometry is not None
        static_bytes = driver.function_attribute(function, FunctionAttribute.SHARED_SIZE_BYTES)
        most_threads = driver.function_attribute(function, FunctionAttribute.MAX_THREADS_PER_BLOCK)
        launch_limits.require_fit(launch, self._device, static_bytes, most_threads)
        if static_bytes + geometry.shared_bytes > USUAL_SHARED_BYTES:
            driver.allow_shared_bytes(function, geometry.shared_bytes)

        def most_resident(cluster: Extent | None) -> int:
            if cluster is None:
                return driver.resident_blocks(function, geometry) * self._device.limits["multiprocessors"]
            if not has_attributes(geometry):  # pycuda cannot ask. The driver refuses the launch if there is no room
                return math.prod(cluster)
            clustered = dataclasses.replace(geometry, cluster=cluster, cooperative=False)
            return driver.resident_clusters(function, clustered) * math.prod(cluster)

        rules = self._cluster_rules(driver, function, geometry)
        launch_limits.require_together(geometry, self._device, rules, most_resident)
        arguments = argument_values(launch.arguments, values, encoded)
        return driver.launcher(function, geometry, self._context.stream, arguments)

    def _cluster_rules(self, driver: Driver, function: Any, geometry: Geometry) -> ClusterRules:
        if self._device.limits["capability"] < launch_limits.FIRST_WITH_CLUSTERS:
            return ClusterRules()
        is_needed, x, y, z = (driver.function_attribute(function, each) for each in _CLUSTER_ATTRIBUTES)
        if x or not geometry.cluster:
            return ClusterRules((x, y, z) if x else None, bool(is_needed))
        plain = dataclasses.replace(geometry, cluster=None, cooperative=False)
        return ClusterRules(None, bool(is_needed), min(MAX_CLUSTER, driver.largest_cluster(function, plain)))


RUNNER = CudaRunner
