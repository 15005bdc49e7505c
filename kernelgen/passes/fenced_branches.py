"""For OpenCL, puts a barrier right before each decision that leads to barriers: a loop's test, or a branch's.

A CPU driver runs the code between two barriers as a loop over the work-items. PoCL gets that wrong where an `if` that
threads take differently comes right before such a decision. Many loops gain no barrier, since the one at the top of the
body moves to its end.
"""

import dataclasses

from kernelgen.ir.statements import GPU_AXES, NOTHING, Allocate, Attr, Block, For, If, Program, Seq, Stmt, seq
from kernelgen.ir.walk import map_children, statements
from kernelgen.passes.barriers import BARRIER


def _trimmed(statement: Stmt, end: int) -> Stmt:
    """Without a barrier that it begins with (0), or ends with (-1)."""
    match statement:
        case Seq() if statement.parts:
            parts = list(statement.parts)
            parts[end] = _trimmed(parts[end], end)
            return seq(parts)
        case Allocate() | Attr() | Block():
            return dataclasses.replace(statement, body=_trimmed(statement.body, end))
    return NOTHING if statement == BARRIER else statement


def _closed(body: Stmt) -> Stmt:
    return body if body == NOTHING else seq([_trimmed(_trimmed(body, 0), -1), BARRIER])


def _visit(statement: Stmt) -> Stmt:
    statement = map_children(statement, _visit)
    is_decision = isinstance(statement, If) or (isinstance(statement, For) and statement.kind not in GPU_AXES)
    if is_decision and any(each == BARRIER for each in statements(statement)):
        return seq([BARRIER, map_children(statement, _closed)])
    return statement


def fence_branches(program: Program) -> Program:
    return program.with_body(_visit(program.body))
