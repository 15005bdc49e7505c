"""Visiting and rewriting statements."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import cast

from kernelgen.expr.conditions import all_of, at_most, below
from kernelgen.expr.facts import Facts
from kernelgen.expr.nodes import Buffer, Expr, Load, Var, loads_in
from kernelgen.expr.simplify import replace_loads, substitute
from kernelgen.ir.statements import NOTHING, Call, For, If, Seq, Stmt, Store, seq


def children(statement: Stmt) -> tuple[Stmt, ...]:
    match statement:
        case Store() | Call():
            return ()
        case Seq():
            return statement.parts
        case If():
            return statement.body, statement.otherwise
    return (statement.body,)


def map_children(statement: Stmt, change: Callable[[Stmt], Stmt]) -> Stmt:
    """What is left with nothing in it goes too."""
    match statement:
        case Store() | Call():
            return statement
        case Seq():
            return seq(map(change, statement.parts))
        case If():
            body, otherwise = change(statement.body), change(statement.otherwise)
            return NOTHING if body == NOTHING == otherwise else If(statement.condition, body, otherwise)
    if (body := change(statement.body)) is statement.body:
        return statement
    return NOTHING if body == NOTHING else dataclasses.replace(statement, body=body)


def map_loops(statement: Stmt, kind: str, change: Callable[[For], Stmt]) -> Stmt:
    """Rewrites each loop of one kind, the innermost first."""
    statement = map_children(statement, lambda child: map_loops(child, kind, change))
    return change(statement) if isinstance(statement, For) and statement.kind == kind else statement


def within_loop(loop: For, facts: Facts) -> Facts:
    return facts.assuming(all_of([at_most(loop.start, loop.var), below(loop.var, loop.stop)]))


def map_with_facts(statement: Stmt, facts: Facts, change: Callable[[Stmt, Facts], Stmt]) -> Stmt:
    """As `map_children`, with what is known in each."""
    if isinstance(statement, If):
        condition, otherwise = statement.condition, statement.otherwise
        otherwise = otherwise if otherwise == NOTHING else change(otherwise, facts.assuming(condition, False))
        return If(condition, change(statement.body, facts.assuming(condition)), otherwise)
    inner = within_loop(statement, facts) if isinstance(statement, For) else facts
    return map_children(statement, lambda child: change(child, inner))


def statements(root: Stmt) -> Iterator[Stmt]:
    """It and all within it, in the order of the text."""
    stack = [root]
    while stack:
        yield (statement := stack.pop())
        stack += reversed(children(statement))


def paths_to(root: Stmt, is_wanted: Callable[[Stmt], bool]) -> Iterator[tuple[Stmt, ...]]:
    """Each outermost wanted statement, after all that are around it."""
    if is_wanted(root):
        yield (root,)
    else:
        yield from ((root, *path) for child in children(root) for path in paths_to(child, is_wanted))


def expressions(statement: Stmt) -> tuple[Expr, ...]:
    """Its own, and not its children's."""
    match statement:
        case Store():
            return statement.target, statement.value
        case Call():
            return (*statement.writes, *statement.args)
        case For():
            return statement.start, statement.stop
        case If():
            return (statement.condition,)
    return ()


def map_own_expressions(statement: Stmt, change: Callable[[Expr], Expr]) -> Stmt:
    """`change` must leave a load a load."""
    match statement:
        case Store():
            return Store(cast(Load, change(statement.target)), change(statement.value))
        case Call():
            writes = tuple(cast(Load, change(each)) for each in statement.writes)
            return Call(statement.name, tuple(map(change, statement.args)), writes)
        case For():
            start, stop = change(statement.start), change(statement.stop)
            is_same = start is statement.start and stop is statement.stop
            return statement if is_same else dataclasses.replace(statement, start=start, stop=stop)
        case If():
            return If(change(statement.condition), statement.body, statement.otherwise)
    return statement


def map_expressions(statement: Stmt, change: Callable[[Expr], Expr]) -> Stmt:
    return map_children(map_own_expressions(statement, change), lambda child: map_expressions(child, change))


def with_values(statement: Stmt, values: Mapping[Var, Expr]) -> Stmt:
    return map_expressions(statement, lambda expr: substitute(expr, values))


def with_buffers(statement: Stmt, change: Callable[[Load], Load]) -> Stmt:
    return map_expressions(statement, lambda expr: replace_loads(expr, change))


def with_leading_index(statement: Stmt, widened: Mapping[Buffer, Buffer], index: Callable[[Buffer], Expr]) -> Stmt:
    """For buffers that have gained a first dimension."""

    def change(element: Load) -> Load:
        new = widened.get(element.buffer)
        return element if new is None else Load(new, (index(new), *element.indices), element.mask)

    return with_buffers(statement, change) if widened else statement


def writes_of(root: Stmt) -> list[Load]:
    leaves = (each for each in statements(root) if isinstance(each, Store | Call))
    return [target for leaf in leaves for target in ((leaf.target,) if isinstance(leaf, Store) else leaf.writes)]


def reads_of(root: Stmt) -> list[Load]:
    stores = [each for each in statements(root) if isinstance(each, Store)]
    roots = [part for store in stores for part in (store.value, *store.target.children)]
    return loads_in(*roots, *(arg for each in statements(root) if isinstance(each, Call) for arg in each.args))


def buffers_of(root: Stmt) -> set[Buffer]:
    return {buffer for each in statements(root) for expr in expressions(each) for buffer in expr.buffers}


def loop_variables(root: Stmt) -> frozenset[Var]:
    return frozenset(each.var for each in statements(root) if isinstance(each, For))


def is_cooperative(root: Stmt) -> bool:
    """Whether all threads of a block must run it together."""
    has_meeting = any(
        isinstance(each, Call) and each.name.startswith(("barrier", "all_", "mma", "load_matrices"))
        for each in statements(root)
    )
    return has_meeting or any(target.buffer.scope == "shared" for target in writes_of(root))
