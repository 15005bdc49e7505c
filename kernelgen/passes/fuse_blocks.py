"""Merges the loops of neighbouring blocks, so that the second uses a value while it is still at hand."""

import dataclasses
from collections.abc import Sequence

from kernelgen.expr.facts import NO_FACTS
from kernelgen.expr.nodes import Buffer, Load, Var, stride_of
from kernelgen.expr.windows import union, window
from kernelgen.ir.statements import Block, For, Program, Seq, Stmt, allocating, allocations_of, parts_of, seq
from kernelgen.ir.walk import buffers_of, is_cooperative, loop_variables, map_children, reads_of, with_values, writes_of


def _contested(a: Stmt, b: Stmt) -> set[Buffer]:
    """The buffers that both use and at least one writes."""
    return {target.buffer for each in (a, b) for target in writes_of(each)} & buffers_of(a) & buffers_of(b)


def _stays_in_iteration(accesses: Sequence[Load], var: Var, running: frozenset[Var]) -> bool:
    """Whether no element is touched in two iterations."""
    for indices in zip(*(element.indices for element in accesses), strict=True):
        both = union([window(index, running, NO_FACTS) for index in indices])
        if both and abs(stride_of(both.start, var) or 0) >= both.size:
            return True
    return False


def _one_loop(first: For, second: For) -> For | None:
    if (first.start, first.stop, first.kind) != (second.start, second.stop, second.kind) or first.kind not in (
        "serial",
        "unrolled",
    ):
        return None
    if (
        first.pipelined
        or second.pipelined
        or first.var.extent != second.var.extent
        or first.var in loop_variables(second.body)
    ):
        return None
    moved = with_values(second.body, {second.var: first.var})
    body = seq([first.body, moved])
    accesses, running = [*reads_of(body), *writes_of(body)], loop_variables(body)
    for buffer in _contested(first.body, moved):
        if not _stays_in_iteration([each for each in accesses if each.buffer == buffer], first.var, running):
            return None
    return dataclasses.replace(
        first, body=_joined(first.body, moved) or body, partitioned=first.partitioned or second.partitioned
    )


def _joined(a: Stmt, b: Stmt) -> Stmt | None:
    """With the last loop of one and a loop of the other merged. What comes before that loop must be free to move up."""
    (buffers, a), (more, b) = allocations_of(a), allocations_of(b)
    *earlier, first = parts_of(a) or [a]
    for at, second in enumerate(later := parts_of(b)):
        if isinstance(first, For) and isinstance(second, For) and (merged := _one_loop(first, second)):
            return allocating([*buffers, *more], seq([*earlier, *later[:at], merged, *later[at + 1 :]]))
        if _contested(first, second):
            break
    return None


def _visit(statement: Stmt) -> Stmt:
    statement = map_children(statement, _visit)
    if not isinstance(statement, Seq) or is_cooperative(statement):
        return statement
    parts: list[Stmt] = []
    for part in statement.parts:
        match parts[-1:], part:
            case [Block(name, first)], Block(other, second) if joined := _joined(first, second):
                parts[-1] = Block(f"{name} and {other}", joined)
            case _:
                parts.append(part)
    return seq(parts)


def fuse_blocks(program: Program) -> Program:
    return program.with_body(_visit(program.body))
