"""Runs a kernel, or a few lines of PTX, on the emulator."""

import dataclasses

import numpy as np

from farm.workers.arrays import as_bytes, packed
from ptxopt.emulator.memory import Memory
from ptxopt.emulator.program import Program
from ptxopt.parser import parse
from ptxopt.tensor_maps import Tiling
from tests import corpus


@dataclasses.dataclass
class Mapped:
    """Stands for a tensor map of the array. The tiling's address counts from the array's start."""

    array: np.ndarray
    tiling: Tiling


def launcher(ptx, name, *values):
    """A function that launches the kernel on the emulator. Arrays are passed by address, and NumPy scalars by value."""
    memory, module = Memory(), parse(ptx)

    def passed(value):
        if isinstance(value, Mapped):
            tiling = dataclasses.replace(value.tiling, address=int(passed(value.array)) + value.tiling.address)
            return np.frombuffer(tiling.emulated(), "V64")
        return np.uint64(memory.adopt(as_bytes(value), "y").address) if value.ndim else value

    given = list(map(passed, values))
    kernel, arguments = (
        Program(module, memory).kernel(name or next(iter(module.kernels))),
        packed(list(map(np.asarray, given))),
    )

    def launch(blocks, threads, budget=None, shared=0, **options):
        grid, block = ((*np.atleast_1d(sizes).tolist(), 1, 1)[:3] for sizes in (blocks, threads))
        return kernel.launch(grid, block, shared, arguments, budget, **options)

    return launch


def run(body, *arrays, threads=64, blocks=1, budget=None, target="sm_90", **options):
    """The body starts on line 2, with %t the thread's number and %p0, %p1... the arrays' addresses."""
    parameters = ", ".join(f".param .u64 p{at}" for at in range(len(arrays)))
    ptx = f""".version 8.8 .target {target} .address_size 64 .entry k({parameters}) {{ .reg .b64 %p<5>, %d<5>;
        .reg .b32 %t, %r<6>; .reg .b16 %h<5>; .reg .pred %q<3>; .shared .align 16 .b32 s[2048];
        mov.u32 %t, %tid.x; {"".join(f"ld.param.u64 %p{at}, [p{at}];" for at in range(len(arrays)))}"""
    ptx = " ".join(ptx.split()) + f"\n{body}\n}}"
    counts = launcher(ptx, "k", *arrays)(blocks, threads, budget, **options)
    corpus.assemble(ptx, target)
    return counts
