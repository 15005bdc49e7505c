"""Kernels from nvcc and from Triton, each with an answer from NumPy, and ways to run and assemble them."""

import functools
import re
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from farm.targets.cuda import toolkit
from farm.targets.cuda.ptxas import machine_code
from farm.workers.arrays import Array, as_bytes, packed
from ptxopt.emulator.memory import Memory
from ptxopt.emulator.program import Program
from ptxopt.parser import parse
from ptxopt.syntax import Function, Module
from tests.corpus import answers

ELEMENTS = 2304
SOURCE = Path(__file__).with_name("kernels.cu")


def inputs() -> list[Array]:
    """y, a and b."""
    return list(np.random.default_rng(0).uniform(-1, 1, (3, ELEMENTS)).astype(np.float32))


@dataclass(frozen=True)
class Case:
    name: str
    entry: str
    module: Module
    answer: Callable[[Array, Array, Array], None]
    shared_bytes: int = 0
    view: str = "float32"

    def expected(self) -> Array:
        y, a, b = inputs()
        self.answer(y, a, b)
        return y.view(self.view)

    def emulate(self, module: Module | None = None, aliased: bool = False, skew: int = 0) -> Array:
        """y afterwards. With `aliased` a is y, and with `skew` each pointer is that many bytes past an aligned one."""
        memory, module = Memory(), module or self.module
        buffers = [np.concatenate([np.zeros(skew, np.uint8), as_bytes(each)]) for each in inputs()]
        y, a, b = (memory.adopt(buffer, name).address + skew for buffer, name in zip(buffers, "yab", strict=True))
        values = [np.uint64(y), np.uint64(y if aliased else a), np.uint64(b), np.int32(answers.N), np.int32(answers.S)]
        kernel = Program(module, memory).kernel(self.entry)
        # Triton adds pointers to scratch memory that these kernels do not use.
        arguments = packed([np.asarray(value) for value in values]).ljust(kernel.parameter_bytes, b"\0")
        kernel.launch((answers.THREADS // answers.BLOCK, 1, 1), (answers.BLOCK, 1, 1), self.shared_bytes, arguments)
        return buffers[0][skew:].copy().view(self.view)

    def agrees(self, output: Array) -> bool:
        if output.dtype.kind != "f":
            return np.array_equal(output, self.expected())
        return np.allclose(output, self.expected(), rtol=1e-5, atol=1e-5, equal_nan=True)


def nvcc(source: Path, *flags: str, arch: str = "sm_75") -> str:
    command = [toolkit.tool("nvcc"), f"-arch={arch}", "-ptx", *flags, source, "-o"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*map(str, command), Path(folder, "out.ptx")], check=True)
        return Path(folder, "out.ptx").read_text()


def assemble(ptx: str, arch: str = "sm_80") -> list[tuple[str, bytes | int]]:
    """The machine code. Raises ValueError if ptxas refuses the PTX."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.ptx").write_text(ptx)
        command = [str(toolkit.tool("ptxas")), f"-arch={arch}", "in.ptx", "-o", "out.cubin"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise ValueError(done.stderr)
        return machine_code(Path(folder, "out.cubin").read_bytes())


@functools.cache
def nvcc_cases(*flags: str) -> list[Case]:
    whole = parse(nvcc(SOURCE, *flags))

    def alone(name: str) -> Module:
        others = {kernel for kernel in whole.kernels if kernel != name}
        return Module(tuple(item for item in whole.items if not (isinstance(item, Function) and item.name in others)))

    return [
        Case(name, name, alone(name), answer, view=answers.VIEWS.get(name, "float32"))
        for name, answer in answers.ANSWERS.items()
    ]


def triton_cases() -> list[Case]:
    """Raises ImportError without Triton, which is too large to install for the tests."""
    from tests.corpus import triton_kernels

    def filling(answer: Callable[[Array, Array], Array], y: Array, a: Array, b: Array) -> None:
        y[: answer(a, b).size] = answer(a, b).ravel()

    # Triton stamps its PTX with the version of its own ptxas, which may be newer than ours.
    return [
        Case(
            label,
            entry,
            parse(re.sub(r"\.version \S+", ".version 8.7", ptx)),
            functools.partial(filling, answer),
            shared,
        )
        for label, entry, ptx, shared, answer in triton_kernels.compiled()
    ]
