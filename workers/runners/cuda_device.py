"""This machine's NVIDIA GPUs."""

import ctypes
import functools
from typing import Any

from records.device import Device
from records.errors import FarmError
from workers.runners import nvml

OLDEST_CAPABILITY = 75  # that CUDA 13 compiles for


@functools.cache
def driver() -> Any:
    """`pycuda.driver`, initialised. A process that has called this must not fork."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise FarmError(
            "no GPU: NVIDIA's driver (libcuda.so.1) is not installed; "
            "use --address for a GPU cluster, or --device emulator:sm_90"
        ) from None
    try:
        import pycuda.driver
    except ImportError as error:
        raise FarmError(f"pycuda does not load ({error}); install it with the `gpu` extra") from None
    try:
        pycuda.driver.init()
    except pycuda.driver.Error as error:
        raise FarmError(f"no GPU: {error}; check nvidia-smi and CUDA_VISIBLE_DEVICES") from None
    return pycuda.driver


def _describe(index: int) -> Device:
    cuda = driver()
    gpu, attribute = cuda.Device(index), cuda.device_attribute
    major, minor = gpu.compute_capability()
    supports = cuda.get_driver_version()
    return Device(
        kind="cuda",
        name=gpu.name(),
        arch=f"sm_{major}{minor}",
        driver=nvml.driver_version() or f"for CUDA {supports // 1000}.{supports % 1000 // 10}",
        memory_bytes=gpu.total_memory(),
        limits={
            "capability": 10 * major + minor,
            "multiprocessors": gpu.get_attribute(attribute.MULTIPROCESSOR_COUNT),
            "max_threads": gpu.get_attribute(attribute.MAX_THREADS_PER_BLOCK),
            "shared_bytes": gpu.get_attribute(attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
            "l2_bytes": gpu.get_attribute(attribute.L2_CACHE_SIZE),
        },
        index=index,
        uid=gpu.pci_bus_id(),
        measures_energy=nvml.Sensors(gpu.pci_bus_id()).measure_energy(),
    )


def describe_all() -> list[Device]:
    found = [_describe(index) for index in range(driver().Device.count())]
    if usable := [device for device in found if device.limits["capability"] >= OLDEST_CAPABILITY]:
        return usable
    too_old = "".join(f"; {device.name} is {device.arch}" for device in found)
    raise FarmError(f"no GPU of sm_{OLDEST_CAPABILITY} or newer is visible{too_old}")
