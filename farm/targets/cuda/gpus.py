"""This machine's NVIDIA GPUs, and the binding of the driver that launches on them."""

import functools

from farm.records.device import Device
from farm.records.errors import FarmError
from farm.targets.cuda import libcuda, nvml
from farm.targets.cuda.libcuda import DeviceAttribute, Driver, DriverError

OLDEST_CAPABILITY = 75  # that CUDA 13 compiles for


@functools.cache
def _binding() -> tuple[Driver, str]:
    """The driver, and a note on why it is this binding."""
    try:
        plain = libcuda.driver()
    except DriverError as error:
        raise FarmError(f"no GPU: {error}; check nvidia-smi and CUDA_VISIBLE_DEVICES") from None
    try:
        from farm.targets.cuda.pycuda_driver import PycudaDriver

        return PycudaDriver(), ""
    except Exception as error:  # one that was built for another Python or CUDA raises all kinds
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == "pycuda"
        return plain, "" if is_missing else f" (pycuda does not load: {str(error).partition(chr(10))[0]})"


def driver() -> Driver:
    """pycuda, where it is installed and works."""
    return _binding()[0]


def _describe(index: int) -> Device:
    cuda, note = _binding()
    name, capability, supports = cuda.device_name(index), cuda.capability(index), libcuda.supported_cuda()
    uid = f"{'MIG' if ' MIG ' in name else 'GPU'}-{cuda.uuid(index)}"  # as nvidia-smi -L has it
    return Device(
        kind="cuda",
        name=name,
        arch=f"sm_{capability}",
        driver=nvml.driver_version() or f"for CUDA {supports // 1000}.{supports % 1000 // 10}",
        memory_bytes=cuda.total_memory(index),
        limits={
            "capability": capability,
            "multiprocessors": cuda.device_attribute(index, DeviceAttribute.MULTIPROCESSOR_COUNT),
            "max_threads": cuda.device_attribute(index, DeviceAttribute.MAX_THREADS_PER_BLOCK),
            "shared_bytes": cuda.device_attribute(index, DeviceAttribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
            "l2_bytes": cuda.device_attribute(index, DeviceAttribute.L2_CACHE_SIZE),
        },
        index=index,
        uid=uid,
        measures_energy=nvml.Sensors(uid).measure_energy(),
        cuda_version=supports,
        binding=cuda.name + note,
    )


def describe_all() -> list[Device]:
    found = [_describe(index) for index in range(driver().device_count())]
    if usable := [device for device in found if device.limits["capability"] >= OLDEST_CAPABILITY]:
        return usable
    too_old = "".join(f"; {device.name} is {device.arch}" for device in found)
    raise FarmError(f"no GPU of sm_{OLDEST_CAPABILITY} or newer is visible{too_old}")
