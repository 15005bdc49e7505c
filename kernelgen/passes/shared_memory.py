"""Allocates a kernel's shared memory once, at its top. Copies of a buffer that other passes made share a place."""

import dataclasses

from kernelgen.expr.nodes import Buffer, Load
from kernelgen.ir.statements import GPU_AXES, Allocate, For, Program, Stmt, allocating
from kernelgen.ir.walk import map_children, statements, with_buffers


def _is_shared(statement: Stmt) -> bool:
    return isinstance(statement, Allocate) and statement.buffer.scope == "shared"


def _without(statement: Stmt) -> Stmt:
    return (
        _without(statement.body)
        if isinstance(statement, Allocate) and _is_shared(statement)
        else map_children(statement, _without)
    )


def _visit(statement: Stmt) -> Stmt:
    if not isinstance(statement, For) or statement.kind not in GPU_AXES:
        return map_children(statement, _visit)
    largest: dict[str, Buffer] = {}
    for buffer in (each.buffer for each in statements(statement) if isinstance(each, Allocate) and _is_shared(each)):
        largest[buffer.name] = max(largest.get(buffer.name, buffer), buffer, key=lambda its: its.size)
    body = with_buffers(
        _without(statement.body), lambda its: Load(largest.get(its.buffer.name, its.buffer), its.indices, its.mask)
    )
    return dataclasses.replace(statement, body=allocating(largest.values(), body)) if largest else statement


def hoist_shared_memory(program: Program) -> Program:
    return dataclasses.replace(program, body=_visit(program.body))
