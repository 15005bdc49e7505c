"""A formula with its loops, and all that the steps so far have decided about it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kernelgen.compute.operator import REDUCERS, Formula
from kernelgen.errors import ScheduleError
from kernelgen.expr.conditions import all_of, below, conjuncts, excess, in_range
from kernelgen.expr.division import floordiv, mod, recombined
from kernelgen.expr.dtypes import INDEX, identity_of
from kernelgen.expr.facts import NO_FACTS
from kernelgen.expr.nodes import TRUE, ZERO, Bounded, Buffer, Expr, Op, Var, axis_of, const, length_of, sizes_in
from kernelgen.expr.simplify import simplify, substitute
from kernelgen.ir.statements import Slot


@dataclass(frozen=True)
class Loop:
    """One loop of a stage, with the marks that the schedule gave it."""

    name: str
    reduces: bool = False
    kind: str = "serial"  # as in the IR
    unroll: int = 1
    partitioned: bool = False
    slots: tuple[Slot, ...] = ()  # if it is pipelined
    prefetched: tuple[tuple[Buffer, int, bool], ...] = ()  # inputs, each with `ahead` and `of_reads`
    ring: int = 0  # slots, if a producer warpgroup fills the tiles that are computed at it
    alternates: bool = False  # between two warpgroups

    @property
    def is_plain(self) -> bool:
        return self == Loop(self.name, self.reduces)


class Split(NamedTuple):
    """The record that one loop was split into two."""

    whole: str
    outer: str
    inner: str
    factor: int | None
    parts: int | None


class Fuse(NamedTuple):
    """The record that two loops were fused into one."""

    outer: str
    inner: str
    whole: str


class Unfolded(NamedTuple):
    """A stage's axes in terms of its loops."""

    loops: dict[str, Var]
    axes: dict[Var, Expr]
    spatial_guard: Expr  # false in the iterations that a split adds
    reduce_guard: Expr


def without_implied(guard: Expr) -> Expr:
    """An index that is below a run-time length is below the most that the length can be."""
    parts = conjuncts(guard)
    if not (moving := [part for part in parts if sizes_in(part)]):
        return guard
    known = NO_FACTS.assuming(all_of(moving))
    return all_of(part for part in parts if part in moving or simplify(part, known) is not TRUE)


def data_limits(body: Expr, reducer: str | None) -> list[Expr]:
    """Of a reduction whose extent comes from data: the indices that are at most 0 wherever a term counts."""
    match body:
        case Op("select", (test, term, other)) if reducer in REDUCERS and other is const(
            identity_of(reducer, body.dtype), body.dtype
        ):
            overs = (excess(part) for part in conjuncts(test) if part.buffers)
            return [*(over for over in overs if over is not None), *data_limits(term, reducer)]
    return []


