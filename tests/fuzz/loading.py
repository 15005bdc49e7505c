"""Runs source for OpenCL, WebAssembly or the Metal check as `farm.load` runs an export, in a child process."""

import faulthandler
import importlib
import os
import signal
import tempfile
import traceback
from pathlib import Path

from farm.records.export import Export
from farm.records.kernel import Arg, Launch
from farm.targets import TARGETS
from farm.targets.metal import toolchain as metal_toolchain
from farm.targets.opencl import platforms
from farm.targets.wasm import toolchain as wasm_toolchain
from farm.workers.arrays import Array
from farm.workers.building.generated import launches_of
from kernelgen.compute.operator import Operator
from kernelgen.printers.source import Source
from tests.fuzz.running import Arrays, CrashError, arrays_for

_POISON, _DEADLINE_S = 77, 120

LOADED = ("opencl", "wasm", "metal")  # the targets whose cases run as exports


def _export(target: str, source: Source, operator: Operator, folder: Path) -> Export:
    args = tuple(
        Arg(each.buffer.name, each.dtype, "out" if each.is_output else "in", each.buffer.shape, fill=_POISON)
        for each in operator.arguments
    )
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
    return Export("kernel", target, {}, "", args, launches, files, dict(source.scratch), {}, {})


def run(target: str, source: Source, operator: Operator, inputs: Arrays) -> dict[str, Array]:
    arrays = arrays_for(operator, inputs)
    with tempfile.TemporaryDirectory() as folder:
        export, log = _export(target, source, operator, Path(folder)), Path(folder, "log")
        if not (child := os.fork()):
            try:
                faulthandler.disable()
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(_DEADLINE_S)
                for stream in (1, 2):
                    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
                os.environ.update(POCL_CACHE_DIR=folder, PYOPENCL_NO_CACHE="1")
                found = importlib.import_module(str(TARGETS[target].loader_module)).LOADER(export)(*inputs.values())
                outputs = [arg.name for arg in export.args if arg.is_output]
                for name, value in zip(outputs, found if outputs[1:] else [found], strict=True):
                    arrays[name][...] = value
                os._exit(0)
            except Exception:
                os.write(2, traceback.format_exc().encode())
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status or "out of bounds" in log.read_text():
            raise CrashError(f"status {status}: {log.read_text()}")
    return arrays
