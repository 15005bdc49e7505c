"""Backtracking over a group of parameters that constraints tie together."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from farm.records.candidate import Config, Value
from farm.search.bounds import ANYTHING, Interval, may_hold
from farm.search.expression import Expression, UndefinedError

Domains = Mapping[str, Sequence[Value]]
# Given the values that are left for the open parameters: which to set next, and its values in the order to try.
Chooser = Callable[[Domains], tuple[str, Sequence[Value]]]

_BOUNDS_COST = 5  # in evaluations of a constraint


class OutOfEffortError(Exception):
    """The search neither found a config nor showed that there is none."""


def holds(constraint: Expression, names: Config) -> bool:
    try:
        return bool(constraint(names))
    except UndefinedError:
        return False


def interval_of(values: Sequence[Value]) -> Interval:
    numbers = [value for value in values if not isinstance(value, str)]
    return (min(numbers), max(numbers)) if len(numbers) == len(values) else ANYTHING


def in_listed_order(domains: Domains) -> tuple[str, Sequence[Value]]:
    return next(iter(domains.items()))


class ParameterGroup:
    """Some parameters and all the constraints on them. `fixed` has the shape and the device's limits."""

    def __init__(self, domains: Domains, constraints: Sequence[Expression], fixed: Config) -> None:
        self.domains, self.constraints, self._fixed = domains, constraints, fixed
        self._watching = {name: [each for each in constraints if name in each.names] for name in domains}

    def allows(self, config: Config) -> bool:
        if not self.constraints:
            return True
        names = {**self._fixed, **config}
        return all(holds(constraint, names) for constraint in self.constraints)

    def may_be_met(self, domains: Domains, effort: int) -> bool:
        """False only if the constraints are shown to allow nothing within these narrower domains."""
        # Those that are settled go first, so that the constraints strike out the others' values early.
        settled_first = dict(sorted(domains.items(), key=lambda entry: len(entry[1])))
        try:
            solutions = ParameterGroup(settled_first, self.constraints, self._fixed).solutions(in_listed_order, effort)
            return next(solutions, None) is not None
        except OutOfEffortError:
            return True

    def solutions(self, choose: Chooser, effort: int) -> Iterator[dict[str, Value]]:
        """Every valid assignment, once. It may spend `effort` constraint evaluations on finding each."""
        names = dict(self._fixed)
        ranges = {name: interval_of([value]) for name, value in names.items()}
        ranges |= {name: interval_of(values) for name, values in self.domains.items()}
        spent = 0

        def narrow(
            constraints: Sequence[Expression], domains: dict[str, Sequence[Value]], ranges: dict[str, Interval]
        ) -> bool:
            """Strike out the values that can no longer be taken. False if that leaves no solution."""
            nonlocal spent
            for constraint in constraints:
                unset = [name for name in constraint.names if name in domains]
                if len(unset) == 1:
                    (last,) = unset
                    spent += len(domains[last])
                    kept = [value for value in domains[last] if holds(constraint, {**names, last: value})]
                    if not kept:
                        return False
                    domains[last], ranges[last] = kept, interval_of(kept)
                elif unset:  # with none unset, it held when its last parameter was narrowed
                    spent += _BOUNDS_COST + len(constraint.names)
                    if not may_hold(constraint.tree, ranges):
                        return False
            return True

        def extend(domains: Domains, ranges: dict[str, Interval]) -> Iterator[dict[str, Value]]:
            nonlocal spent
            if not domains:
                spent = 0
                yield {name: names[name] for name in self.domains}
                return
            name, values = choose(domains)
            for value in values:
                if (spent := spent + 1) > effort:
                    raise OutOfEffortError
                names[name] = value
                rest = {other: domain for other, domain in domains.items() if other != name}
                narrowed = {**ranges, name: interval_of([value])}
                if narrow(self._watching[name], rest, narrowed):
                    yield from extend(rest, narrowed)

        domains = dict(self.domains)
        if narrow(self.constraints, domains, ranges):
            yield from extend(domains, ranges)


def independent_groups(domains: Domains, constraints: Sequence[Expression], fixed: Config) -> list[ParameterGroup]:
    """Split the parameters into groups that no constraint links, each in the spec's order."""
    linked = {name: {name} for name in domains}
    for constraint in constraints:
        together = set().union(*(linked[name] for name in constraint.names if name in domains))
        linked |= dict.fromkeys(together, together)
    return [
        ParameterGroup(
            {name: values for name, values in domains.items() if name in members},
            [constraint for constraint in constraints if constraint.names & members],
            fixed,
        )
        for members in dict.fromkeys(map(frozenset, linked.values()))
    ]