@dataclass(frozen=True)
class Stage:
    """One formula with its loops and its place, as a stage in TVM's schedules."""

    formula: Formula
    loops: tuple[Loop, ...]
    relations: tuple[Split | Fuse, ...] = ()
    host: tuple[str, str] | None = None  # the stage and the loop at which it is computed
    scope: str | None = None  # None: whichever suits where it is computed
    rolls: bool = False
    row_padding: int = 0
    is_whole: bool = False
    domain: Expr = TRUE  # where this condition on its axes fails, no result depends on it, so it may be skipped
    is_swizzled: bool = False
    tensorized: str | None = None  # the loop within which it runs on tensor cores
    by_warpgroups: bool = False  # whether that is by wgmma
    is_tensor_copy: bool = False
    stores_tiles_at: str | None = None  # a loop
    cluster: str | None = None  # the axis along which its blocks form one
    reduces_by: str | None = None  # across threads

    @classmethod
    def of(cls, formula: Formula, scope: str | None = None) -> "Stage":
        axes = sorted(formula.axes, key=lambda axis: formula.reducer == "rank" and axis is formula.ordered_axis)
        loops = (*(Loop(axis.name) for axis in axes), *(Loop(axis.name, True) for axis in formula.reduce_axes))
        return cls(formula, loops, scope=scope)

    @property
    def name(self) -> str:
        return self.formula.buffer.name

    @property
    def names(self) -> set[str]:
        """Of all loops that it has or had."""
        return {loop.name for loop in self.loops} | {name for each in self.relations for name in each[:3]}

    def place_of(self, loop: str) -> int:
        names = [each.name for each in self.loops]
        if loop not in names:
            raise ScheduleError(f"{self.name} has no loop {loop!r}; its loops are {', '.join(names)}")
        return names.index(loop)

    def loop(self, name: str) -> Loop:
        return self.loops[self.place_of(name)]

    def with_loop(self, loop: Loop) -> "Stage":
        return dataclasses.replace(self, loops=tuple(loop if each.name == loop.name else each for each in self.loops))

    def relations_of(self, reduces: bool) -> tuple[Split | Fuse, ...]:
        names = {axis.name for axis in (self.formula.reduce_axes if reduces else self.formula.axes)}
        for relation in self.relations:
            names |= set(relation[:3]) if relation[0] in names else set()
        return tuple(relation for relation in self.relations if relation[0] in names)

    def extents(self, sizes: Mapping[Var, int] | None = None) -> dict[str, int]:
        """Of all loops that it has or had, where only `sizes` of its axes are computed."""
        axes = (*self.formula.axes, *self.formula.reduce_axes)
        found = {axis.name: (sizes or {}).get(axis, axis.extent) for axis in axes}
        for each in self.relations:
            if isinstance(each, Fuse):
                found[each.whole] = found[each.outer] * found[each.inner]
            else:
                found[each.inner] = each.factor or -(-found[each.whole] // (each.parts or 1))
                found[each.outer] = each.parts or -(-found[each.whole] // found[each.inner])
        return found

    def lengths(self) -> dict[str, Expr]:
        """Of all loops that it has or had: after how many iterations the run-time sizes leave each nothing to do."""
        extents = self.extents()
        found = {axis.name: length_of(axis) for axis in (*self.formula.axes, *self.formula.reduce_axes)}
        for each in self.relations:
            inner = extents[each.inner]
            if isinstance(each, Fuse):
                found[each.whole] = (found[each.outer] - 1) * inner + found[each.inner]
            else:
                is_moving = bool(found[each.whole].variables)
                outer = floordiv(found[each.whole] + inner - 1, inner) if is_moving else const(extents[each.outer])
                found[each.outer], found[each.inner] = outer, const(inner)
        return found

    def within_lengths(self, values: Mapping[Var, Expr], reduces: bool) -> Expr:
        """That these values of its spatial axes, or of its reduction axes, are below their run-time lengths."""
        axes = self.formula.reduce_axes if reduces else self.formula.axes
        return all_of(below(values[axis], axis.length) for axis in axes if isinstance(axis, Bounded))

    def as_axes(self) -> Unfolded:
        """For its loops to become a formula's axes. The guards leave out what the lengths of those say."""
        plain, lengths = self.unfold(), self.lengths()
        loops = {name: axis_of(name, var.extent, lengths[name]) for name, var in plain.loops.items()}
        moved: dict[Var, Expr] = {plain.loops[name]: var for name, var in loops.items() if isinstance(var, Bounded)}
        axes = {axis: substitute(value, moved) for axis, value in plain.axes.items()}
        known, guards = NO_FACTS.assuming(in_range(loops.values())), []
        for reduces, guard in enumerate((plain.spatial_guard, plain.reduce_guard)):
            guard = all_of([substitute(guard, moved), self.within_lengths(axes, bool(reduces))])
            guards.append(simplify(without_implied(guard), known))
        return Unfolded(loops, axes, *guards)

    def unfold(self, sizes: Mapping[Var, int] | None = None, prefix: str = "") -> Unfolded:
        extents = self.extents(sizes)
        loops = {loop.name: Var(prefix + loop.name, extents[loop.name]) for loop in self.loops}
        values: dict[str, Expr] = {name: var if var.extent > 1 else ZERO for name, var in loops.items()}
        guards: list[Expr] = []
        for reduces in (False, True):
            parts = []
            for each in reversed(self.relations_of(reduces)):
                inner = extents[each.inner]
                if isinstance(each, Fuse):
                    whole = values[each.whole]
                    values[each.outer], values[each.inner] = floordiv(whole, inner), mod(whole, inner)
                else:
                    values[each.whole] = recombined(values[each.outer] * inner + values[each.inner], NO_FACTS)
                    if extents[each.outer] * inner != extents[each.whole]:
                        parts.append(below(values[each.whole], extents[each.whole]))
            guards.append(all_of(parts))
        axes = {axis: values[axis.name] for axis in (*self.formula.axes, *self.formula.reduce_axes)}
        return Unfolded(loops, axes, *guards)

    def fold(self, indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
        """The iteration of its spatial loops that computes an element."""
        extents, values = self.extents(), {axis.name: at for axis, at in zip(self.formula.axes, indices, strict=True)}
        for each in self.relations_of(reduces=False):
            inner = extents[each.inner]
            if isinstance(each, Fuse):
                values[each.whole] = recombined(values[each.outer] * inner + values[each.inner], NO_FACTS)
            elif self.is_whole and values[each.whole].variables:
                # Not simplified, since a reader's loops may run past the ends of its axes, into the padding.
                for name, part in ((each.outer, "floordiv"), (each.inner, "mod")):
                    values[name] = Op(part, (values[each.whole], const(inner)), INDEX)
            else:
                whole = values[each.whole]
                values[each.outer], values[each.inner] = floordiv(whole, inner), mod(whole, inner)
        return tuple(values[loop.name] for loop in self.loops if not loop.reduces)
