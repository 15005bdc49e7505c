"""Simplifies every expression with what is known around it, and turns guards into the bounds of loops."""

import dataclasses

from kernelgen.expr.conditions import all_of, at_most, below, conjuncts, negation
from kernelgen.expr.facts import Facts
from kernelgen.expr.nodes import FALSE, TRUE, ZERO, Const, Expr, Op, Var, operands_of
from kernelgen.expr.simplify import maximum, minimum, select, simplify
from kernelgen.expr.windows import limit_on
from kernelgen.ir.statements import GPU_AXES, NOTHING, For, If, Program, Stmt, when
from kernelgen.ir.walk import map_children, map_own_expressions, with_values, within_loop


def _start_of_new(condition: Expr, var: Var) -> Expr | None:
    """For `first or var >= n`, the guard of a rolling buffer."""
    parts = operands_of(condition, "or")
    moving = [part for part in parts if var in part.variables]
    if len(parts) > 1 and len(moving) == 1 and (limit := limit_on(moving[0], var)) and not limit[0]:
        return select(all_of(negation(part) for part in parts if part is not moving[0]), limit[1], ZERO)
    return None


def _absorb_guard(loop: For, guard: If, facts: Facts) -> tuple[Expr, For]:
    """What can be tested before the loop, and the loop with the rest."""
    starts, stops, before, kept = [loop.start], [loop.stop], [], []
    for part in conjuncts(guard.condition):
        limit = limit_on(part, loop.var) if loop.kind in ("serial", "unrolled", "parallel") else None
        if loop.var not in part.variables and loop.kind not in GPU_AXES:
            before.append(part)
        elif limit and (loop.kind != "unrolled" or isinstance(simplify(limit[1], facts), Const)):
            (stops if limit[0] else starts).append(simplify(limit[1], facts))
        elif loop.kind == "serial" and (start := _start_of_new(part, loop.var)):
            starts.append(start)
        else:
            kept.append(part)
    start, stop = maximum(*starts, facts=facts), minimum(*stops, facts=facts)
    return all_of(before), dataclasses.replace(loop, start=start, stop=stop, body=when(all_of(kept), guard.body))


def _only_iteration(loop: For) -> Expr | None:
    starts, stops = operands_of(loop.start, "max"), operands_of(loop.stop, "min")
    return next((start for start in starts if start + 1 in stops), None)


def _loop(loop: For, facts: Facts) -> Stmt:
    if at_most(loop.stop, loop.start, facts) is TRUE:
        return NOTHING
    is_removable = loop.kind not in GPU_AXES and not loop.pipelined
    if is_removable and (only := _only_iteration(loop)) is not None:
        runs = all_of([at_most(loop.start, only), below(only, loop.stop)])
        return tidied(when(runs, with_values(loop.body, {loop.var: only})), facts)
    if (body := tidied(loop.body, within_loop(loop, facts))) == NOTHING:
        return NOTHING
    if not isinstance(body, If) or body.otherwise != NOTHING:
        return dataclasses.replace(loop, body=body)
    before, loop = _absorb_guard(loop, body, facts)
    return when(before, _loop(loop, facts.assuming(before)) if is_removable and _only_iteration(loop) else loop)


def _branch(statement: If, facts: Facts) -> Stmt:
    condition = statement.condition
    if isinstance(condition, Const):
        return tidied(statement.otherwise if condition is FALSE else statement.body, facts)
    if isinstance(condition, Op) and condition.name == "and":  # one part may imply another
        parts = list(condition.args)
        for part in condition.args:
            if simplify(part, facts.assuming(all_of(set(parts) - {part}))) is TRUE:
                parts.remove(part)
        condition = all_of(parts)
    body, otherwise = tidied(statement.body, facts.assuming(condition)), statement.otherwise
    if otherwise != NOTHING and (otherwise := tidied(otherwise, facts.assuming(condition, False))) != NOTHING:
        return If(condition, body, otherwise)
    if isinstance(body, If) and body.otherwise == NOTHING:
        return If(all_of([condition, body.condition]), body.body)
    return NOTHING if body == NOTHING else when(condition, body)


def tidied(statement: Stmt, facts: Facts) -> Stmt:
    statement = map_own_expressions(statement, lambda expr: simplify(expr, facts))
    if isinstance(statement, For):
        return _loop(statement, facts)
    if isinstance(statement, If):
        return _branch(statement, facts)
    return map_children(statement, lambda child: tidied(child, facts))


def tidy(program: Program) -> Program:
    return program.with_body(tidied(program.body, Facts()))
