"""Bound inference: which part of each stage is computed, from the consumers back to the producers."""

from collections.abc import Mapping, Sequence

from kernelgen.compute.operator import REDUCERS
from kernelgen.errors import ScheduleError
from kernelgen.expr.conditions import all_of, at_most, equal
from kernelgen.expr.dtypes import identity_of
from kernelgen.expr.facts import NO_FACTS
from kernelgen.expr.intervals import Interval, IntervalSet
from kernelgen.expr.nodes import TRUE, ZERO, Buffer, Expr, Op, Var, const
from kernelgen.expr.simplify import make, replaced, substitute
from kernelgen.expr.windows import Window, sometimes, union, window
from kernelgen.ir.statements import THREAD_AXES
from kernelgen.lower import legality
from kernelgen.lower.nest import THREADED, Dimension, Level, Nest
from kernelgen.lower.rolling import roll
from kernelgen.lower.scans import carry_of, scanning
from kernelgen.schedule.stage import Stage, without_implied
from kernelgen.schedule.state import State


def _outer_levels(stage: Stage, nests: Mapping[str, Nest], readers: Sequence[Nest]) -> tuple[Level, ...]:
    if stage.host is None:
        return ()
    host = nests.get(stage.host[0])
    outer = (*host.outer, *host.own[: host.stage.place_of(stage.host[1]) + 1]) if host else None
    for reader in readers:
        if outer is None or (*reader.outer, *reader.own)[: len(outer)] != outer:
            raise ScheduleError(
                f"{stage.name} is computed at the loop {stage.host[1]} of {stage.host[0]}, "
                f"but {reader.stage.name} reads it outside that loop"
            )
    return outer or ()


def _needed(
    stage: Stage, outer: tuple[Level, ...], scope: str, readers: Sequence[Nest]
) -> list[tuple[Window, Interval]]:
    """For each axis: what one iteration of the outer loops reads, and what all of them do."""
    tensor = stage.formula.buffer
    together = frozenset(level.var for level in outer if scope == "shared" and level.loop.kind in THREADED)
    reads = [
        (
            element,
            NO_FACTS if stage.is_whole else facts,
            together | {level.var for level in (*reader.outer, *reader.own)[len(outer) :]},
        )
        for reader in readers
        for element, facts in reader.reads
        if element.buffer == tensor
    ]
    needed = []
    for axis, size in enumerate(tensor.shape):
        ever = IntervalSet.of(facts.bounds(element.indices[axis]) for element, facts, _ in reads)
        hull = (ever & IntervalSet((Interval(0, size - 1),))).hull or Interval(0, 0)
        moving = union(list(dict.fromkeys(window(at.indices[axis], running, facts) for at, facts, running in reads)))
        needed.append((moving if moving and moving.size < hull.size else Window(const(hull.low), hull.size), hull))
    return needed


def _skipped_terms(stage: Stage, body: Expr) -> tuple[Expr, Expr]:
    """A term that is the reduction's identity need not be added: the condition for the others, and their value."""
    reducer = "add" if stage.formula.reducer == "online" else stage.formula.reducer
    match body:
        case Op("select", (condition, value, other)) if reducer in REDUCERS:
            if other is const(identity_of(reducer, body.dtype), body.dtype) and not condition.buffers:
                return condition, value
    return TRUE, body


def _meets_at(state: State, stage: Stage) -> int | None:
    def is_cooperative(guest: Stage) -> bool:
        return legality.scope_of(state, guest) == "shared" or _meets_at(state, guest) is not None

    places = [
        stage.place_of(guest.host[1]) for guest in state.guests(stage.name) if guest.host and is_cooperative(guest)
    ]
    if any(loop.reduces and loop.kind in THREAD_AXES for loop in stage.loops):
        places.append([loop.reduces for loop in stage.loops].index(True) - 1)
    places += [stage.place_of(loop) for loop in (stage.tensorized, stage.stores_tiles_at) if loop]
    return max(places, default=None)


def _block_threads(state: State, stage: Stage) -> set[str]:
    """The thread axes that anything in the stage's kernel binds."""
    while stage.host:
        stage = state[stage.host[0]]
    stack, axes = [stage], set()
    while stack:
        axes |= {loop.kind for loop in stack[-1].loops if loop.kind in THREAD_AXES}
        stack += state.guests(stack.pop().name)
    return axes


