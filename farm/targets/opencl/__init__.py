"""OpenCL C, on any device that has an OpenCL driver."""

from pathlib import Path

from farm.workers.target import ModelSupport, Target


def _open_as() -> str:
    from farm.targets.opencl.platforms import with_loader_path

    return with_loader_path()


TARGET = Target(
    name="opencl",
    device_kind="opencl",
    toolchain_module="farm.targets.opencl.toolchain",
    runner_module="farm.targets.opencl.runner",
    loader_module="farm.targets.opencl.loader",
    # The device may be the CPU, where a kernel can touch the process, so no sandbox is used twice.
    capabilities=frozenset({"launch", "launches", "structs", "shared_bytes", "cold_cache", "native"}),
    default_limits={
        "multiprocessors": 8,
        "max_threads": 256,
        "shared_bytes": 32 << 10,
        "l2_bytes": 1 << 20,
        "float64": 1,
    },
    debug_flags=(),  # OpenCL 1.2 has none
    language="opencl",
    suffix="cl",
    model=ModelSupport(rank=3, runtime=Path(__file__).with_name("opencl.inc"), open_as=_open_as),
    extra="opencl",
    preload=("pyopencl",),
    # The node has a build cache of its own.
    environment={"PYOPENCL_NO_CACHE": "1", "POCL_KERNEL_CACHE": "0", "POCL_CACHE_DIR": "{scratch}/pocl"},
)
