"""The indices of a row's largest keys. Keys are computed a few at a time, and `keep_largest` selects among them."""

from kernelgen.expr.conditions import all_of, below, conjuncts
from kernelgen.expr.division import floordiv
from kernelgen.expr.dtypes import identity_of, size_of
from kernelgen.expr.nodes import ZERO, Buffer, Expr, Load, Op, Var, const, length_of, load
from kernelgen.expr.simplify import cast, select, substitute
from kernelgen.ir.statements import Call, For, Stmt, Store, allocating, loop_over, seq, when
from kernelgen.lower.nest import Nest
from kernelgen.machine import Cpu, Machine

_GROUP = 16  # keys that are compared with the threshold at once


def ranking(nest: Nest, target: Load, key: Expr, machine: Machine) -> Stmt:
    """In place of its last two loops, which go along the results and along the row."""
    formula, name = nest.stage.formula, nest.stage.name
    ranks, (among,) = formula.ordered_axis, formula.reduce_axes
    rank, k = (level.var for level in nest.own[-2:])
    width = min(_GROUP, 1 << (among.extent - 1).bit_length())
    most = 2 * ranks.extent + 2 * width  # entries, with room to read a vector past the last
    entries, state, keys = (
        Buffer(f"{name}.{part}", key.dtype, (size,), "local")
        for part, size in (("entries", 4 * most), ("state", 3), ("keys", width))
    )
    lanes = min(width, machine.vector_bytes // size_of(key.dtype)) if isinstance(machine, Cpu) else 1
    group, vector = Var(f"{name}:group", -(-among.extent // width)), Var(f"{name}:vector", width // lanes)
    lane, length = Var(f"{name}:lane", lanes), length_of(among)
    at = group * width + vector * lanes + lane
    least = const(identity_of("max", key.dtype), key.dtype)
    filling = Store(load(keys, [vector * lanes + lane]), select(below(at, length), substitute(key, {k: at}), least))
    written = (load(entries, [0]), load(state, [0]))
    addresses = (Op("address", (each,), key.dtype) for each in (*written, load(keys, [0])))
    sizes = (const(width), group * width, length, length_of(ranks), const(most), const(lanes))
    steps: list[Stmt] = [
        loop_over(vector, loop_over(lane, filling, "vector" if lanes > 1 else "serial"), "unrolled"),
        Call("keep_largest", (*addresses, *sizes), written),
    ]
    result = Store(target, cast(load(entries, [rank + most]), target.dtype))
    parts: list[Stmt] = [
        *(Store(load(state, [at]), const(0, key.dtype)) for at in range(3)),
        For(group, ZERO, floordiv(length + width - 1, width), seq(steps), partitioned=True),
        loop_over(rank, when(below(rank, length_of(ranks)), result)),
    ]
    # Guards that differ between threads wait for the innermost loops, where a producer is shared.
    guards = (part for part in conjuncts(nest.spatial_guard) if rank not in part.variables)
    return when(all_of(guards), allocating([entries, state, keys], seq(parts)))
