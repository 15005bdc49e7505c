"""Gives each shared buffer its place, at the top of its kernel.

The copies of a buffer that other passes made share a place, and so do buffers that are never in use at the same time.
"""

import dataclasses
from collections.abc import Callable

from kernelgen.expr.nodes import Buffer, Load
from kernelgen.ir.statements import GPU_AXES, NOTHING, Allocate, Attr, Block, For, If, Program, Seq, Stmt, seq
from kernelgen.ir.tensor_maps import TILE_ALIGNMENT
from kernelgen.ir.walk import buffers_of, is_cooperative, map_children, statements, with_buffers
from kernelgen.passes.barriers import BARRIER

ALIGNMENT = 16


def _without_shared(statement: Stmt) -> Stmt:
    if isinstance(statement, Allocate) and statement.buffer.scope == "shared":
        return _without_shared(statement.body)
    return map_children(statement, _without_shared)


def _map_phases(statement: Stmt, change: Callable[[Stmt], Stmt]) -> Stmt:
    """A phase is a statement that all threads come to once, in its turn."""
    match statement:
        case Seq() | Allocate() | Attr():
            is_open = True
        case For():
            is_open = statement.kind in GPU_AXES
        case Block() | If():  # a branch that holds barriers is taken by all threads or by none
            is_open = any(each == BARRIER for each in statements(statement)) and is_cooperative(statement)
            is_open &= not isinstance(statement, If) or statement.otherwise == NOTHING
        case _:
            is_open = False
    return map_children(statement, lambda child: _map_phases(child, change)) if is_open else change(statement)


def _offsets(lives: dict[Buffer, list[int]], alignment: int) -> dict[Buffer, range]:
    """The bytes of each: the first that no buffer has whose life overlaps its own."""
    places: dict[Buffer, range] = {}
    for buffer, life in lives.items():
        start = 0
        rivals = (place for other, place in places.items() if lives[other][-1] >= life[0])
        for place in sorted(rivals, key=lambda place: place.start):
            start = max(start, place.stop) if place.start < start + buffer.nbytes else start
        places[buffer] = range(start, start + -(-buffer.nbytes // alignment) * alignment)
    return places


def _placed(kernel: For) -> Stmt:
    largest: dict[str, Buffer] = {}
    for buffer in (
        each.buffer for each in statements(kernel) if isinstance(each, Allocate) and each.buffer.scope == "shared"
    ):
        largest[buffer.name] = max(largest.get(buffer.name, buffer), buffer, key=lambda its: its.size)
    body = with_buffers(
        _without_shared(kernel.body), lambda its: Load(largest.get(its.buffer.name, its.buffer), its.indices, its.mask)
    )
    lives: dict[Buffer, list[int]] = {}
    phases: list[Stmt] = []

    def note(phase: Stmt) -> Stmt:
        for buffer in sorted(buffer for buffer in buffers_of(phase) if buffer.scope == "shared"):
            lives.setdefault(buffer, []).append(len(phases))
        phases.append(phase)
        return phase

    _map_phases(body, note)
    has_ring = any(isinstance(each, Attr) and each.key == "warpgroups" for each in statements(body))
    places, turns = _offsets(lives, TILE_ALIGNMENT if has_ring else ALIGNMENT), iter(range(len(phases)))
    takeovers = {
        lives[new][0]
        for new, its in places.items()
        for old, theirs in places.items()
        if lives[old][-1] < lives[new][0] and its.start < theirs.stop and theirs.start < its.stop
    }
    body = _map_phases(body, lambda phase: seq([BARRIER, phase]) if next(turns) in takeovers else phase)
    for buffer, place in reversed(places.items()):
        body = Attr("bytes", place, Allocate(buffer, body))
    return dataclasses.replace(kernel, body=body)


def _visit(statement: Stmt) -> Stmt:
    return (
        _placed(statement)
        if isinstance(statement, For) and statement.kind in GPU_AXES
        else map_children(statement, _visit)
    )


def place_shared_memory(program: Program) -> Program:
    return program.with_body(_visit(program.body))
