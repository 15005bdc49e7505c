"""Gives a register tile a version for each number of rows that a run-time size can leave at its edge.

Otherwise the last tile would test each row in every step of its reduction, and at a small size it is the only one.
"""

from collections.abc import Iterator

from kernelgen.expr.conditions import at_most, below, conjuncts
from kernelgen.expr.facts import Facts
from kernelgen.expr.nodes import Expr, Var, sizes_in, walk
from kernelgen.expr.simplify import replaced
from kernelgen.expr.windows import limit_on
from kernelgen.ir.statements import For, If, Program, Stmt, guarded
from kernelgen.ir.walk import children, expressions, loop_variables, map_expressions, map_with_facts, statements
from kernelgen.passes.simplify import tidied

_MOST_VERSIONS = 16


def _counts(statement: Stmt, is_repeated: bool = False) -> Iterator[tuple[Expr, int]]:
    """For each unrolled loop within a serial one: how many iterations the sizes let run, and how many it has."""
    if isinstance(statement, For):
        if statement.kind == "unrolled" and is_repeated and statement.var.extent <= _MOST_VERSIONS:
            limits = (limit_on(part, statement.var) for part in conjuncts(guarded(statement.body)[1]) if sizes_in(part))
            yield from ((limit[1], statement.var.extent) for limit in limits if limit and limit[0])
        is_repeated |= statement.kind == "serial"
    for child in children(statement):
        yield from _counts(child, is_repeated)


def _tests(body: Stmt, count: Expr) -> dict[Expr, Var]:
    """The conditions which say that an unrolled loop's variable is below the count."""
    unrolled = {each.var for each in statements(body) if isinstance(each, For) and each.kind == "unrolled"}
    nodes = walk(*(expr for each in statements(body) for expr in expressions(each) if sizes_in(expr)))
    return {node: var for node in nodes for var in node.variables & unrolled if limit_on(node, var) == (True, count)}


def _versions(body: Stmt, count: Expr, most: int, facts: Facts) -> Stmt:
    tests = _tests(body, count)

    def version(rows: int) -> Stmt:
        settled = {test: below(var, rows) for test, var in tests.items()}
        return map_expressions(body, lambda expr: replaced(expr, settled) if sizes_in(expr) else expr)

    chain = version(most := max(most, *(var.extent for var in tests.values())))
    for rows in reversed(range(most)):
        chain = If(at_most(count, rows), version(rows), chain)
    return tidied(chain, facts)


def _visit(statement: Stmt, facts: Facts) -> Stmt:
    """As far out as the count is known, so that the tile's whole life is in one version, and stays in registers."""
    within = loop_variables(statement)
    for count, most in _counts(statement):
        if within.isdisjoint(count.variables):
            return _versions(statement, count, most, facts)
    return map_with_facts(statement, facts, _visit)


def specialize_remainders(program: Program) -> Program:
    return program.with_body(_visit(program.body, Facts())) if program.sizes else program
