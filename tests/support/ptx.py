"""Runs a few lines of PTX on the emulator."""

import numpy as np

from farm.workers.arrays import as_bytes, packed
from ptxopt.emulator.memory import Memory
from ptxopt.emulator.program import Program
from ptxopt.parser import parse
from tests import corpus


def run(body, *arrays, threads=64, blocks=1, budget=None):
    """The body starts on line 2, with %t the thread's number and %p0, %p1... the arrays' addresses."""
    parameters = ", ".join(f".param .u64 p{at}" for at in range(len(arrays)))
    ptx = f""".version 8.7 .target sm_90 .address_size 64 .entry k({parameters}) {{ .reg .b64 %p<5>, %d<5>;
        .reg .b32 %t, %r<6>; .reg .b16 %h<5>; .reg .pred %q<3>; .shared .align 16 .b32 s[2048];
        mov.u32 %t, %tid.x; {"".join(f"ld.param.u64 %p{at}, [p{at}];" for at in range(len(arrays)))}"""
    ptx = " ".join(ptx.split()) + f"\n{body}\n}}"
    memory = Memory()
    addresses = [np.array(memory.adopt(as_bytes(array), "x").address, np.uint64) for array in arrays]
    counts = (
        Program(parse(ptx), memory).kernel("k").launch((blocks, 1, 1), (threads, 1, 1), 0, packed(addresses), budget)
    )
    corpus.assemble(ptx, "sm_90")
    return counts
