"""What NVML says of a GPU: its sensors, and whether a timing can be trusted."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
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
_SHARE_LOST = 0.1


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


def _ask(questions: Sequence[Callable[..., Any]], *arguments: Any) -> Any:
    """The first answer, or None where this GPU, this driver or this pynvml supports none of the questions."""
    if (nvml := _library()) is not None:
        for question in questions:
            with contextlib.suppress(nvml.NVMLError, AttributeError):
                return question(nvml, *arguments)
    return None


def driver_version() -> str | None:
    return _ask([lambda nvml: nvml.nvmlSystemGetDriverVersion()])  # type: ignore[no-any-return]


class Sensors:
    """Of the GPU with this UUID, however CUDA_VISIBLE_DEVICES numbers it. A reading that it does not give is None."""

    def __init__(self, uid: str) -> None:
        def by_uuid(nvml: Any, text: str) -> Any:
            return nvml.nvmlDeviceGetHandleByUUID(text)

        number = uid.partition("-")[2]
        self._own = _ask([by_uuid], f"GPU-{number}") or _ask([by_uuid], f"MIG-{number}")
        # A MIG slice has processes of its own, and the clocks of the whole card. Its power is its neighbours' too.
        whole = self._read(self._own, lambda nvml, its: nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(its))
        self._card, self._metered = whole or self._own, None if whole else self._own

    @staticmethod
    def _read(handle: Any, *questions: Callable[[Any, Any], Any]) -> Any:
        return _ask(questions, handle) if handle else None

    def joules(self) -> float | None:
        """Since the driver was loaded. It moves in steps, up to a tenth of a second apart."""
        return self._read(self._metered, lambda nvml, its: nvml.nvmlDeviceGetTotalEnergyConsumption(its) / 1e3)  # type: ignore[no-any-return]

    def watts(self) -> float | None:
        return self._read(self._metered, lambda nvml, its: nvml.nvmlDeviceGetPowerUsage(its) / 1e3)  # type: ignore[no-any-return]

    def measure_energy(self) -> bool:
        return self.joules() is not None or self.watts() is not None

    def sample(self) -> dict[str, float | None]:
        busy = self._read(self._card, lambda nvml, its: nvml.nvmlDeviceGetUtilizationRates(its).gpu)
        return {"watts": self.watts(), "celsius": self._celsius(), "sm_mhz": self._mhz("SM"), "utilisation": busy}

    def conditions(self, share_lost: Callable[[], float]) -> dict[str, Any]:
        reasons = self._read(
            self._card,
            lambda nvml, its: nvml.nvmlDeviceGetCurrentClocksEventReasons(its),
            lambda nvml, its: nvml.nvmlDeviceGetCurrentClocksThrottleReasons(its),  # all that older drivers have
        )
        graphics = self._read(self._own, lambda nvml, its: nvml.nvmlDeviceGetGraphicsRunningProcesses(its))
        compute = self._read(self._own, lambda nvml, its: nvml.nvmlDeviceGetComputeRunningProcesses(its))
        # In a container NVML gives the host's ids, so this process cannot be told by its own; but it is one of them.
        others = len(compute) - 1 if compute else None
        return {
            "sm_mhz": self._mhz("SM"),
            "memory_mhz": self._mhz("MEM"),
            "celsius": self._celsius(),
            "throttling": None if reasons is None else [name for bit, name in _REASONS.items() if reasons & bit],
            "other_processes": others,
            # Most of those are idle, and NVML tells too late and too coarsely which are not.
            "share_lost": 0.0 if others == 0 else round(share_lost(), 3),
            # A desktop is always there, so it is recorded but not held against the timing.
            "graphics_processes": None if graphics is None else sum(each.pid != os.getpid() for each in graphics),
        }

    def _mhz(self, clock: str) -> Any:
        return self._read(
            self._card, lambda nvml, its: nvml.nvmlDeviceGetClockInfo(its, getattr(nvml, f"NVML_CLOCK_{clock}"))
        )

    def _celsius(self) -> Any:
        return self._read(
            self._card,
            lambda nvml, its: nvml.nvmlDeviceGetTemperatureV(its, nvml.NVML_TEMPERATURE_GPU),
            lambda nvml, its: nvml.nvmlDeviceGetTemperature(its, nvml.NVML_TEMPERATURE_GPU),
        )


def disturbance(before: dict[str, Any], after: dict[str, Any]) -> str | None:
    reasons = [*(before["throttling"] or ()), *(after["throttling"] or ())]
    if max(before["share_lost"], after["share_lost"]) > _SHARE_LOST:
        return "another process was working on the GPU"
    if slowed := [reason for reason in _DISTURBING if reason in reasons]:
        return f"the GPU was throttled ({', '.join(slowed)})"
    for clock in ("memory_mhz",) if "power cap" in reasons else ("sm_mhz", "memory_mhz"):
        if before[clock] and after[clock] and abs(after[clock] / before[clock] - 1) > _CLOCK_CHANGE:
            return f"a clock went from {before[clock]} to {after[clock]} MHz"
    return None


@contextlib.contextmanager
def watching(uid: str, share_lost: Callable[[], float]) -> Iterator[dict[str, Any]]:
    """See `Runner.timing`. `share_lost` measures how much of the GPU's time other processes take just now."""
    sensors, conditions = Sensors(uid), dict[str, Any]()
    before = sensors.conditions(share_lost)
    yield conditions
    conditions["nvml"] = {"before": before, "after": (after := sensors.conditions(share_lost))}
    if cause := disturbance(before, after):
        conditions["disturbed"] = cause
