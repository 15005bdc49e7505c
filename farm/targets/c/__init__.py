"""C on this machine's CPU."""

from pathlib import Path

from farm.workers.target import ModelSupport, Target

TARGET = Target(
    name="c",
    device_kind="cpu",
    toolchain_module="farm.targets.c.toolchain",
    runner_module="farm.targets.c.runner",
    loader_module="farm.targets.c.loader",
    capabilities=frozenset({"launches", "structs", "threads", "cold_cache", "fence", "native"}),
    default_limits={"vector_bytes": 16, "vector_registers": 16, "l1_bytes": 32 << 10, "l2_bytes": 512 << 10},
    alignment=64,
    language="c",
    suffix="c",
    dispatcher=Path(__file__).with_name("dispatch.c.jinja"),
    model=ModelSupport(rank=4, runtime=Path(__file__).with_name("cpu.inc")),
)
