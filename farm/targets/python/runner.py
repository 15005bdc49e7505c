"""The runner of a function that may work on either the CPU or a GPU."""

import contextlib
from typing import Any

from farm.records.device import Device
from farm.records.errors import FarmError
from farm.targets.python.cpu import CpuFunctionRunner
from farm.targets.python.gpu import GpuFunctionRunner


class EitherRunner:
    """Making one gives the runner of its device."""

    require_health = staticmethod(GpuFunctionRunner.require_health)

    @staticmethod
    def devices(arch: str | None) -> list[Device]:
        with contextlib.suppress(FarmError):
            return [*GpuFunctionRunner.devices(arch), *CpuFunctionRunner.devices(arch)]
        return CpuFunctionRunner.devices(arch)

    def __new__(cls, device: Device, *arguments: Any) -> Any:
        return (GpuFunctionRunner if device.is_gpu else CpuFunctionRunner)(device, *arguments)


RUNNER = EitherRunner
