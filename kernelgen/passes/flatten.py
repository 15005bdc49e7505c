"""Gives every buffer one dimension."""

import functools
import math
from collections.abc import Sequence

from kernelgen.expr.division import floordiv, mod, recombined
from kernelgen.expr.dtypes import size_of
from kernelgen.expr.facts import Facts
from kernelgen.expr.nodes import ZERO, Buffer, Const, Expr, Load, const, weighted
from kernelgen.expr.simplify import make, replace_loads
from kernelgen.ir.statements import Allocate, Program, Stmt
from kernelgen.ir.walk import map_own_expressions, map_with_facts


def _product(factors: Sequence[Expr]) -> Expr:
    """With the constants outermost, where they show what it is a multiple of."""
    moving = [each for each in factors if not isinstance(each, Const)] or [const(1)]
    constant: int = math.prod(each.value for each in factors if isinstance(each, Const))
    return functools.reduce(lambda a, b: make("mul", a, b), moving) * constant


def _flat(buffer: Buffer) -> Buffer:
    lengths = (_product(buffer.lengths),) if buffer.lengths else ()
    return buffer._replace(shape=(buffer.size,), is_swizzled=False, lengths=lengths)


def _swizzled(element: Load) -> tuple[Expr, ...]:
    """The pieces of 16 bytes in a row change places, so that the same piece of eight rows covers all banks."""
    *outer, row, column = element.indices
    run = 16 // size_of(element.dtype)
    pieces = element.buffer.shape[-1] // run
    phase = mod(floordiv(row, max(1, 8 // pieces)), min(pieces, 8))
    if pieces == 1 or phase is ZERO:
        return element.indices
    piece = floordiv(column, run)
    # Only the low bits change, so the others stay a constant offset between a thread's accesses.
    moved = make("xor", mod(piece, min(pieces, 8)), phase) + floordiv(piece, 8) * 8
    return *outer, row, moved * run + mod(column, run)


def _visit(statement: Stmt, facts: Facts) -> Stmt:
    def flattened(element: Load) -> Load:
        shape, indices = element.buffer.shape, _swizzled(element) if element.buffer.is_swizzled else element.indices
        if lengths := element.buffer.lengths:
            offset = weighted((_product([at, *lengths[axis + 1 :]]), 1) for axis, at in enumerate(indices))
        else:
            offset = weighted((at, math.prod(shape[axis + 1 :])) for axis, at in enumerate(indices))
        return Load(_flat(element.buffer), (recombined(offset, facts),), element.mask)

    if isinstance(statement, Allocate):
        return Allocate(_flat(statement.buffer), _visit(statement.body, facts))
    return map_with_facts(map_own_expressions(statement, lambda expr: replace_loads(expr, flattened)), facts, _visit)


def flatten_indices(program: Program) -> Program:
    return Program(tuple(map(_flat, program.arguments)), _visit(program.body, Facts()), program.machine, program.sizes)
