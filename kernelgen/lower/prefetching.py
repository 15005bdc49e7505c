"""Spreads the fetching of an input over a kernel's iterations, so that memory works while the core computes."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from kernelgen.expr.dtypes import size_of
from kernelgen.expr.lengths import product, quotient
from kernelgen.expr.nodes import ZERO, Expr, Load, Op, const, load, loads_in, sizes_in
from kernelgen.expr.simplify import maximum, minimum, substitute
from kernelgen.expr.windows import limit_on
from kernelgen.ir.statements import Call
from kernelgen.lower.nest import Level, Nest

_LINE_BYTES, _MOST_LINES = 64, 16


def _iterations(level: Level, nest: Nest) -> Expr:
    """How many of them the run-time sizes leave."""
    limits = (limit_on(guard, level.var) for guard in nest.guards.get(nest.own.index(level), []) if sizes_in(guard))
    return maximum(1, minimum(level.var.extent, *(limit[1] for limit in limits if limit and limit[0])))


def _shares(
    read: Load, levels: Sequence[Level], depth: int, nests: Mapping[str, Nest], line: int
) -> Iterator[list[Expr]]:
    """The outermost loop that moves the read picks a block, and the iterations of those within share that evenly."""
    start = next((at + 1 for at, level in enumerate(levels[:depth]) if level.var in read.variables), 0)
    *leading, last = (substitute(at, {level.var: ZERO for level in levels[start:]}) for at in read.indices)
    span = math.prod(level.var.extent for level in levels[start:] if level.var in read.variables)
    count, most = product(), span
    for level in (level for level in levels[start:depth] if level.var.extent > 1):
        iterations = _iterations(level, nests[level.stage])
        count, most = product(count, iterations), most if iterations.variables else -(-most // level.var.extent)
        last += product(level.var, quotient(count + (span - 1), count))
    for offset in range(0, most, line):
        yield [*leading, last + offset]


def _lines(read: Load, within: Sequence[Level], line: int) -> Iterator[list[Expr]]:
    """One element for each line's worth of reads, as if the innermost loops ran straight through memory."""
    used = [level.var for level in within if level.var in read.variables]
    for values in itertools.islice(itertools.product(*(range(var.extent) for var in used)), 0, None, line):
        yield [substitute(at, dict(zip(used, map(const, values), strict=True))) for at in read.indices]


def prefetches(nest: Nest, depth: int, nests: Mapping[str, Nest]) -> Iterator[Call]:
    """For one iteration of the loop at that depth. An address may lie beyond its tensor, which a prefetch allows."""
    levels = (*nest.outer, *nest.own)
    for buffer, ahead, of_reads in levels[depth - 1].loop.prefetched:
        line = _LINE_BYTES // size_of(buffer.dtype)
        for read in loads_in(nest.body):
            if read.buffer != buffer or any(at.buffers for at in read.indices):
                continue
            places = _lines(read, levels[depth:], line) if of_reads else _shares(read, levels, depth, nests, line)
            for *leading, last in itertools.islice(places, _MOST_LINES):
                yield Call("prefetch", (Op("address", (load(buffer, [*leading, last + ahead]),), buffer.dtype),))
