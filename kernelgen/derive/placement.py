"""Which producers are inlined, which are computed within their consumer's loops, and which on their own."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from kernelgen.compute.operator import Formula
from kernelgen.derive.knobs import Knobs, evened
from kernelgen.derive.structure import (
    cost,
    dense_tail,
    is_contraction,
    moving,
    names,
    reads_per_element,
    runs_along_depth,
    volume,
)
from kernelgen.expr.dtypes import INDEX
from kernelgen.expr.nodes import Expr, Load, Op, Var, loads_in, walk
from kernelgen.expr.simplify import replace_loads, substitute
from kernelgen.schedule.loops import fuse, reorder, split
from kernelgen.schedule.stage import Stage
from kernelgen.schedule.state import State
from kernelgen.schedule.steps import Recorder
from kernelgen.schedule.storage import compute_inline, layout, rfactor

_LARGEST_BODY = 1500  # nodes, after inlining
CHEAP = 3  # instructions that are better repeated than stored


def _reads_of(state: State, name: str) -> list[Load]:
    bodies = (reader.formula.body for reader in state.readers(name))
    return [each for body in bodies for each in loads_in(body) if each.buffer.name == name]


def can_inline(state: State, name: str) -> bool:
    if (formula := state[name].formula).reducer or name in state.arguments or state[name].scope == "global":
        return False
    if state[name].host or state.guests(name):
        return False
    around = len(list(walk(*(reader.formula.body for reader in state.readers(name)))))
    return len(_reads_of(state, name)) * len(list(walk(formula.body))) + around <= _LARGEST_BODY


def inline_producers(do: Recorder, knobs: Knobs) -> set[str]:
    """Returns the stages that are to stay on their own."""
    state, apart = do.state, set()
    for name in reversed(list(state.stages)):
        if not can_inline(state, name):
            continue
        body, times = state[name].formula.body, reads_per_element(state, name)
        is_casting = all(node.name == "cast" for node in walk(body) if isinstance(node, Op) and node.dtype != INDEX)
        overlaps = any(
            at.variables and not isinstance(at, Var) for each in _reads_of(state, name) for at in each.indices
        )
        if times <= 1 or is_casting:
            where = "inline"
        elif any(is_contraction(reader.formula) for reader in state.readers(name)):
            continue  # the contraction's rule knows which operand it packs anyway
        elif times > 64 and cost(body) > 1:
            continue
        else:
            is_light = cost(body) <= CHEAP and cost(body) * (times - 1) <= 3 * CHEAP and len(loads_in(body)) <= 2
            where = knobs.of(name).choose(
                "AT", "inline" if is_light else "tile", ("inline", "tile", *["root"] * overlaps)
            )
        if where == "inline":
            do(compute_inline, name)
        elif where == "root":
            apart.add(name)
    return apart


def share_out_reductions(do: Recorder, knobs: Knobs, deep: tuple[int, int], wide: tuple[int, int]) -> set[str]:
    """A long reduction to fewer elements than there are workers is done in parts. Returns the stages of those.

    The pairs give the workers and the least share of one, for reductions that run along their depth and for the others.
    """
    made = set()
    for name, stage in list(do.state.stages.items()):
        formula, depth = stage.formula, moving(stage.formula.reduce_axes)
        workers, least = deep if runs_along_depth(formula) else wide
        most = min(workers // volume(formula.axes), volume(depth) // least)
        if most < 2 or is_contraction(formula) or not formula.is_reduction or stage.host:
            continue
        run = depth if dense_tail(formula.body, depth) == depth else depth[:1]
        if (
            parts := min(volume(run), knobs.of(name).choose("PARTS", most, [max(1, most // 4), most // 2, 2 * most]))
        ) > 1:
            do(reorder, name, *names(axis for axis in formula.reduce_axes if axis not in depth), *names(depth))
            share, _ = do(
                split,
                name,
                do(fuse, name, *names(run)),
                evened(volume(run), -(-volume(run) // parts) + 63, 64)
                if volume(run) > 256 * parts
                else -(-volume(run) // parts),
            )
            made.add(part := do(rfactor, name, share))
            do(reorder, part, share, *names(formula.axes))
            do(layout, part)
    return made


class Follows(NamedTuple):
    """How a stage's axes move with its group's head."""

    axes: Mapping[Var, Var]  # for each of its axes that moves with one of the head's, that one
    depth: int  # how many of the head's first axes it moves with, so that within their loops it repeats no work
    overlaps: bool  # whether neighbouring elements of the head need some of the same elements of it


def _follows(stage: Stage, readers: list[tuple[Stage, Follows]], head_axes: list[Var]) -> Follows:
    formula = stage.formula
    reads = [
        (each, its)
        for reader, its in readers
        for each in loads_in(reader.formula.body)
        if each.buffer == formula.buffer
    ]
    axes, overlaps = {}, any(its.overlaps for _, its in readers)
    for at, axis in enumerate(formula.axes):
        leaders = {
            frozenset(its.axes[var] for var in each.indices[at].variables if var in its.axes) for each, its in reads
        }
        is_orderly = not any(
            isinstance(node, Op) and node.name not in ("floordiv", "min", "max")
            for each, _ in reads
            for node in walk(each.indices[at])
        )
        if len(leaders) == 1 and len(leader := leaders.pop()) == 1 and is_orderly:
            (axes[axis],) = leader
            overlaps |= any(not isinstance(each.indices[at], Var) for each, _ in reads)
    depth = next((at for at, axis in enumerate(head_axes) if axis not in axes.values()), len(head_axes))
    return Follows(axes, min(depth, *(its.depth for _, its in readers)), overlaps)


def group_of(state: State, head: str, apart: Collection[str]) -> dict[str, Follows]:
    """The head, and then the stages that can be computed within its loops, each before those that it reads."""
    axes = moving(state[head].formula.axes)
    group = {head: Follows({axis: axis for axis in axes}, len(axes), False)}
    for name, stage in reversed(state.stages.items()):
        readers = state.readers(name) if name not in state.arguments and name not in apart else []
        if readers and all(reader.name in group for reader in readers) and not is_contraction(stage.formula):
            follows = _follows(stage, [(reader, group[reader.name]) for reader in readers], axes)
            if follows.depth or (not axes and not moving(stage.formula.axes)):
                group[name] = follows
    return group


def _cheap_producers(state: State, stage: str) -> list[Formula]:
    read = (
        state[buffer.name].formula
        for buffer in sorted(state[stage].formula.body.buffers)
        if buffer.name not in state.arguments
    )
    return [
        its
        for its in read
        if can_inline(state, its.buffer.name) and cost(its.body) <= CHEAP and len(state.readers(its.buffer.name)) == 1
    ]


def with_cheap_producers(state: State, stage: str) -> Formula:
    """Its formula as it would be with those inlined."""
    cheap = {its.buffer: its for its in _cheap_producers(state, stage)}

    def inlined(element: Load) -> Expr:
        its = cheap.get(element.buffer)
        return substitute(its.body, dict(zip(its.axes, element.indices, strict=True))) if its else element

    return dataclasses.replace(state[stage].formula, body=replace_loads(state[stage].formula.body, inlined))


def inline_operands(do: Recorder, stage: str, along: Var | None) -> None:
    """Cheap producers cost nothing more in an operand that is packed anyway: those that use this axis, or all."""
    for its in _cheap_producers(do.state, stage):
        reads = [each for each in loads_in(do.state[stage].formula.body) if each.buffer == its.buffer]
        if along is None or all(along in each.variables for each in reads):
            do(compute_inline, its.buffer.name)


class Loops(NamedTuple):
    """The names of a stage's spatial loops, by their role."""

    others: list[str]
    rows: list[str]  # one loop, or none
    columns: str


def fused_loops(do: Recorder, stage: str, places: Sequence[Sequence[int]]) -> Loops:
    """`places` has those of the rows and of the columns among the stage's moving axes."""
    axes = do.state[stage].formula.axes
    rows, columns = ([moving(axes)[at] for at in its] for its in places)
    others = names(axis for axis in axes if axis not in (*rows, *columns))
    do(reorder, stage, *others, *names(rows), *names(columns))
    return Loops(others, [do(fuse, stage, *names(rows))] if rows else [], do(fuse, stage, *names(columns)))
