"""Gives every buffer one dimension."""

import math

from kernelgen.expr.division import floordiv, mod, recombined
from kernelgen.expr.dtypes import size_of
from kernelgen.expr.facts import Facts
from kernelgen.expr.nodes import ZERO, Buffer, Expr, Load, weighted
from kernelgen.expr.simplify import make, replace_loads
from kernelgen.ir.statements import Allocate, Program, Stmt
from kernelgen.ir.walk import map_own_expressions, map_with_facts


def _flat(buffer: Buffer) -> Buffer:
    return buffer._replace(shape=(buffer.size,), is_swizzled=False)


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
        offset = weighted((at, math.prod(shape[axis + 1 :])) for axis, at in enumerate(indices))
        return Load(_flat(element.buffer), (recombined(offset, facts),), element.mask)

    if isinstance(statement, Allocate):
        return Allocate(_flat(statement.buffer), _visit(statement.body, facts))
    return map_with_facts(map_own_expressions(statement, lambda expr: replace_loads(expr, flattened)), facts, _visit)


def flatten_indices(program: Program) -> Program:
    return Program(tuple(map(_flat, program.arguments)), _visit(program.body, Facts()), program.machine)
