"""Spreads the fetching of an input over a kernel's iterations, so that memory works while the core computes."""

import itertools
import operator
from collections.abc import Iterator, Sequence

from kernelgen.expr.dtypes import size_of
from kernelgen.expr.nodes import ZERO, Op, load, weighted
from kernelgen.ir.statements import Call
from kernelgen.lower.nest import Level

_LINE_BYTES, _MOST_LINES = 64, 16


def prefetches(levels: Sequence[Level]) -> Iterator[Call]:
    """For one iteration of the last of these loops. An address may lie beyond its tensor, which a prefetch allows."""
    for buffer, ahead in levels[-1].loop.prefetched:
        counts = itertools.accumulate((level.var.extent for level in levels), operator.mul)
        shares, line = [-(-buffer.size // count) for count in counts], _LINE_BYTES // size_of(buffer.dtype)
        progress = weighted((its.var, share) for its, share in zip(levels, shares, strict=True) if its.var.extent > 1)
        for offset in range(ahead, ahead + shares[-1], line)[:_MOST_LINES]:
            element = load(buffer, [*[ZERO] * (len(buffer.shape) - 1), progress + offset])
            yield Call("prefetch", (Op("address", (element,), buffer.dtype),))
