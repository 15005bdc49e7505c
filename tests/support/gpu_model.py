"""A GPU to build for, where none need be."""

from farm.records.device import Device, DeviceType


def gpu_model(arch="sm_86"):
    limits = {"capability": int(arch[3:]), "multiprocessors": 80, "max_threads": 1024, "shared_bytes": 65536}
    return DeviceType(Device("cuda", "GPU", arch, "", 1 << 34, limits | {"l2_bytes": 1 << 22}), "")
