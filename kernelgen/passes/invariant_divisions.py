"""Does a division by a run-time size before the loops in which it does not change.

A C compiler leaves it where it is, since it might trap, and a register tile would then divide in every step.
"""

import itertools
import math
from collections.abc import Iterator

from kernelgen.expr.dtypes import INDEX
from kernelgen.expr.facts import NO_FACTS
from kernelgen.expr.nodes import Buffer, Const, Expr, Op, Var, load, walk, weighted
from kernelgen.expr.simplify import cast, replaced
from kernelgen.ir.statements import Allocate, For, Program, Stmt, Store, loop_over, seq
from kernelgen.ir.walk import expressions, map_children, map_expressions, statements

_MOST_VALUES = 64  # of one, for the unrolled loops that it follows


def _divisors(index: Expr) -> list[Expr]:
    divisions = (node for node in walk(index) if isinstance(node, Op) and node.name in ("floordiv", "mod"))
    return [node.args[1] for node in divisions if not isinstance(node.args[1], Const)]


def _invariants(node: Expr, changing: frozenset[Var], seen: set[Expr]) -> Iterator[Expr]:
    """The largest operations on indices that hold such a division."""
    if node in seen:
        return
    seen.add(node)
    if (
        isinstance(node, Op)
        and node.dtype == INDEX
        and node.lanes == 1
        and not node.buffers
        and node.variables.isdisjoint(changing)
    ):
        if (divisors := _divisors(node)) and all(NO_FACTS.bounds(each).low > 0 for each in divisors):
            yield node
    else:
        for child in node.children:
            yield from _invariants(child, changing, seen)


def _visit(statement: Stmt, serial: Iterator[int]) -> Stmt:
    if not isinstance(statement, For) or statement.kind != "serial":
        return map_children(statement, lambda child: _visit(child, serial))
    loops = [each for each in statements(statement) if isinstance(each, For)]
    unrolled = dict.fromkeys(each.var for each in loops if each.kind == "unrolled")
    changing, seen = frozenset(each.var for each in loops if each.kind != "unrolled"), set[Expr]()
    roots = (expr for each in statements(statement.body) for expr in expressions(each))
    reads: dict[Expr, Expr] = {}
    fillings: dict[Buffer, Stmt] = {}
    for part in (part for root in roots for part in _invariants(root, changing, seen)):
        own = [var for var in unrolled if var in part.variables]
        if (count := math.prod(var.extent for var in own)) <= _MOST_VALUES:
            values = Buffer(f"divided'{next(serial)}", "int64", (count,), "local")
            place = load(
                values, [weighted((var, math.prod(its.extent for its in own[at + 1 :])) for at, var in enumerate(own))]
            )
            reads[part], fillings[values] = cast(place, INDEX), Store(place, cast(part, "int64"))
            for var in reversed(own):
                fillings[values] = loop_over(var, fillings[values], "unrolled")

    def rest(body: Stmt) -> Stmt:
        return _visit(map_expressions(body, lambda expr: replaced(expr, reads)) if reads else body, serial)

    result = seq([*fillings.values(), map_children(statement, rest)])
    for values in fillings:
        result = Allocate(values, result)
    return result


def hoist_divisions(program: Program) -> Program:
    roots = (expr for each in statements(program.body) for expr in expressions(each))
    if not program.sizes or not any(map(_divisors, roots)):
        return program
    return program.with_body(_visit(program.body, itertools.count()))
