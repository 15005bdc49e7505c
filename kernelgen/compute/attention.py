"""Recognizes attention among formulas, however it is cut into tensors: a sum of values, weighted by exponentials."""

import collections
import functools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelgen.compute.masks import FAINT, peeled, seen_if, with_index_conditions
from kernelgen.compute.operator import Formula
from kernelgen.expr.conditions import all_of, excess, in_range
from kernelgen.expr.dtypes import BOOL, HALVES
from kernelgen.expr.facts import NO_FACTS
from kernelgen.expr.nodes import (
    TRUE,
    ZERO,
    Buffer,
    Const,
    Expr,
    Load,
    Op,
    Var,
    axis_of,
    const,
    length_of,
    load,
    loads_in,
    stride_of,
    walk,
)
from kernelgen.expr.simplify import make, maximum, minimum, replace_loads, replaced, select, simplify, substitute

_MOST_COLUMNS = 512  # a wider sum is an ordinary product, whose results would not stay in the cache
_LIGHT, _LARGEST = 60, 2000  # nodes: of a mask that is computed anew for each score, and of any inlined formula


@dataclass(frozen=True)
class Attention:
    """The formula `head` is `result`, where `mixed` stands for the sum over `key` of exp(score - shift) * value.

    `total` stands for the same sum without the value. The shift is the row's largest score, or 0.
    """

    head: Formula
    query: Var | None  # the axis along which scores differ, and values do not
    column: Var  # the axis along which values differ, and scores do not
    key: Var
    score: Expr
    visible: Expr  # a condition on indices, without which a key has no weight
    is_shifted: bool
    value: Expr
    result: Expr
    mixed: Load
    total: Load
    products: dict[Load, Formula]  # the reductions that the score reads, and nothing else does
    members: frozenset[Buffer]  # the tensors that only serve it
    masks: frozenset[Buffer]  # those that the score computes anew, though others may read them


class _Term(NamedTuple):
    """exp(score - shift) times the other factors, where the conditions hold, and 0 elsewhere."""

    conditions: frozenset[Expr]
    score: Expr
    shift: Load | None
    is_guarded: bool  # whether the shift is finite in a row that sees no key
    others: tuple[Expr, ...]


@dataclass
class _Product:
    """A product taken apart, through the roundings and the choices of 0 within it."""

    key: Var
    factors: list[Expr] = field(default_factory=list)
    conditions: set[Expr] = field(default_factory=set)
    guards: dict[Expr, frozenset[Expr]] = field(default_factory=dict)  # of each factor: the conditions around it
    cleared: Expr | None = None  # a part that counts as 0 where it is NaN
    keeps_clearing: bool = False  # whether such a part stays one factor

    def _keep(self, factor: Expr, guards: frozenset[Expr]) -> None:
        self.factors.append(factor)
        self.guards[factor] = guards

    def add(self, node: Expr, guards: frozenset[Expr] = frozenset()) -> "_Product":
        match node:
            case _ if self.key not in node.variables:
                self._keep(node, guards)
            case Op("mul", (a, b)):
                self.add(a, guards).add(b, guards)
            case Op("div", (a, b)):
                self.add(a, guards)._keep(make("div", const(1, b.dtype), b), guards)
            case Op("select", (Op("ne", (a, b)), Const(0), inner)) if a is b is inner:
                if self.keeps_clearing:
                    self._keep(node, guards)
                else:
                    self.add(inner, guards).cleared = inner
            case _ if (inner := _unrounded(node)) is not node:
                self.add(inner, guards)
            case _ if (found := peeled(node, 0))[0]:
                self.conditions |= found[0]
                self.add(found[1], guards | found[0])
            case _:
                self._keep(node, guards)
        return self

    def guarded(self, factor: Expr) -> Expr:
        """Within those of its conditions that differ between keys."""
        guards = (each for each in self.guards[factor] if self.key in each.variables)
        return select(all_of(guards), factor, const(0, factor.dtype))


def _unrounded(node: Expr) -> Expr:
    match node:
        case Op("cast", (Op("cast", (inner,)) as narrow,)) if narrow.dtype in HALVES and inner.dtype == node.dtype:
            return inner
    return node


