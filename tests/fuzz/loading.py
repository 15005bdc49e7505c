"""Runs source for OpenCL, WebAssembly or the Metal check as `farm.load` runs an export, in a child process."""

import os
import tempfile
from functools import partial
from pathlib import Path

from farm.records.export import Export
from farm.records.kernel import Arg, Launch
from farm.runtime import kernel_of
from farm.targets.metal import toolchain as metal_toolchain
from farm.targets.opencl import platforms
from farm.targets.wasm import toolchain as wasm_toolchain
from farm.workers.arrays import Array
from farm.workers.building.generated import launches_of
from kernelgen.compute.operator import Operator
from kernelgen.printers.source import Source
from tests.fuzz.running import Arrays, CrashError, Sizes, arrays_for, in_child

_POISON = 77

LOADED = ("opencl", "wasm", "metal")  # the targets whose cases run as exports


def _export(target: str, source: Source, operator: Operator, folder: Path, sizes: Sizes) -> Export:
    args = tuple(
        Arg(each.buffer.name, each.dtype, "out" if each.is_output else "in", each.buffer.shape, fill=_POISON)
        for each in operator.arguments
    ) + tuple(Arg(name, "int32", value=size) for name, size in sizes.items())
    launches = launches_of(source, "") or (
        Launch(wasm_toolchain.BINARY, source.entry, tuple(arg.name for arg in args)),
    )
    if target == "wasm":
        (folder / wasm_toolchain.SOURCE).write_text(source.text)
        wasm_toolchain.build_module(folder, [wasm_toolchain.SOURCE], [source.entry], source.flags)
        files = {wasm_toolchain.BINARY: (folder / wasm_toolchain.BINARY).read_bytes()}
    elif target == "metal":
        files = {
            metal_toolchain.CHECK: metal_toolchain.linked(
                metal_toolchain.check_object(source.text, [each.function for each in launches])
            )
        }
    else:
        files = {platforms.SOURCE: source.text.encode(), platforms.OPTIONS: b""}
    return Export("kernel", target, {}, "", args, launches, files, dict(source.scratch), {}, {}, {})


def run(
    target: str, source: Source, operator: Operator, inputs: Arrays, sizes: Sizes | None = None
) -> dict[str, Array]:
    arrays = arrays_for(operator, inputs)

    def call(export: Export) -> None:
        os.environ.update(POCL_CACHE_DIR=folder, PYOPENCL_NO_CACHE="1")
        found, outputs = kernel_of([export])(*inputs.values()), [arg.name for arg in export.args if arg.is_output]
        for name, value in zip(outputs, found if outputs[1:] else [found], strict=True):
            arrays[name][...] = value

    with tempfile.TemporaryDirectory() as folder:
        if "out of bounds" in (
            log := in_child(partial(call, _export(target, source, operator, Path(folder), sizes or {})))
        ):
            raise CrashError(log)
    return arrays
