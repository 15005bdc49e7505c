"""Loop partitioning: cuts a marked loop where the conditions within it change, so that its interior has none."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from kernelgen.expr.conditions import all_of, at_most, conjuncts, negation
from kernelgen.expr.dtypes import INDEX
from kernelgen.expr.facts import Facts
from kernelgen.expr.intervals import Interval, IntervalSet
from kernelgen.expr.nodes import TRUE, Const, Expr, Op, Var, const, sizes_in, walk
from kernelgen.expr.simplify import COMPARISONS, maximum, minimum, simplify, substitute
from kernelgen.expr.windows import always, limit_on
from kernelgen.ir.statements import GPU_AXES, NOTHING, THREAD_AXES, For, If, Program, Stmt, seq
from kernelgen.ir.walk import expressions, is_cooperative, loop_variables, map_with_facts, statements, within_loop
from kernelgen.passes.simplify import tidied

MAX_PIECES = 6


def _comparisons(body: Stmt, var: Var) -> Iterator[Expr]:
    """Those of indices, and those that a `min` or a `max` in a bound or a clamp makes."""
    chosen = (each for each in statements(body) if not (isinstance(each, If) and each.otherwise != NOTHING))
    for node in walk(*(expr for each in chosen for expr in expressions(each))):
        if isinstance(node, Op) and node.args[0].dtype == INDEX and not node.buffers:
            if node.name in COMPARISONS:
                yield node
            elif node.name in ("min", "max") and var in node.variables:
                yield from (
                    at_most(*pair)
                    for pair in itertools.permutations(node.args, 2)
                    if isinstance(pair[node.name == "max"], Const)
                )


def _solutions(condition: Expr, var: Var) -> IntervalSet | None:
    """The values of the variable for which it holds, if they depend on nothing else."""
    whole = Interval(0, var.extent - 1)
    match condition:
        case Const(holds):
            return IntervalSet.of([whole] * holds)
        case Op("le" | "ge" | "eq" | "ne" as name, (form, Const(bound))) if form is var:
            found = IntervalSet.of(
                [Interval(0 if name == "le" else bound, var.extent if name == "ge" else bound).meet(whole)]
            )
            return found.complement(whole) if name == "ne" else found
        case Op("and" | "or", (first, *others)):
            a, b = (
                _solutions(first, var),
                _solutions(Op(condition.name, tuple(others), "bool") if others[1:] else others[0], var),
            )
            return None if a is None or b is None else a & b if condition.name == "and" else a | b
    return None


def _fixed_cuts(sides: Sequence[Expr], var: Var) -> list[Expr] | None:
    cuts = set()
    for side in sides:
        if (solutions := _solutions(side, var)) is None:
            return None
        cuts |= {cut for low, high in solutions.intervals for cut in (low, high + 1)}
    cuts -= {0, var.extent}
    return [const(cut) for cut in sorted(cuts)] if len(cuts) < MAX_PIECES else None


def _usual(sides: Sequence[Expr], facts: Facts) -> Expr:
    """Of the two, the one that holds in the middle of the loops, at the largest run-time sizes."""
    for side in sides:
        middle = {var: const(sum(facts.bounds(var)) // 2) for var in side.variables}
        middle |= {var: const(facts.bounds(var).high) for var in sizes_in(side)}
        if side.variables and substitute(side, middle) is TRUE:
            return side
    return sides[0] if sides[0].variables else TRUE


def _pieces(loop: For, cuts: Sequence[Expr], facts: Facts) -> Stmt:
    starts = [loop.start, *(maximum(loop.start, cut, facts=facts) for cut in cuts)]
    stops = [*(minimum(loop.stop, cut, facts=facts) for cut in cuts), loop.stop]
    return seq(dataclasses.replace(loop, start=start, stop=stop) for start, stop in zip(starts, stops, strict=True))


def _around_interior(loop: For, interior: Expr, facts: Facts) -> Stmt:
    limits = [limit_on(part, loop.var) for part in conjuncts(interior)]
    if (None in limits and not loop.pipelined) or loop.kind not in ("serial", "unrolled"):
        return dataclasses.replace(loop, body=If(interior, loop.body, loop.body))
    starts, stops = (
        [simplify(limit[1], facts) for limit in limits if limit and limit[0] == side] for side in (False, True)
    )
    first = [maximum(*starts, facts=facts)] if starts else []
    # The interior may be empty, and the two edges must not then overlap.
    last = [maximum(*first, minimum(*stops, facts=facts), facts=facts)] if stops else []
    return _pieces(loop, [*first, *last], facts)


def _partitioned(loop: For, facts: Facts, threads: frozenset[Var]) -> Stmt:
    inside, running = within_loop(loop, facts), loop_variables(loop.body)
    if is_cooperative(loop.body):  # the threads of a block must all take the same way
        running |= threads
    if loop.kind in ("vector", "vthread") or loop.var in running:
        return loop
    pairs = [
        [simplify(always(side, running, inside), inside) for side in (each, negation(each))]
        for each in dict.fromkeys(_comparisons(loop.body, loop.var))
    ]
    moving = [pair for pair in pairs if any(loop.var in side.variables for side in pair)]
    steady = all_of(_usual(pair, facts) for pair in pairs if pair not in moving)
    cuts = (
        _fixed_cuts([side for pair in moving for side in pair], loop.var)
        if loop.kind in ("serial", "unrolled")
        else None
    )
    if cuts is not None:
        cut = _pieces(loop, cuts, facts)
    else:
        cut = _around_interior(loop, all_of(_usual(pair, inside) for pair in moving), facts)
    # What no cut of this loop can settle, one test before it may.
    return cut if steady is TRUE or loop.kind in (*GPU_AXES, "parallel") else If(steady, cut, loop)


def _visit(statement: Stmt, facts: Facts, threads: frozenset[Var]) -> Stmt:
    if isinstance(statement, For) and statement.kind in (*THREAD_AXES, "vthread"):
        threads |= {statement.var}
    if isinstance(statement, For) and statement.partitioned:
        cut = _partitioned(dataclasses.replace(statement, partitioned=False), facts, threads)
        return _visit(tidied(cut, facts), facts, threads)
    return map_with_facts(statement, facts, lambda child, known: _visit(child, known, threads))


def partition_loops(program: Program) -> Program:
    return program.with_body(_visit(program.body, Facts(), frozenset()))
