"""Metal Shading Language. Kernels are checked on the CPU, and their times count as estimates."""

from pathlib import Path

from farm.workers.target import ModelSupport, Target

TARGET = Target(
    name="metal",
    device_kind="metal",
    toolchain_module="farm.targets.metal.toolchain",
    runner_module="farm.targets.metal.runner",
    loader_module="farm.targets.metal.loader",
    capabilities=frozenset({"launch", "launches", "cold_cache"}),
    default_limits={
        "multiprocessors": 8,
        "max_threads": 512,
        "shared_bytes": 32 << 10,
        "l2_bytes": 1 << 20,
        "float64": 0,
    },
    language="metal",
    suffix="metal",
    model=ModelSupport(rank=2, runtime=Path(__file__).with_name("metal.inc"), has_cpu_check=True),
)
