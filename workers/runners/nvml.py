"""What NVML says of a GPU: its sensors, and whether a timing can be trusted."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

# Bits of NVML's "clocks event reasons". An idle GPU, clocks that an administrator set and the power cap
# are how a GPU normally runs; the others mean that it was slowed from outside.
_REASONS = {
    0x1: "idle",
    0x2: "application clocks",
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x10: "sync boost",
    0x20: "thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
    0x100: "display clocks",
}
_DISTURBING = ("hardware slowdown", "thermal slowdown", "hardware thermal slowdown", "power brake")
_CLOCK_CHANGE = 0.05


@functools.cache
def _library() -> Any:
    """pynvml, or None where it or the library is missing. Timing works without it."""
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def _ask(question: Callable[[Any], Any]) -> Any:
    """The answer, or None where this GPU or driver does not support the question."""
    if (nvml := _library()) is None:
        return None
    try:
        return question(nvml)
    except nvml.NVMLError:
        return None


def driver_version() -> str | None:
    return _ask(lambda nvml: nvml.nvmlSystemGetDriverVersion())  # type: ignore[no-any-return]


class Sensors:
    """Each reading is None where this GPU or driver does not give it."""

    def __init__(self, pci_bus_id: str) -> None:
        self._handle = _ask(lambda nvml: nvml.nvmlDeviceGetHandleByPciBusId(pci_bus_id))

    def _read(self, question: Callable[[Any], Any], unit: float = 1) -> float | None:
        answer = _ask(question) if self._handle else None
        return None if answer is None else float(answer * unit)

    def joules(self) -> float | None:
        """Since the driver was loaded. It moves in steps, up to a tenth of a second apart."""
        return self._read(lambda nvml: nvml.nvmlDeviceGetTotalEnergyConsumption(self._handle), 1e-3)

    def watts(self) -> float | None:
        return self._read(lambda nvml: nvml.nvmlDeviceGetPowerUsage(self._handle), 1e-3)

    def measure_energy(self) -> bool:
        return self.joules() is not None or self.watts() is not None

    def sample(self) -> dict[str, float | None]:
        return {
            "watts": self.watts(),
            "celsius": self._read(lambda nvml: nvml.nvmlDeviceGetTemperature(self._handle, nvml.NVML_TEMPERATURE_GPU)),
            "sm_mhz": self._read(lambda nvml: nvml.nvmlDeviceGetClockInfo(self._handle, nvml.NVML_CLOCK_SM)),
            "utilisation": self._read(lambda nvml: nvml.nvmlDeviceGetUtilizationRates(self._handle).gpu),
        }


def _others(processes: list[Any] | None) -> int | None:
    if processes is None:
        return None
    # In a container NVML gives the host's ids, so this process cannot be told by its own; but it is one of them.
    return max(len({process.pid for process in processes}) - 1, 0) if processes else 0


def _reading(handle: Any) -> dict[str, Any]:
    reasons = _ask(lambda nvml: nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle))
    graphics = _ask(lambda nvml: nvml.nvmlDeviceGetGraphicsRunningProcesses(handle))
    return {
        "sm_mhz": _ask(lambda nvml: nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_SM)),
        "memory_mhz": _ask(lambda nvml: nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_MEM)),
        "celsius": _ask(lambda nvml: nvml.nvmlDeviceGetTemperature(handle, nvml.NVML_TEMPERATURE_GPU)),
        "throttling": None if reasons is None else [name for bit, name in _REASONS.items() if reasons & bit],
        "other_processes": _others(_ask(lambda nvml: nvml.nvmlDeviceGetComputeRunningProcesses(handle))),
        # A desktop is always there, so it is recorded but not held against the timing.
        "graphics_processes": None if graphics is None else sum(each.pid != os.getpid() for each in graphics),
    }


def disturbance(before: dict[str, Any], after: dict[str, Any]) -> str | None:
    for reading in (before, after):
        if reading["other_processes"]:
            return "another process was on the GPU"
        if slowed := [reason for reason in reading["throttling"] or () if reason in _DISTURBING]:
            return f"the GPU was throttled ({', '.join(slowed)})"
    for clock in ("sm_mhz", "memory_mhz"):
        if before[clock] and after[clock] and abs(after[clock] / before[clock] - 1) > _CLOCK_CHANGE:
            return f"a clock went from {before[clock]} to {after[clock]} MHz"
    return None


@contextlib.contextmanager
def watching(pci_bus_id: str) -> Iterator[dict[str, Any]]:
    """See `Runner.timing`. The bus id finds the GPU whatever CUDA_VISIBLE_DEVICES has done to the numbering."""
    handle = _ask(lambda nvml: nvml.nvmlDeviceGetHandleByPciBusId(pci_bus_id))
    conditions: dict[str, Any] = {"nvml": None}
    before = handle and _reading(handle)
    yield conditions
    if before:
        conditions["nvml"] = {"before": before, "after": (after := _reading(handle))}
        if cause := disturbance(before, after):
            conditions["disturbed"] = cause