def _product(factors: Iterable[Expr]) -> Expr:
    return functools.reduce(lambda a, b: make("mul", a, b), factors)


def _moving(axes: Iterable[Var]) -> list[Var]:
    return [axis for axis in axes if axis.extent > 1]


def _size(expr: Expr) -> int:
    return sum(1 for _ in walk(expr))


def _shift_of(node: Expr) -> Load | None:
    """A row's largest score may be replaced by 0 where it is minus infinity."""
    match node := _unrounded(node):
        case Op("select", (Op("eq", (a, Const(bound))), Const(0), b)) if a is b and bound == -math.inf:
            return _shift_of(a)
    return node if isinstance(node, Load) else None


def _sees_a_key(visible: Expr, key: Var) -> bool:
    """Whether every row is shown to. The keys that are tried are the first, the last, and the ends of the condition."""
    ends = [key - over * (stride_of(over, key) or 0) for over in map(excess, walk(visible)) if over is not None]
    known = NO_FACTS.assuming(in_range(visible.variables | {key}))
    last = length_of(key) - 1
    tried = (minimum(maximum(end, 0), last) for end in ends if key not in end.variables)
    return any(simplify(substitute(visible, {key: at}), known) is TRUE for at in (ZERO, last, *tried))


def _only_divides(total: Load, result: Expr) -> bool:
    users = [node for node in walk(result) if total in node.children]
    return bool(users) and all(isinstance(node, Op) and node.name == "div" and node.args[1] is total for node in users)


def _without_shift(result: Expr, shift: Load, total: Load) -> Expr:
    """A row's largest score is minus infinity just where its total is 0, so a test of that needs no largest score."""
    lowest = const(-math.inf, total.dtype)
    stand_in = select(make("eq", total, const(0, total.dtype)), lowest, total)
    tests = (node for node in walk(result) if node.dtype == BOOL and set(node.children) == {shift, lowest})
    return replaced(result, {test: replaced(test, {shift: stand_in}) for test in tests})


