"""Spreads the fetching of an input over a kernel's iterations, so that memory works while the core computes."""

import itertools
import operator
from collections.abc import Iterator, Sequence

from kernelgen.expr.dtypes import size_of
from kernelgen.expr.nodes import ZERO, Buffer, Expr, Op, const, load, loads_in, weighted
from kernelgen.expr.simplify import substitute
from kernelgen.ir.statements import Call
from kernelgen.lower.nest import Level, Nest

_LINE_BYTES, _MOST_LINES = 64, 16


def _share(buffer: Buffer, levels: Sequence[Level], line: int) -> Iterator[list[Expr]]:
    counts = itertools.accumulate((level.var.extent for level in levels), operator.mul)
    shares = [-(-buffer.size // count) for count in counts]
    progress = weighted((its.var, share) for its, share in zip(levels, shares, strict=True) if its.var.extent > 1)
    for offset in range(0, shares[-1], line):
        yield [*[ZERO] * (len(buffer.shape) - 1), progress + offset]


def _reads(buffer: Buffer, body: Expr, within: Sequence[Level], line: int) -> Iterator[list[Expr]]:
    """One element for each line's worth of reads, as if the innermost loops ran straight through memory."""
    for read in loads_in(body):
        if read.buffer == buffer and not any(at.buffers for at in read.indices):
            used = [level.var for level in within if level.var in read.variables]
            for values in itertools.islice(itertools.product(*(range(var.extent) for var in used)), 0, None, line):
                yield [substitute(at, dict(zip(used, map(const, values), strict=True))) for at in read.indices]


def prefetches(nest: Nest, depth: int) -> Iterator[Call]:
    """For one iteration of the loop at that depth. An address may lie beyond its tensor, which a prefetch allows."""
    levels = (*nest.outer, *nest.own)
    for buffer, ahead, of_reads in levels[depth - 1].loop.prefetched:
        line = _LINE_BYTES // size_of(buffer.dtype)
        lines = _reads(buffer, nest.body, levels[depth:], line) if of_reads else _share(buffer, levels[:depth], line)
        for *leading, last in itertools.islice(lines, _MOST_LINES):
            yield Call("prefetch", (Op("address", (load(buffer, [*leading, last + ahead]),), buffer.dtype),))
