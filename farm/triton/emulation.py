"""A Triton driver whose GPU is the emulator. Scripts run on it unchanged, and its times are estimates."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import triton
import triton.testing
from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase
from triton.runtime import Autotuner

from farm.records.errors import FarmError
from farm.targets.cuda.emulator import EmulatorRunner
from farm.targets.selection import emulated_arch
from farm.targets.triton import TARGET
from farm.triton import torch_cuda
from farm.triton.launch import Binary, EmulatedLaunch, NotEmulatedError
from ptxopt.emulator.architectures import ARCHITECTURES
from ptxopt.occupancy import most_threads

_REGISTERS = 65536  # of a multiprocessor
_LAST_WITHOUT_TMA = 89
_KEPT_OPTIONS = ("num_warps", "num_stages", "enable_fp_fusion", "debug")


class _Launcher:
    """What Triton calls to launch one compiled kernel."""

    def __init__(self, source: Any, metadata: Any) -> None:
        self._source, self._metadata = source, metadata

    def __call__(
        self,
        x: int,
        y: int,
        z: int,
        stream: Any,
        binary: Binary,
        packed: Any,
        about: Any,
        enter: Any,
        leave: Any,
        *values: Any,
    ) -> None:
        driver = triton.runtime.driver.active
        if enter is not None:
            enter(about)
        launch = EmulatedLaunch(binary, self._source, self._metadata, (int(x), int(y), int(z)), values, driver.device)
        with torch_cuda.suspended():
            driver.on_launch(launch)
        driver.gpu.clock_ms += launch.estimate_ms
        if leave is not None:
            leave(about)


class EmulatorDriver(DriverBase):  # type: ignore[misc]
    """It is its own `utils`. Every launch goes to `on_launch`, which must run it."""

    launcher_cls = _Launcher

    def __init__(self, arch: str) -> None:
        self.device, self.utils = EmulatorRunner.devices(arch)[0], self
        self.emulated_device, self.gpu = self.device.name, torch_cuda.Gpu(self.device)
        self.on_launch: Callable[[EmulatedLaunch], None] = self.run
        self._files: Mapping[str, str] = {}
        self._substitutes: dict[str, tuple[Binary, Any]] = {}

    def run(self, launch: EmulatedLaunch) -> None:
        try:
            launch.run()
        except NotEmulatedError:
            if not self.run_substitute(launch):
                raise

    def run_substitute(self, launch: EmulatedLaunch) -> bool:
        """Gives the script its results, from the same source compiled for an older GPU. Returns whether that worked."""
        if self.device.limits["capability"] <= _LAST_WITHOUT_TMA:
            return False
        if (key := launch.metadata.hash) not in self._substitutes:
            options = {name: getattr(launch.metadata, name) for name in _KEPT_OPTIONS}
            try:
                compiled = triton.compile(launch.source, GPUTarget("cuda", _LAST_WITHOUT_TMA, 32), options)
            except Exception:  # the source may need the newer GPU, and Triton says so with many types of error
                return False
            self._substitutes[key] = Binary(compiled.name, compiled.asm["ptx"], compiled.kernel), compiled.metadata
        binary, metadata = self._substitutes[key]
        substitute = EmulatedLaunch(binary, launch.source, metadata, launch.grid, launch.values, self.device)
        with contextlib.suppress(NotEmulatedError):
            substitute.run()
            launch.estimate_ms = substitute.estimate_ms
            return True
        return False

    def note_files(self, module: Any, function: Any, name: str, files: Mapping[str, str], key: str) -> None:
        """`load_binary` is given only the cubin. This hook comes just before it, and knows where the PTX is."""
        self._files = files

    def load_binary(self, name: str, cubin: bytes, shared_bytes: int, device: Any) -> tuple[Any, ...]:
        own = next(Path(path) for file, path in self._files.items() if file.endswith(".ptx"))
        binary = Binary(name, (getattr(cubin, "ptx", None) or own.read_bytes()).decode(), cubin)
        registers = binary.resources["registers"]
        return binary, binary, registers, binary.resources["stack_bytes"] // 4, most_threads(registers)

    def unload_module(self, module: Any) -> None:
        """A `Binary` goes when nothing refers to it."""

    def get_device_properties(self, device: Any = None) -> dict[str, int]:
        known, bus_bits = ARCHITECTURES[self.device.arch], 4096
        return {
            "max_shared_mem": self.device.limits["shared_bytes"],
            "max_num_regs": _REGISTERS,
            "multiprocessor_count": known.multiprocessors,
            "warpSize": 32,
            "sm_clock_rate": round(known.gigahertz * 1e6),
            "mem_clock_rate": round(known.gigabytes_per_s * 1e6 / (2 * bus_bits / 8)),
            "mem_bus_width": bus_bits,
        }

    def estimate(
        self,
        fn: Callable[[], Any],
        warmup: Any = None,
        rep: Any = None,
        grad_to_none: Sequence[torch.Tensor] | None = None,
        quantiles: Sequence[float] | None = None,
        return_mode: str = "mean",
    ) -> Any:
        """As `triton.testing.do_bench`, with one call."""
        for tensor in grad_to_none or ():
            tensor.grad = None
        start, end = torch.cuda.Event(), torch.cuda.Event()  # type: ignore[no-untyped-call]
        start.record()
        fn()
        end.record()
        time_ms = start.elapsed_time(end)
        if quantiles is not None and len(quantiles) > 1:
            return [time_ms] * len(quantiles)
        return [time_ms] if quantiles is None and return_mode == "all" else time_ms

    def get_benchmarker(self) -> Callable[..., Any]:
        return self.estimate

    @classmethod
    def is_active(cls) -> bool:
        return True

    def map_python_to_cpp_type(self, ty: str) -> str:
        from triton.backends.nvidia.driver import ty_to_cpp

        return str(ty_to_cpp(ty))

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.device.limits["capability"], 32)

    def get_current_device(self) -> int:
        return 0

    def set_current_device(self, device: Any) -> None:
        """There is only one."""

    def get_current_stream(self, device: Any = None) -> int:
        return 0

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        return self.gpu.capability

    def get_active_torch_device(self) -> torch.device:
        return torch_cuda.DEVICE

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_empty_cache_for_benchmark(self) -> torch.Tensor:
        return torch.zeros(1)

    def clear_cache(self, cache: torch.Tensor) -> None:
        """An estimate does not depend on what ran before."""


_driver: EmulatorDriver | None = None


def activate(arch: str) -> EmulatorDriver:
    """From now on, in this process. It can emulate only one architecture, since libraries remember what they find."""
    global _driver
    if _driver is None:
        _driver = EmulatorDriver(arch)
        torch_cuda.install(_driver.gpu)
        triton.knobs.runtime.kernel_load_start_hook.add(_driver.note_files)
        estimate = triton.testing.do_bench = _driver.estimate
        triton.testing.do_bench_cudagraph = lambda fn, *args, **kwargs: estimate(fn, None, *args, **kwargs)
        # A real GPU of this architecture would take the estimates in Triton's cache for its own timings.
        Autotuner.check_disk_cache = lambda self, key, configs, benchmark: bool(benchmark())
    if _driver.device.arch != arch:
        raise FarmError(f"this process is {_driver.emulated_device} already; emulate {arch} in another")
    triton.runtime.driver.set_active(_driver)
    return _driver


def activate_if_wanted(device: str | None) -> None:
    """If `device` names an emulator, and none is active yet."""
    if _driver is None and (arch := emulated_arch(device, TARGET)):
        activate(arch)