class _Matcher:
    """Tries one sum, with one of its axes as the column."""

    def __init__(self, finder: "_Finder", head: Formula, key: Var, column: Var, query: Var | None) -> None:
        self._finder, self._head, self._key, self._column, self._query = finder, head, key, column, query
        self._inlined: dict[Load, Expr] = {}
        self._statistics: set[Buffer] = set()

    def _reduction(self, read: Load) -> Formula | None:
        formula = self._finder.formulas.get(read.buffer)
        return formula if formula and formula.is_reduction and read.buffers == {read.buffer} else None

    def _expanded(self, read: Load) -> Expr:
        """What lies between the reductions is inlined, and so is a mask that costs little."""
        formula, used = self._finder.formulas.get(read.buffer), read.variables
        if formula is None or formula.reducer or self._column in used or read in self._inlined:
            return self._inlined.get(read, read)
        body = replace_loads(
            substitute(formula.body, dict(zip(formula.axes, read.indices, strict=True))), self._expanded
        )
        reads = loads_in(body)
        is_light = _size(body) <= _LIGHT and all(each.buffers == {each.buffer} for each in reads)
        is_of_keys = self._key in used and self._query is not None and self._query not in used
        is_wanted = not reads or (not is_of_keys and (is_light or any(map(self._reduction, reads))))
        return self._inlined.setdefault(read, body if is_wanted and _size(body) <= _LARGEST else read)

    def _flat(self, expr: Expr) -> Expr:
        return with_index_conditions(replace_loads(expr, self._expanded))

    def _over_keys(self, read: Load, reducer: str) -> Expr | None:
        """The terms of a row's reduction over the keys."""
        if not (formula := self._reduction(read)) or formula.reducer != reducer or self._key in read.variables:
            return None
        depth = _moving(formula.reduce_axes)
        if len(depth) != 1 or length_of(depth[0]) is not length_of(self._key):
            return None
        return self._flat(
            substitute(formula.body, {**dict(zip(formula.axes, read.indices, strict=True)), depth[0]: self._key})
        )

    def _term(self, product: _Product) -> _Term | None:
        moving = [factor for factor in product.factors if self._key in factor.variables]
        if len(moving) != 1 or not isinstance(moving[0], Op) or moving[0].name != "exp":
            return None
        exponent, others = moving[0].args[0], tuple(each for each in product.factors if each is not moving[0])
        difference, scale = exponent, 1.0
        match exponent:
            case Op("mul", (Op("sub") as scaled, Const(factor))) if 0 < factor < math.inf:
                difference, scale = scaled, factor
        match difference:
            case Op("sub", (score, top)) if (shift := _shift_of(top)) and (terms := self._over_keys(shift, "max")):
                conditions, score = peeled(score, -math.inf)
                if peeled(terms, -math.inf) != (conditions | product.conditions, score):
                    return None
                self._statistics.add(shift.buffer)
                is_guarded = _unrounded(top) is not shift
                score = score if scale == 1 else make("mul", score, const(scale, score.dtype))
            case _:
                shift, is_guarded, (conditions, score) = None, True, peeled(exponent, -math.inf)
        return _Term(frozenset(conditions | product.conditions), score, shift, is_guarded, others)

    def _totals(self, expr: Expr, term: _Term) -> Iterator[Load]:
        for read in loads_in(expr):
            terms = self._over_keys(read, "add")
            if terms is not None and self._term(_Product(self._key).add(terms)) == term._replace(others=()):
                self._statistics.add(read.buffer)
                yield read

    def _visible(self, score: Expr, products: Collection[Load]) -> Expr:
        """A finite mask hides a key only beside a key that it leaves, whose score no other mask can lower."""
        faint = all_of(seen_if(score, FAINT))
        is_hiding = set(loads_in(score)) <= set(products) and _sees_a_key(faint, self._key)
        return faint if is_hiding else all_of(seen_if(score, -math.inf))

    def _may_leave_no_key(self, conditions: Iterable[Expr]) -> bool:
        of_keys = [each for each in conditions if self._key in each.variables]
        return bool(of_keys) and not _sees_a_key(all_of(of_keys), self._key)

    def _row_conditions(self, product: _Product) -> set[Expr]:
        """Those that clear a whole row of weights after the softmax, as `total > 0` does."""
        found = {each for each in product.conditions if self._key not in each.variables}
        is_after = any(self._reduction(read) for each in found for read in loads_in(each))
        return found if is_after or not found or not self._term(product) else set()

    def _weighted(self, product: _Product, term: _Term, mixed: Load, total: Load) -> Expr:
        """A row that sees no key has no terms, so a factor within the mask, such as 1 / total, cannot make it NaN."""
        zero = const(0, mixed.dtype)
        within = [each for each in term.others if self._may_leave_no_key(product.guards[each])]
        inner = select(make("eq", total, zero), zero, _product([mixed, *within])) if within else mixed
        return _product([inner, *(each for each in term.others if each not in within)])

    def match(
        self, summed: Formula, weights: Expr, value: Expr, conditions: set[Expr], read: Load | None
    ) -> Attention | None:
        """`read` is the head's read of the sum, if the head is its epilogue."""
        key, dtype = self._key, value.dtype
        product = _Product(key, conditions={self._flat(each) for each in conditions}).add(self._flat(weights))
        product.conditions -= (of_rows := self._row_conditions(product))
        if not (term := self._term(product)) or any(self._column in each.variables for each in product.conditions):
            return None
        mixed, total = (load(Buffer(name, dtype, (1,)), [0]) for name in ("mixed:", "total:"))
        result = select(all_of(of_rows), self._weighted(product, term, mixed, total), const(0, dtype))
        if product.cleared is not None:  # once they are divided by their total, all of a row's weights are NaN or none
            if not term.shift or not list(self._totals(product.cleared, term)):
                return None
            ratio = _product([total, *term.others])
            result = select(make("ne", ratio, ratio), const(0, dtype), result)
        result = replaced(self._flat(self._head.body), {read: result}) if read else result
        result = replaced(result, dict.fromkeys(self._totals(result, term), total))
        if not (term.is_guarded or _only_divides(total, result) or self._may_leave_no_key(product.conditions)):
            is_blind, nan = make("eq", total, const(0, dtype)), const(math.nan, dtype)  # minus infinity less itself
            result = replaced(result, {each: select(is_blind, nan, each) for each in (mixed, total)})
        result = _without_shift(result, term.shift, total) if term.shift else result
        score, hidden = term.score, const(-math.inf, dtype)
        for has_data in (True, False):
            score = select(all_of(each for each in term.conditions if bool(each.buffers) == has_data), score, hidden)
        wanted = {key, self._query or key}
        products = {
            each: its for each in loads_in(score) if wanted <= each.variables and (its := self._reduction(each))
        }
        inlined = {each.buffer: body for each, body in self._inlined.items() if body is not each}
        core = {*self._statistics, *(each.buffer for each in products)}
        members = {*core, *(buffer for buffer, body in inlined.items() if body.buffers & core), summed.buffer}
        members.discard(self._head.buffer)
        # The score may read the products, and nothing else may read what will not be stored.
        others = [replaced(score, {each: const(0, each.dtype) for each in products}), value, result]
        is_read = any(members & each.buffers for each in (*others, *(its.body for its in products.values())))
        if not products or is_read or not self._finder.are_private(members, self._head):
            return None
        return Attention(
            self._head, self._query, self._column, key, score, self._visible(score, products), term.shift is not None,
            value, result, mixed, total, products, frozenset(members), frozenset(inlined.keys() - members),
        )  # fmt: skip


