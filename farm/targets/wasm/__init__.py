"""C compiled to WebAssembly with SIMD128, on wasmtime."""

from pathlib import Path

from farm.targets import c
from farm.workers.target import ModelSupport, Target

TARGET = Target(
    name="wasm",
    device_kind="wasm",
    toolchain_module="farm.targets.wasm.toolchain",
    runner_module="farm.targets.wasm.runner",
    loader_module="farm.targets.wasm.loader",
    capabilities=frozenset({"reuse_sandbox"}),
    default_limits=c.TARGET.default_limits,
    extra="wasm",
    language="c",
    suffix="c",
    model=ModelSupport(rank=5, runtime=Path(c.__file__).with_name("cpu.inc"), is_separate_module=True),
)
