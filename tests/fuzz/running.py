"""Runs generated source with no farm around it: CUDA on the emulator, and C in a child process."""

import ctypes
import faulthandler
import mmap
import os
import signal
import subprocess
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from farm.records.kernel import is_inexact
from farm.targets.c import toolchain as c_toolchain
from farm.targets.cuda import nvrtc
from farm.targets.cuda.emulator import emulated_map
from farm.workers.arrays import Array, argument_values, as_bytes, dtype_of, packed
from farm.workers.building.generated import tensor_maps_of
from kernelgen.compute.evaluator import evaluate
from kernelgen.compute.operator import Operator
from kernelgen.printers.source import Source
from ptxopt.emulator.memory import Memory
from ptxopt.emulator.program import Counts, Program
from ptxopt.parser import parse

Arrays = Mapping[str, Array]
Sizes = Mapping[str, int]  # the run-time ones, by the names of their arguments
_DEADLINE_S = 120
_TOLERANCES = {"float16": 2e-2, "bfloat16": 1.5e-1, "float32": 2e-4, "float64": 1e-11}


class CrashError(Exception):
    """Its message is what the kernel printed."""


def random_inputs(operator: Operator, seed: int = 0) -> dict[str, Array]:
    generator, inputs = np.random.default_rng(seed), {}
    for each in (argument for argument in operator.arguments if not argument.is_output):
        low, high = each.range or (
            (-1, 1) if is_inexact(each.dtype) else (0, 1) if each.dtype == "bool" else (-100, 100)
        )
        shape = each.buffer.shape
        values = (
            generator.uniform(low, high, shape)
            if is_inexact(each.dtype)
            else generator.integers(int(low), int(high) + 1, shape)
        )
        values = generator.choice(np.array(each.values), shape) if each.values else values
        inputs[each.buffer.name] = values.astype(dtype_of(each.dtype))
    return inputs


def arrays_for(operator: Operator, inputs: Arrays) -> dict[str, Array]:
    """Outputs are poisoned, and outlive a child that writes them."""
    arrays = {}
    for each in operator.arguments:
        memory = np.frombuffer(mmap.mmap(-1, each.buffer.nbytes), np.uint8)
        memory[:] = 0xFF if each.is_output else as_bytes(inputs[each.buffer.name])
        arrays[each.buffer.name] = memory.view(dtype_of(each.dtype)).reshape(each.buffer.shape)
    return arrays


def in_child(call: Callable[[], object]) -> str:
    """Returns what the forked child printed. Raises `CrashError` if it fails, or misses its deadline."""
    with tempfile.TemporaryFile("a+") as log:
        if not (child := os.fork()):
            try:
                faulthandler.disable()
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(_DEADLINE_S)
                for stream in (1, 2):
                    os.dup2(log.fileno(), stream)
                call()
                os._exit(0)
            except Exception:
                os.write(2, traceback.format_exc().encode())
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        log.seek(0)
        if status:
            raise CrashError(f"status {status}: {log.read()}")
        return log.read()


def run_c(
    source: Source, operator: Operator, inputs: Arrays, command: Sequence[str] = (), sizes: Sizes | None = None
) -> dict[str, Array]:
    """`command` is a compiler with any flags of its own."""
    arrays = arrays_for(operator, inputs)
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        flags = [*source.flags, *["-fopenmp"] * ("omp.h" in source.text), "-shared", "-fPIC", "-pipe"]
        compiler = command or (*c_toolchain.compiler(), c_toolchain.native_flag())
        subprocess.run(
            [*compiler, *flags, "-x", "c", "-", "-o", library, "-lm"], input=source.text, text=True, check=True
        )
        passed = [*(each.ctypes for each in arrays.values()), *(sizes or {}).values()]
        in_child(lambda: ctypes.CDLL(str(library))[source.entry](*passed))
    return arrays


def ptx_of(source: Source, capability: int) -> bytes:
    variant = "a" * any(each.tensor_maps for each in source.launches)
    return nvrtc.compile_to_ptx(source.text.encode(), [f"--gpu-architecture=compute_{capability}{variant}"], [])[0]


def run_cuda(
    source: Source, operator: Operator, inputs: Arrays, capability: int, sizes: Sizes | None = None
) -> tuple[dict[str, Array], list[Counts]]:
    """Any race is a fault. NVRTC may load shared memory that was never written and drop it, so that holds NaNs."""
    arrays, memory = arrays_for(operator, inputs), Memory()
    addresses = {name: memory.adopt(as_bytes(array), name).address for name, array in arrays.items()}
    addresses |= {name: memory.allocate(size, name).address for name, size in source.scratch.items()}
    program, counts = Program(parse(ptx_of(source, capability)), memory), []
    values: dict[str, Array] = {name: np.array(address, np.uint64) for name, address in addresses.items()}
    values |= {name: np.array(size, np.int32) for name, size in (sizes or {}).items()}
    for launch in source.launches:
        arguments = packed(argument_values([*launch.arguments, *tensor_maps_of(launch)], values, emulated_map))
        kernel = program.kernel(launch.function)
        counts.append(kernel.launch(launch.grid, launch.block, launch.shared_bytes, arguments, unwritten=0xFF))
    return arrays, counts


def require_agreement(operator: Operator, inputs: Arrays, found: Arrays, is_exact: bool = False) -> None:
    """Integers must be equal. Floats may differ by a share of the output's largest element."""
    for name, expected in evaluate(operator, inputs).items():
        if (tolerance := _TOLERANCES.get(str(expected.dtype))) is None and not is_inexact(str(expected.dtype)):
            np.testing.assert_array_equal(found[name], expected, name)
            continue
        got, wanted = found[name].astype(np.float64), expected.astype(np.float64)
        scale = max(0.1, np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        np.testing.assert_allclose(got, wanted, 0, 0 if is_exact else (tolerance or 0) * scale, err_msg=name)
    for name, given in inputs.items():
        assert found[name].tobytes() == given.tobytes(), f"the input {name} was altered"
