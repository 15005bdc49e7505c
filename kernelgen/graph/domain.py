"""The sizes that a model accepts: a range for each symbolic dimension, less what its operators rule out."""

import bisect
import dataclasses
import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kernelgen.compute.evaluator import values_of
from kernelgen.expr.conditions import all_of, at_most, conjuncts, excess
from kernelgen.expr.facts import NO_FACTS
from kernelgen.expr.nodes import FALSE, TRUE, Expr, Op, Size, Var, const, stride_of, terms_of, walk
from kernelgen.expr.simplify import simplify, substitute
from kernelgen.graph.dims import dim, node_of, settled, values_in_range
from kernelgen.graph.nodes import ModelError

_NEIGHBOURS = 64


class Free(NamedTuple):
    """A symbolic dimension that no others decide. It is `size` times the step of its range, plus a remainder."""

    name: str
    size: Var
    range: range


def _variable(name: str, values: range) -> Expr:
    if len(values) == 1:
        return const(values[0])
    step = values.step
    size = Size(name if step == 1 else f"({name} // {step})", values[-1] // step + 1, values[0] // step)
    return size * step + values[0] % step


def _is_about(size: Var, name: str) -> bool:
    return size.name == name or size.name.startswith(f"({name} // ")


@dataclass(frozen=True)
class Domain:
    """Each symbolic dimension's size, and the conditions on them that a call must meet."""

    sizes: Mapping[str, int]  # a number or a `Dim`
    defaults: Collection[str] = ()  # the dimensions whose limits nobody chose
    conditions: tuple[Expr, ...] = ()

    @staticmethod
    def of(ranges: Mapping[str, range], defaults: Collection[str] = ()) -> "Domain":
        return Domain({name: dim(_variable(name, values)) for name, values in ranges.items()}, defaults)

    @property
    def free(self) -> list[Free]:
        found = []
        for name, node in ((name, node_of(size)) for name, size in self.sizes.items()):
            terms, (low, high) = terms_of(node)[0], NO_FACTS.bounds(node)
            for size, step in terms.items():
                if len(terms) == 1 and isinstance(size, Var) and _is_about(size, name):
                    found.append(Free(name, size, range(low, high + 1, step)))
        return found

    def narrowed(self, free: Free, values: range) -> "Domain":
        new, step = _variable(free.name, values), free.range.step
        terms, constant = terms_of(new - free.range[0] % step)
        return self._with(
            free.size, sum((term * (its // step) for term, its in terms.items()), const(constant // step))
        )

    def holds_at(self, point: Mapping[Var, int]) -> bool:
        return substitute(all_of(self.conditions), {size: const(at) for size, at in point.items()}) is TRUE

    def near(self, wanted: Iterable[int]) -> dict[Var, int]:
        """A point that it holds. Each free dimension is near the next of these sizes, or else near a part of that."""
        pairs = list(zip(self.free, wanted, strict=False))
        for halvings in range(12):
            starts = (
                min(bisect.bisect_left(free.range, size >> halvings), len(free.range) - 1) for free, size in pairs
            )
            choices = (free.range[at : at + _NEIGHBOURS] for (free, _), at in zip(pairs, starts, strict=True))
            for values in itertools.islice(itertools.product(*choices), _NEIGHBOURS**2):
                point = {free.size: at // free.range.step for (free, _), at in zip(pairs, values, strict=True)}
                if self.holds_at(point):
                    return point
        raise ModelError(f"no sizes were found at which {all_of(self.conditions)}; fix some of them with --dim")

    def _with(self, size: Var, value: Expr) -> "Domain":
        sizes = {name: dim(substitute(node_of(its), {size: value})) for name, its in self.sizes.items()}
        domain = Domain(sizes, self.defaults)
        return domain.meeting(*(substitute(each, {size: value}) for each in self.conditions))

    def meeting(self, *conditions: Expr) -> "Domain":
        """With these as they are, to be checked in each call."""
        every = all_of(map(settled, (*self.conditions, *conditions)))
        if every is FALSE:
            raise ModelError("its operators fit together at none of the sizes that --dim allows")
        return dataclasses.replace(self, conditions=conjuncts(every))

    def halved(self, sizes: Collection[Var]) -> "Domain | None":
        """With a lower limit for one of these that has a default one: a batch if there is one, or else the largest."""
        if not (able := [free for free in self.free if free.size in sizes and free.name in self.defaults]):
            return None
        free = max(able, key=lambda free: ("batch" in free.name.lower() and len(free.range) > 16, free.range[-1]))
        return self.narrowed(free, free.range[: (len(free.range) + 1) // 2])

    def refined(self, condition: Expr) -> "Domain | None":
        """One in which the shapes are simpler for it, if there is such."""
        if len(condition.variables) == 1:
            return self._of_one_size(condition)
        return self._eliminated(condition) or self._unclamped(condition) or self._tightened(condition)

    def _of_one_size(self, condition: Expr) -> "Domain | None":
        (free,) = (each for each in self.free if each.size in condition.variables)
        with np.errstate(all="ignore"):
            places = np.flatnonzero(values_of(condition, {free.size: values_in_range(free.size)}, {}))
        if not places.size:
            return self.meeting(FALSE)
        gaps = set(np.diff(places).tolist())
        values = free.range[places[0] : places[-1] + 1 : gaps.pop() if len(gaps) == 1 else 1]
        return self.narrowed(free, values) if values != free.range else None

    def _eliminated(self, condition: Expr) -> "Domain | None":
        """An equation gives one dimension in terms of the others. A total is written as the sum of its parts."""
        if not (isinstance(condition, Op) and condition.name == "eq"):
            return None
        zero, solutions = condition.args[0] - condition.args[1], []
        for free in reversed(self.free):
            if (sign := stride_of(zero, free.size)) in (1, -1):
                solutions.append((free, free.size - zero * (sign or 1)))
        if not solutions:
            return None
        free, value = min(
            solutions, key=lambda pair: (min(terms_of(pair[1])[0].values()) < 0, pair[0].name not in self.defaults)
        )
        low, high = NO_FACTS.bounds(free.size)
        limits = [at_most(0, value)] if free.name in self.defaults else [at_most(low, value), at_most(value, high)]
        return self._with(free.size, value).meeting(*limits)

    def _unclamped(self, condition: Expr) -> "Domain | None":
        """A slice of a table of positions is as long as the sequence only while it stays within the table."""
        known = NO_FACTS.assuming(all_of(self.conditions))
        for node in walk(condition):
            if (
                isinstance(node, Op)
                and node.name == "min"
                and [bool(its.variables) for its in node.args].count(True) == 1
            ):
                moving, limit = sorted(node.args, key=lambda its: not its.variables)[:2]
                if simplify(within := at_most(moving, limit), known) is within and within not in self.conditions:
                    return self.meeting(within)
        return None

    def _tightened(self, condition: Expr) -> "Domain | None":
        """A limit on a sum is one on each of its parts."""
        if (over := excess(condition)) is None:
            return None
        for free in self.free:
            if (factor := stride_of(over, free.size) or 0) > 0:
                high = -NO_FACTS.bounds(over - free.size * factor).low // factor
                if 0 < (count := high - NO_FACTS.bounds(free.size).low + 1) < len(free.range):
                    return self.narrowed(free, free.range[:count])
        return None