class _Finder:
    def __init__(self, formulas: Sequence[Formula], kept: Collection[Buffer]) -> None:
        self.formulas, self._kept = {each.buffer: each for each in formulas}, kept
        self._readers = collections.defaultdict(list)
        for formula in formulas:
            for buffer in formula.body.buffers:
                self._readers[buffer].append(formula)

    def are_private(self, members: Collection[Buffer], head: Formula) -> bool:
        readers = (reader.buffer for buffer in members for reader in self._readers[buffer])
        return all(each not in self._kept for each in members) and set(readers) <= {*members, head.buffer}

    def _heads(self, summed: Formula) -> Iterator[tuple[Formula, Load | None]]:
        """The sum itself, and then an epilogue, which may be what divides it by the total."""
        yield summed, None
        for reader in self._readers[summed.buffer]:
            reads = [each for each in loads_in(reader.body) if each.buffer == summed.buffer]
            places = [at for at in reads[0].indices if at is not ZERO]
            if not reader.reducer and len(reads) == 1 and places == _moving(reader.axes):
                yield reader, reads[0]

    def _follows_an_exponential(self, expr: Expr, steps: int = 6) -> bool:
        """A quick test, since most sums are plain products."""
        producers = (self.formulas.get(buffer) for buffer in expr.buffers)
        return any(isinstance(node, Op) and node.name == "exp" for node in walk(expr)) or any(
            steps and its and not its.reducer and self._follows_an_exponential(its.body, steps - 1) for its in producers
        )

    def attention(self, summed: Formula) -> Attention | None:
        depth = _moving(summed.reduce_axes)
        if summed.reducer != "add" or len(depth) != 1 or not self._follows_an_exponential(summed.body):
            return None
        key = axis_of("key:", depth[0].extent, length_of(depth[0]))
        for head, read in self._heads(summed):
            places = dict(zip(summed.axes, read.indices, strict=True)) if read else {}
            product = _Product(key, keeps_clearing=True).add(substitute(summed.body, {**places, depth[0]: key}))
            for column in reversed(_moving(head.axes)):
                values = [each for each in product.factors if column in each.variables]
                weights = [product.guarded(each) for each in product.factors if column not in each.variables]
                if not values or not weights or column.extent > _MOST_COLUMNS:
                    continue
                value = _product(values)
                queries = [axis for axis in _moving(head.axes) if axis not in value.variables]
                matcher = _Matcher(self, head, key, column, queries[-1] if queries else None)
                if found := matcher.match(summed, _product(weights), value, product.conditions, read):
                    return found
        return None


def attentions(formulas: Sequence[Formula], kept: Collection[Buffer]) -> list[Attention]:
    """Those whose scores and weights nothing else needs. The `kept` tensors must be stored. No two share a formula."""
    finder, found, taken = _Finder(formulas, kept), [], set[Buffer]()
    for formula in formulas:
        if (its := finder.attention(formula)) and taken.isdisjoint(own := {*its.members, its.head.buffer}):
            found.append(its)
            taken |= own
    return found
