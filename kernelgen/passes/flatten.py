"""Gives every buffer one dimension."""

import math

from kernelgen.expr.division import recombined
from kernelgen.expr.facts import Facts
from kernelgen.expr.nodes import Buffer, Load, weighted
from kernelgen.expr.simplify import replace_loads
from kernelgen.ir.statements import Allocate, Program, Stmt
from kernelgen.ir.walk import map_own_expressions, map_with_facts


def _flat(buffer: Buffer) -> Buffer:
    return buffer._replace(shape=(buffer.size,))


def _visit(statement: Stmt, facts: Facts) -> Stmt:
    def flattened(element: Load) -> Load:
        shape = element.buffer.shape
        offset = weighted((at, math.prod(shape[axis + 1 :])) for axis, at in enumerate(element.indices))
        return Load(_flat(element.buffer), (recombined(offset, facts),), element.mask)

    if isinstance(statement, Allocate):
        return Allocate(_flat(statement.buffer), _visit(statement.body, facts))
    return map_with_facts(map_own_expressions(statement, lambda expr: replace_loads(expr, flattened)), facts, _visit)


def flatten_indices(program: Program) -> Program:
    return Program(tuple(map(_flat, program.arguments)), _visit(program.body, Facts()), program.machine)