def _stored_lengths(stage: Stage, buffer: Buffer) -> tuple[Expr, ...]:
    """An intermediate tensor keeps the strides of its largest shape. Only its first dimension may get less memory."""
    tensor = stage.formula.buffer
    is_short = stage.host is None and buffer.shape == tensor.shape and tensor.actual_shape[0].variables
    return (tensor.lengths[0], *map(const, buffer.shape[1:])) if is_short else ()


def _nest(state: State, stage: Stage, nests: Mapping[str, Nest], readers: Sequence[Nest]) -> Nest:
    formula, scope = stage.formula, legality.scope_of(state, stage)
    outer = _outer_levels(stage, nests, readers)
    if stage.name in state.arguments or (stage.is_whole and not outer):
        needed = [(Window(ZERO, size), Interval(0, size - 1)) for size in formula.buffer.shape]
    else:
        needed = _needed(stage, outer, scope, readers)
    if formula.is_ordered:
        size = formula.ordered_axis.extent
        needed[formula.axes.index(formula.ordered_axis)] = Window(ZERO, size), Interval(0, size - 1)
    unfolded = stage.unfold(
        {axis: its.size for axis, (its, _) in zip(formula.axes, needed, strict=True)}, f"{stage.name}:"
    )
    own = tuple(Level(stage.name, loop, unfolded.loops[loop.name]) for loop in stage.loops)
    legality.check_loops(state, stage, outer, own)
    coordinates = tuple(its.start + unfolded.axes[axis] for axis, (its, _) in zip(formula.axes, needed, strict=True))
    values = {**unfolded.axes, **dict(zip(formula.axes, coordinates, strict=True))}
    guards = [unfolded.spatial_guard, stage.within_lengths(values, reduces=False)]
    in_tiles = frozenset(level.var for level in own if level.loop.kind in ("unrolled", "vector"))
    guards.append(sometimes(substitute(stage.domain, values), in_tiles))
    for at, (_, hull) in zip(coordinates, needed, strict=True):
        guards += [at_most(hull.low, at), at_most(at, hull.high)]
    dimensions, stored_at = tuple(Dimension(*its) for its, _ in needed), len(outer)
    if stage.rolls:
        dimensions, stored_at, is_new = roll(needed, coordinates, outer, nests)
        guards.append(is_new)
    # Of the threads that would all store the same element, the first does. An axis's size is not known yet.
    idle = _block_threads(state, stage) - {loop.kind for loop in stage.loops} if scope != "local" else set()
    first = [unsized_thread(axis) for axis in sorted(idle)]
    counted, body = _skipped_terms(stage, substitute(formula.body, values))
    along = scanning(stage, own, unfolded.axes, not state.on_gpu) if formula.reducer == "scan" else ()
    if formula.reducer == "scan":  # as a load, so that an index which holds it counts as data
        initial, carry = substitute(formula.ordering.args[0], values), carry_of(stage, own, along)
        carried = replaced(formula.body, {formula.ordering: carry})
        body = make("carried", substitute(carried, values), initial)
    shape = [dimension.size for dimension in dimensions]
    shape[-1] += stage.row_padding
    buffer = formula.buffer._replace(shape=tuple(shape), scope=scope, is_swizzled=stage.is_swizzled)
    if stage.name not in state.arguments:
        buffer = buffer._replace(lengths=_stored_lengths(stage, buffer))
    legality.check_buffer(buffer)
    return Nest(
        stage,
        outer,
        own,
        coordinates,
        body,
        without_implied(all_of([*guards, *(equal(thread, 0) for thread in first)])),
        without_implied(all_of([unfolded.reduce_guard, stage.within_lengths(values, reduces=True), counted])),
        buffer,
        dimensions,
        stored_at,
        _meets_at(state, stage) if state.on_gpu else None,
        frozenset([*first, *(level.var for level in (*outer, *own) if level.loop.kind in THREADED)]),
        tuple(along),
    )


def unsized_thread(axis: str) -> Var:
    return Var(f"any {axis}", 1024)


def infer(state: State) -> dict[str, Nest]:
    """Producers first. A stage that nothing reads is left out."""
    nests: dict[str, Nest] = {}
    for stage in reversed(state.stages.values()):
        readers = [nest for nest in nests.values() if stage.formula.buffer in nest.body.buffers]
        if readers or stage.name in state.arguments:
            nests[stage.name] = _nest(state, stage, nests, readers)
    return dict(reversed(nests.items()))
