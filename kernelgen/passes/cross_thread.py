"""Reductions across `threadIdx.x`, after which every thread has the result."""

import math
from collections.abc import Mapping

from kernelgen.expr.conditions import below, equal
from kernelgen.expr.division import floordiv, mod
from kernelgen.expr.nodes import ZERO, Buffer, Expr, Load, Op, Var, const, load
from kernelgen.expr.simplify import make
from kernelgen.ir.statements import THREAD_AXES, Allocate, Call, For, Program, Stmt, Store, seq, when
from kernelgen.ir.walk import map_children
from kernelgen.machine import Gpu
from kernelgen.passes.barriers import BARRIER

WARP = 32


def _shuffled(reducer: str, value: Load, width: int, threads: int) -> Stmt:
    members = const(2 ** min(threads, WARP) - 1, "uint32")
    steps = (Op("shuffle_xor", (value, const(1 << bit), members), value.dtype) for bit in range(width.bit_length() - 1))
    return seq(Store(value, make(reducer, value, other)) for other in steps)


def _through_shared(reducer: str, value: Load, place: Expr, places: int, writes: Expr, row: Expr, rows: int) -> Stmt:
    """Each row of threads has `places` values to combine."""
    buffer = Buffer(f"{value.buffer.name}s", value.dtype, (rows, places), "shared")
    mine = load(buffer, [row, place])
    steps = [BARRIER, when(writes, Store(mine, value)), BARRIER]
    while places > 8:  # a tree, until each thread can as well add up the rest for itself
        half = (places + 1) // 2
        halved = Store(mine, make(reducer, mine, load(buffer, [row, place + half])))
        steps += [when(make("and", writes, below(place, places - half)), halved), BARRIER]
        places = half
    total: Expr = load(buffer, [row, 0])
    for at in range(1, places):
        total = make(reducer, total, load(buffer, [row, at]))
    return Allocate(buffer, seq([*steps, Store(value, total)]))


def _reduction(call: Call, threads: Mapping[str, Var], has_warps: bool) -> Stmt:
    _, reducer, _, means = call.name.split("_")
    shuffles = has_warps and means == "shuffle"
    (value,), x = call.writes, threads[THREAD_AXES[0]]
    row: Expr = ZERO
    for other in (threads[axis] for axis in reversed(THREAD_AXES[1:]) if axis in threads):
        row = row * other.extent + other
    count = math.prod(var.extent for var in threads.values())
    if shuffles and WARP % x.extent == 0 and (count % WARP == 0 or count < WARP):
        return _shuffled(reducer, value, x.extent, count)
    if shuffles and x.extent % WARP == 0:
        rest = _through_shared(
            reducer, value, floordiv(x, WARP), x.extent // WARP, equal(mod(x, WARP), 0), row, count // x.extent
        )
        return seq([_shuffled(reducer, value, WARP, count), rest])
    return _through_shared(reducer, value, x, x.extent, below(x, x.extent), row, count // x.extent)


def _visit(statement: Stmt, threads: Mapping[str, Var], has_warps: bool) -> Stmt:
    if isinstance(statement, Call) and statement.name.startswith("all_"):
        return _reduction(statement, threads, has_warps)
    if isinstance(statement, For) and statement.kind in THREAD_AXES:
        threads = {**threads, statement.kind: statement.var}
    return map_children(statement, lambda child: _visit(child, threads, has_warps))


def reduce_across_threads(program: Program) -> Program:
    has_warps = isinstance(program.machine, Gpu) and program.machine.has_warps
    return program.with_body(_visit(program.body, {}, has_warps))
