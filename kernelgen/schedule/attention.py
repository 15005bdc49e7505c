"""The step that computes attention a block of keys at a time, with an online softmax, so that no row is ever stored."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from kernelgen.compute.attention import Attention, attentions
from kernelgen.compute.masks import hardened, seen_if
from kernelgen.compute.operator import Formula, unused
from kernelgen.errors import ScheduleError
from kernelgen.expr.conditions import all_of, below, negation
from kernelgen.expr.division import floordiv, mod
from kernelgen.expr.dtypes import size_of
from kernelgen.expr.lengths import axis_for
from kernelgen.expr.nodes import TRUE, ZERO, Const, Expr, Load, Op, Var, buffer_over, const, length_of, load, walk
from kernelgen.expr.simplify import cast, kept_in_bounds, make, minimum, replaced, select, substitute
from kernelgen.expr.windows import sometimes
from kernelgen.machine import Cpu
from kernelgen.schedule.stage import Stage
from kernelgen.schedule.state import State

_MOST_IN_A_BLOCK = 4096


def attentions_in(state: State) -> list[Attention]:
    return attentions([stage.formula for stage in state.stages.values()], state.arguments.values())


def _at(axis: Var) -> Expr:
    return axis if axis.extent > 1 else ZERO


def _undivided(score: Expr) -> Expr:
    """A division by a constant becomes a multiplication."""
    for node in walk(score):
        match node:
            case Op("div", (inner, Const(divisor))) if 1e-30 < abs(divisor) < 1e30:
                return _undivided(replaced(score, {node: make("mul", inner, const(1 / divisor, node.dtype))}))
    return score


def _unscaled(term: Expr) -> tuple[Expr, float]:
    """A product without its constant factors, and those."""
    match term:
        case Op("mul", (inner, Const(factor))) | Op("mul", (Const(factor), inner)) if 1e-6 < abs(factor) < 1e6:
            rest, more = _unscaled(inner)
            return rest, factor * more
        case Op("mul", (a, b)):
            (a, first), (b, second) = _unscaled(a), _unscaled(b)
            return make("mul", a, b), first * second
    return term, 1


class _Blocks:
    """Adds the stages for one size of block. Each has the axes of the batch, the two blocks, and then its own."""

    def __init__(self, state: State, attention: Attention, prefix: str, sizes: tuple[int, int], is_used: Expr) -> None:
        hard = hardened(attention.score, attention.products) if sizes[0] > 1 and not state.on_gpu else None
        visible = all_of(seen_if(hard, -math.inf)) if hard else TRUE
        self._may_average = attention.is_shifted and attention.visible is TRUE and visible is not TRUE
        if hard and self._may_average:
            attention = dataclasses.replace(attention, score=hard, visible=visible)
        self._state, self._attention, self._prefix, self._queries = state, attention, prefix, sizes[0]
        self._is_in_use = is_used
        query, key = attention.query or Var("query:", 1), attention.key
        self._batch = [axis for axis in attention.head.axes if axis not in (query, attention.column)]
        self._names = [axis.name for axis in self._batch]
        self._query_block, self._key_block = (
            self._axis(name, floordiv(length_of(axis) + size - 1, size))
            for name, axis, size in zip(("queries", "keys"), (query, key), sizes, strict=True)
        )
        self._query, self._key = (
            self._axis(name, const(size)) for name, size in zip(("query", "key"), sizes, strict=True)
        )
        self._places = {
            query: _at(self._query_block) * sizes[0] + _at(self._query),
            key: _at(self._key_block) * sizes[1] + _at(self._key),
        }
        self._is_used = all_of([is_used, below(self._places[query], length_of(query))])
        visible = sometimes(substitute(attention.visible, self._places), frozenset([self._query]))
        self._is_seen = all_of([visible, below(self._places[key], length_of(key))])
        self.made: dict[str, str] = {}

    def _axis(self, name: str, length: Expr) -> Var:
        self._names.append(unused(name, self._names))
        return axis_for(self._names[-1], length)

    def _add(
        self, role: str, own: Sequence[Var], body: Expr, reducer: str | None = None, over: Sequence[Var] = ()
    ) -> Load:
        blocks = [self._query_block, *[self._key_block] * (self._key_block not in over)]
        axes = (*self._batch, *blocks, *own, self._query)
        domain = all_of([self._is_used, self._is_seen if self._key in own else TRUE])
        return self._stage(role, axes, body, reducer, over, domain)

    def _stage(
        self, role: str, axes: tuple[Var, ...], body: Expr, reducer: str | None, over: Sequence[Var], domain: Expr
    ) -> Load:
        buffer = buffer_over(self._state.new_name(f"{self._prefix}.{role}"), body.dtype, axes)
        formula = Formula(buffer, axes, kept_in_bounds(body), reducer, tuple(over))
        stage = Stage(formula, Stage.of(formula).loops, is_whole=True, domain=domain)
        self.made[role] = self._state.insert(stage, before=self._attention.head.buffer.name)
        return load(buffer, map(_at, axes))

    def _product(self, number: int, read: Load, formula: Formula) -> Expr:
        """Past the last key it repeats that one, which takes no test in the innermost loop."""
        key = self._attention.key
        places = self._places | {key: minimum(self._places[key], length_of(key) - 1)}
        depth = {axis: self._axis("depth", length_of(axis)) for axis in formula.reduce_axes}
        indices = {axis: substitute(at, places) for axis, at in zip(formula.axes, read.indices, strict=True)}
        body = substitute(formula.body, {**indices, **depth})
        body, scale = _unscaled(body) if formula.reducer == "add" else (body, 1)
        product = self._add(f"products{number or ''}", [self._key], body, formula.reducer, list(depth.values()))
        return product if scale == 1 else make("mul", product, const(scale, product.dtype))

    def _averaged(self, mixed: Expr, total: Expr) -> tuple[Expr, Expr]:
        """Under a finite mask, a row that sees no key weighs all keys alike, also those that are skipped."""
        attention = self._attention
        key = self._axis("key", length_of(attention.key))
        values = substitute(attention.value, {attention.key: key})
        every = self._stage("values", (*self._batch, attention.column), values, "add", [key], self._is_in_use)
        is_blind = make("eq", total, const(0, total.dtype))
        return select(is_blind, every, mixed), select(is_blind, cast(length_of(key), total.dtype), total)

    def _weights(self, scores: Load) -> tuple[Load, Load | None]:
        """With the block's largest scores, by which they are shifted."""
        if not self._attention.is_shifted:
            return self._add("weights", [self._key], make("exp", scores)), None
        dtype, limits = scores.dtype, np.finfo(scores.dtype)
        top = self._add("top", [], select(self._is_seen, scores, const(-math.inf, dtype)), "max", [self._key])
        exponent = make("sub", scores, make("max", const(limits.min, dtype), top))
        return self._add("weights", [self._key], make("exp_of_negative", exponent)), top

    def result(self) -> Expr:
        """The head's. The total is the sum of one more column, of ones."""
        attention, machine = self._attention, self._state.machine
        products = {read: self._product(at, read, its) for at, (read, its) in enumerate(attention.products.items())}
        stand_ins: dict[Expr, Expr] = {
            read: load(read.buffer._replace(shape=(1,), lengths=()), [0]) for read in products
        }
        score = substitute(_undivided(replaced(attention.score, stand_ins)), self._places)
        scores = self._add(
            "scores", [self._key], replaced(score, {stand_ins[read]: products[read] for read in products})
        )
        weights, top = self._weights(scores)
        dtype, zero = scores.dtype, const(0, scores.dtype)
        lanes = machine.vector_bytes // size_of(dtype) if isinstance(machine, Cpu) and self._queries == 1 else 1
        column = self._axis("column", const((attention.column.extent // lanes + 1) * lanes))
        value = substitute(attention.value, self._places | {attention.column: column})
        value = select(below(column, length_of(attention.column)), value, const(1, dtype))
        part = self._add("part", [column], select(self._is_seen, make("mul", weights, value), zero), "add", [self._key])
        term = part if top is None else make("rescaled", part, top)
        has_keys = sometimes(self._is_seen, frozenset([self._key]))
        sums = self._add(
            "sums", [column], select(has_keys, term, zero), "add" if top is None else "online", [self._key_block]
        )
        at = _at(attention.query) if attention.query else ZERO
        place = {self._query_block: floordiv(at, self._queries), self._query: mod(at, self._queries)}
        mixed, total = (
            substitute(sums, place | {column: each}) for each in (attention.column, const(column.extent - 1))
        )
        if self._may_average:
            mixed, total = self._averaged(mixed, total)
        return replaced(attention.result, {attention.mixed: mixed, attention.total: total})


def online_softmax(
    state: State, stage: str, queries: int, keys: int, singly_below: int | None = None
) -> list[dict[str, str]]:
    """Replace the attention that ends in a stage by stages for blocks of so many queries and keys.

    With fewer queries than `singly_below` at run time, a second set of stages takes them one at a time. Returns the
    stages of each set by their roles.
    """
    head = state[stage].formula
    if not (attention := next((each for each in attentions_in(state) if each.head is head), None)):
        raise ScheduleError(f"{stage} is not the end of an attention whose scores and weights nothing else reads")
    if not all(0 < size <= _MOST_IN_A_BLOCK for size in (queries, keys)):
        raise ScheduleError(f"a block must have from 1 to {_MOST_IN_A_BLOCK} queries and keys")
    changed = [stage, *(buffer.name for buffer in attention.members | attention.masks)]
    if any(state[name] != Stage.of(state[name].formula) or state.guests(name) for name in changed):
        raise ScheduleError("its stages are scheduled already; make this the first step")
    is_few = below(length_of(attention.query) if attention.query else const(1), singly_below or 0)
    sets = [_Blocks(state, attention, stage, (queries, keys), negation(is_few) if singly_below else TRUE)]
    body = sets[0].result()
    if singly_below:
        sets.append(_Blocks(state, attention, f"{stage}.single", (1, keys), is_few))
        body = select(is_few, sets[1].result(), body)
    state.put(Stage.of(Formula(head.buffer, head.axes, body)))
    for name in reversed([name for name in state.stages if name in changed[1:]]):
        if name not in state.arguments and not state.readers(name):
            del state.stages[name]
    return [each.made for each in sets]
