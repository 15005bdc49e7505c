"""Software pipelining. In turn t of the new loops, a statement of stage s does its work for iteration t - s."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelgen.errors import ScheduleError
from kernelgen.expr.conditions import all_of, at_most, below
from kernelgen.expr.division import mod
from kernelgen.expr.facts import NO_FACTS, Facts
from kernelgen.expr.intervals import IntervalSet
from kernelgen.expr.nodes import Buffer, Expr, Var, const, load
from kernelgen.expr.simplify import maximum
from kernelgen.ir.statements import (
    NOTHING,
    Allocate,
    Attr,
    Call,
    For,
    Program,
    Slot,
    Stmt,
    allocating,
    allocations_of,
    guarded,
    parts_of,
    seq,
    when,
)
from kernelgen.ir.walk import buffers_of, map_children, reads_of, statements, with_leading_index, with_values, writes_of
from kernelgen.passes.simplify import tidied

_PARTS = ("prologue", "body", "epilogue")


@dataclass(frozen=True)
class _Work:
    slot: Slot
    statement: Stmt
    used: set[Buffer]
    written: set[Buffer]

    @classmethod
    def of(cls, slot: Slot, statement: Stmt) -> "_Work":
        private = {each.buffer for each in statements(statement) if isinstance(each, Allocate)}
        written = {target.buffer for target in writes_of(statement)}
        return cls(slot, statement, buffers_of(statement) - private, written - private)


def _statements(loop: For) -> tuple[list[Buffer], list[_Work]]:
    """The buffers of one iteration, and its statements in their first order."""
    body, guard = guarded(loop.body)
    buffers, body = allocations_of(body)
    work = []
    for part in parts_of(body):
        if not isinstance(part, Attr) or part.key != "slots":
            raise ScheduleError(f"an annotation is missing: a statement of the loop {loop.var} has no stage and order")
        inner_buffers, inner = allocations_of(part.body)
        pieces = {each.value: each for each in parts_of(inner) if isinstance(each, Attr) and each.key == "part"}
        if len(part.value) == len(_PARTS) and len(pieces) == len(parts_of(inner)):
            buffers += inner_buffers
            named = zip(_PARTS, part.value, strict=True)
            work += [_Work.of(slot, when(guard, pieces[name])) for name, slot in named if name in pieces]
        else:
            work.append(_Work.of(max(part.value), when(guard, part.body)))
    return buffers, work


def _are_apart(buffer: Buffer, *pair: _Work) -> bool:
    """Whether they use different versions of an inner pipeline's buffer, as its prologue and its epilogue may."""
    spans = [
        IntervalSet.of(
            NO_FACTS.bounds(its.indices[0])
            for its in (*reads_of(each.statement), *writes_of(each.statement))
            if its.buffer == buffer
        )
        for each in pair
    ]
    return not (spans[0] & spans[1]).intervals


def _versions(loop: For, buffers: Sequence[Buffer], work: Sequence[_Work]) -> dict[Buffer, int]:
    """How many iterations' contents each buffer must hold at once. It refuses an order that breaks a dependence."""
    versions = dict.fromkeys(buffers, 1)
    for at, later in enumerate(work):
        for earlier in work[:at]:
            for buffer in sorted((earlier.written & later.used) | (earlier.used & later.written)):
                if _are_apart(buffer, earlier, later):
                    continue
                lag = later.slot.stage - earlier.slot.stage
                if later.slot[:2] < earlier.slot[:2] or (lag and buffer not in versions):
                    why = "would use it too early" if lag <= 0 else "cannot lag, since it outlives an iteration"
                    raise ScheduleError(
                        f"the pipeline of {loop.var} breaks a dependence on {buffer.name}: "
                        f"the statement of stage {later.slot.stage} and order {later.slot.order} {why}"
                    )
                if buffer in versions:
                    # Shared memory gets a version to spare, which saves a barrier between the last read and the write.
                    is_read_first = later.slot.order < earlier.slot.order and buffer.scope != "shared"
                    versions[buffer] = max(versions[buffer], lag + 1 - is_read_first)
    return versions


def _groups(ordered: Sequence[_Work]) -> list[list[_Work]]:
    """The asynchronous statements that are committed together: neighbours of one stage, unless one reads another."""
    groups: list[list[_Work]] = []
    for before, each in zip([None, *ordered], ordered, strict=False):
        if each.slot.asynchronous:
            joins = (
                before
                and before.slot.stage == each.slot.stage
                and not any(its.written & each.used for its in groups[-1])
            )
            groups += [] if joins else [[]]
            groups[-1].append(each)
    return groups


def _wait(
    reader: _Work, work: Sequence[_Work], groups: Sequence[Sequence[_Work]], widened: dict[Buffer, Buffer]
) -> Stmt:
    """Every turn commits every group, even an empty one, so the count of later groups is the same in all turns.

    Only the first to use a copy waits for it.
    """
    committed = sum(group[-1].slot.order < reader.slot.order for group in groups)
    later = {
        buffer: (reader.slot.stage - writer.slot.stage) * len(groups) + committed - (number + 1)
        for number, group in enumerate(groups)
        for writer in group
        if writer.slot[:2] < reader.slot[:2]
        for buffer in writer.written & reader.used
        if buffer.scope == "shared"
        and not any(writer.slot[:2] < other.slot[:2] < reader.slot[:2] and buffer in other.used for other in work)
    }
    arrived = [widened.get(buffer, buffer) for buffer in sorted(later)]
    return (
        Call("wait", (const(min(later.values())),), tuple(load(its, [0] * len(its.shape)) for its in arrived))
        if later
        else NOTHING
    )


def _pipelined(loop: For) -> Stmt:
    buffers, work = _statements(loop)
    versions = _versions(loop, buffers, work)
    widened = {buffer: buffer._replace(shape=(count, *buffer.shape)) for buffer, count in versions.items() if count > 1}
    ordered = sorted(work, key=lambda each: each.slot.order)
    groups = _groups(ordered) if any(buffer.scope == "shared" for buffer in buffers) else []
    depth = max(each.slot.stage for each in work)
    turn, body = Var(loop.var.name, loop.var.extent + depth), []
    for each in ordered:
        iteration: Expr = turn - each.slot.stage
        statement = with_leading_index(each.statement, widened, lambda buffer: mod(loop.var, buffer.shape[0]))
        if is_asynchronous := any(each in group for group in groups):
            statement = Attr("asynchronous", each.slot.stage, statement)
        statement = seq([_wait(each, work, groups, widened), with_values(statement, {loop.var: iteration})])
        body.append(when(all_of([at_most(loop.start, iteration), below(iteration, loop.stop)]), statement))
        body += [Call("commit")] * (is_asynchronous and any(group[-1] is each for group in groups))
    cuts = [loop.start, loop.start + depth, maximum(loop.stop, loop.start + depth), loop.stop + depth]
    parts = []
    for name, start, stop in zip(_PARTS, cuts, cuts[1:], strict=False):
        unroll = loop.unroll if name == "body" else 1
        parts.append(Attr("part", name, For(turn, start, stop, seq(body), loop.kind, unroll)))
    return allocating((widened.get(buffer, buffer) for buffer in buffers), seq(parts))


def _visit(statement: Stmt) -> Stmt:
    statement = map_children(statement, _visit)
    return tidied(_pipelined(statement), Facts()) if isinstance(statement, For) and statement.pipelined else statement


def pipeline_loops(program: Program) -> Program:
    if not any(isinstance(each, For) and each.pipelined for each in statements(program.body)):
        return program
    return program.with_body(tidied(_visit(program.body), Facts()))
