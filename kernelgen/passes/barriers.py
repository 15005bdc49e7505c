"""Places a barrier wherever one thread could otherwise overtake another on shared memory."""

import dataclasses
from typing import NamedTuple

from kernelgen.expr.conditions import at_most
from kernelgen.expr.nodes import TRUE, Buffer, Const, Expr, Load, Op, Var
from kernelgen.expr.simplify import substitute
from kernelgen.ir.statements import GPU_AXES, THREAD_AXES, Attr, Block, Call, For, If, Program, Seq, Stmt, seq
from kernelgen.ir.walk import loop_variables, map_children, reads_of, statements, writes_of

BARRIER = Call("barrier")


class _Access(NamedTuple):
    buffer: Buffer
    kind: str  # read, write, or arrival: of a copy that was waited for, whose start was the write
    first_index: Expr | None  # it tells versions of a buffer apart; None if it varies


Pending = frozenset[_Access]


def _may_meet(a: Expr | None, b: Expr | None) -> bool:
    match a, b:
        case Op("mod", (x, Const(modulus))), Op("mod", (y, Const(other))) if modulus == other:
            a, b = x, y
        case _:
            modulus = 0
    gap = a - b if a is not None and b is not None else None
    return not isinstance(gap, Const) or (gap.value % modulus if modulus else gap.value) == 0


def _conflict(earlier: Pending, later: Pending) -> bool:
    hazards = (("write", "read"), ("arrival", "read"), ("read", "write"), ("write", "write"))
    return any(
        a.buffer.name == b.buffer.name
        and (a.kind, b.kind) in hazards
        and (a.buffer != b.buffer or _may_meet(a.first_index, b.first_index))
        for a in earlier
        for b in later
    )


def _accesses(statement: Stmt, owned: frozenset[str], only: str | None = None) -> Pending:
    varying = loop_variables(statement)

    def access(element: Load, kind: str) -> _Access:
        index = element.indices[0]
        is_steady = not (index.buffers or any(var in varying or var.name in THREAD_AXES for var in index.variables))
        return _Access(element.buffer, kind, index if is_steady and kind != "arrival" else None)

    waits = [each for each in statements(statement) if isinstance(each, Call) and each.name == "wait"]
    found = [(each, "read") for each in reads_of(statement)]
    found += [(each, "arrival" if statement in waits else "write") for each in writes_of(statement)]
    shared = (access(*pair) for pair in found if pair[0].buffer.scope == "shared")
    return frozenset(each for each in shared if each.buffer.name not in owned and only in (None, each.buffer.name))


def _shifted(pending: Pending, var: Var, value: Expr | None) -> Pending:
    def index(access: _Access) -> Expr | None:
        if access.first_index is None or var not in access.first_index.variables:
            return access.first_index
        return None if value is None else substitute(access.first_index, {var: value})

    return frozenset(access._replace(first_index=index(access)) for access in pending)


def _place_in_loop(loop: For, pending: Pending, owned: frozenset[str]) -> tuple[Stmt, Pending]:
    _, first = _place(loop.body, pending, owned)
    carried = _shifted(first, loop.var, loop.var - 1)
    body, after = _place(loop.body, pending | carried, owned)
    if not _shifted(after, loop.var, loop.var - 1) <= pending | carried:
        # Some accesses outlive more than one iteration, so assume that any may.
        carried = frozenset(each._replace(first_index=None) for each in _accesses(loop.body, owned))
        body, after = _place(loop.body, pending | carried, owned)
    runs = at_most(loop.start + 1, loop.stop) is TRUE
    return dataclasses.replace(loop, body=body), _shifted(after, loop.var, None) | (frozenset() if runs else pending)


def _place(statement: Stmt, pending: Pending, owned: frozenset[str]) -> tuple[Stmt, Pending]:
    """With barriers, and the accesses since the last. Each element of an `owned` buffer stays with one thread."""
    if isinstance(statement, Attr) and statement.key == "warpgroups":  # which meet at their mbarriers
        return statement, frozenset()
    own = statement.name if isinstance(statement, Block) else None
    inner = (each for each in writes_of(statement) if each.buffer.scope == "shared")
    if isinstance(statement, Call) or all(each.buffer.name in (own, *owned) for each in inner):
        accesses = _accesses(statement, owned)
        return (
            (seq([BARRIER, statement]), accesses) if _conflict(pending, accesses) else (statement, pending | accesses)
        )
    match statement:
        case Seq():
            parts = []
            for part in statement.parts:
                placed, pending = _place(part, pending, owned)
                parts.append(placed)
            return seq(parts), pending
        case For() if statement.kind not in GPU_AXES:
            return _place_in_loop(statement, pending, owned)
        case If():
            (body, a), (otherwise, b) = (_place(side, pending, owned) for side in (statement.body, statement.otherwise))
            return If(statement.condition, body, otherwise), a | b
        case Block() if writes := _accesses(statement, owned, statement.name):
            is_blocked = _conflict(pending, writes)
            body, after = _place(statement.body, frozenset() if is_blocked else pending, owned | {statement.name})
            return seq([*[BARRIER] * is_blocked, Block(statement.name, body)]), after | writes
    body, after = _place(statement.body, pending, owned)  # type: ignore[union-attr]
    return map_children(statement, lambda _: body), after


def place_barriers(program: Program) -> Program:
    return program.with_body(_place(program.body, frozenset(), frozenset())[0])
