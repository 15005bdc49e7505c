"""A constrained space of configs, which is sampled, walked and searched without being listed."""

import contextlib
import functools
import itertools
import math
import random
import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from farm.records.candidate import Candidate, Config, Value
from farm.search.expression import Expression
from farm.search.sequences import ActionMask
from farm.search.solver import (
    Chooser,
    Domains,
    OutOfEffortError,
    ParameterGroup,
    holds,
    in_listed_order,
    independent_groups,
)

# In evaluations of a constraint, so that a seed gives the same search on any machine. About a second.
EFFORT = 400_000
_COUNTING_S = 0.03  # of CPU time, so that a busy machine gives the same answer
_REJECTIONS = 40
_OPTION_EFFORT = 300


class EmptySpaceError(ValueError):
    """No config meets the constraints, or none could be found."""


class Parameter:
    """A parameter's values, the default first."""

    def __init__(self, values: Sequence[Value]) -> None:
        self.values = tuple(values)
        self.ordered = not any(isinstance(value, str) for value in values)
        self._rank = {value: rank for rank, value in enumerate(sorted(values) if self.ordered else values)}

    def __contains__(self, value: Value) -> bool:
        return value in self._rank

    def listed(self, value: Value) -> Value:
        """The listed value that equals `value`, which may be of another type."""
        return self.values[self.values.index(value)]

    def place(self, number: float) -> float:
        """From 0 for the least value to 1 for the greatest, also for a number between two."""
        return float(np.interp(number, *self._scale))

    @functools.cached_property
    def _scale(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        return np.array(list(self._rank), float), np.linspace(0, 1, len(self._rank))

    def nearest(self, value: Value) -> Value:
        """For a value from another version of the spec. A string that is no longer listed becomes the default."""
        if self.ordered and isinstance(value, str):
            with contextlib.suppress(ValueError):  # earlier imports and specs have their floats as strings
                value = float(value) if math.isfinite(float(value)) else value
        if self.ordered and not isinstance(value, str):
            return list(self._rank)[round(self.place(value) * (len(self._rank) - 1))]
        return next((each for each in (value, str(value)) if each in self), self.values[0])

    def distance(self, a: Value, b: Value) -> int:
        """How many steps apart two values are. Strings have no order: any two are neighbours."""
        return abs(self._rank[a] - self._rank[b]) if self.ordered else int(a != b)

    def other(self, value: Value, generator: random.Random) -> Value:
        """Another value, more likely a near one."""
        others = [other for other in self.values if other != value]
        return generator.choices(others, [1 / self.distance(value, other) for other in others])[0]


class Space:
    """The configs of one shape on one device. `fixed` has the shape's variables and the device's limits."""

    has_default = True

    def __init__(
        self,
        parameters: Mapping[str, Sequence[Value]],
        constraints: Sequence[Expression] = (),
        fixed: Config | None = None,
    ) -> None:
        self.parameters = {name: Parameter(values) for name, values in parameters.items()}
        parts = [part for constraint in constraints for part in constraint.conjuncts()]
        for part in parts:
            if part.names.isdisjoint(parameters) and not holds(part, fixed or {}):
                raise EmptySpaceError(f"no config meets {part}")
        self._groups = independent_groups(parameters, parts, fixed or {})
        self._varying = [name for name, values in parameters.items() if len(values) > 1]
        self.listed_default = {name: values[0] for name, values in parameters.items()}
        # The first values or, where the constraints forbid those, the first config that they allow.
        self.default = self._in_order([self._first(group) for group in self._groups])

    @property
    def combinations(self) -> int:
        """How many configs there would be without the constraints."""
        return math.prod(len(parameter.values) for parameter in self.parameters.values())

    def __contains__(self, config: Config) -> bool:
        return (
            config.keys() == self.parameters.keys()
            and all(value in self.parameters[name] for name, value in config.items())
            and all(group.allows(config) for group in self._groups)
        )

    def __iter__(self) -> Iterator[dict[str, Value]]:
        """Every config once. Raises `OutOfEffortError` if the constraints hide the next one too well."""
        # Each group is solved once, as far as is needed, however often the product goes through it.
        streams = [itertools.tee(group.solutions(in_listed_order, EFFORT), 1)[0] for group in self._groups]

        def product(chosen: list[dict[str, Value]]) -> Iterator[dict[str, Value]]:
            if len(chosen) == len(streams):
                yield self._in_order(chosen)
                return
            streams[len(chosen)], stream = itertools.tee(streams[len(chosen)])
            for part in stream:
                yield from product([*chosen, part])

        return product([])

    def size(self, limit: int) -> int | None:
        """How many configs there are, or None if more than `limit`."""
        size = 1
        for group in sorted(self._groups, key=lambda group: len(group.constraints)):
            solutions = group.solutions(in_listed_order, EFFORT // 20)
            try:
                size *= sum(1 for _ in itertools.islice(solutions, limit // size + 1))
            except OutOfEffortError:
                return None
            if size > limit:
                return None
        return size

    def count(self) -> int | None:
        """How many configs are valid, or None if counting them takes more than a few tens of milliseconds."""
        count, deadline = 1, time.thread_time() + _COUNTING_S
        for group in self._groups:
            found = 0 if group.constraints else math.prod(map(len, group.domains.values()))
            try:
                for _ in group.solutions(in_listed_order, EFFORT // 40) if group.constraints else ():
                    found += 1
                    if time.thread_time() > deadline:
                        return None
            except OutOfEffortError:
                return None
            count *= found
        return count

    def why_invalid(self, config: Config) -> str | None:
        """Why a config is not in the space, or None if it is."""
        if config.keys() != self.parameters.keys():
            return f"the parameters are {', '.join(self.parameters)}"
        for name, parameter in self.parameters.items():
            if config[name] not in parameter.values:
                return f"the values of {name} are {list(parameter.values)!r:.200}"
        return None if config in self else "the constraints forbid it"

    def listing(self, limit: int, joint: bool) -> list[Candidate] | None:
        """Every candidate, or None if there are more than `limit`, or if that depends on the transforms that apply."""
        if joint or self.combinations > 100 * limit or self.size(limit) is None:
            return None
        return list(map(Candidate.of, self))

    def action_mask(
        self, config: Candidate, offered: Sequence[str], features: Mapping[str, float] | None = None
    ) -> ActionMask:
        return ActionMask(config, tuple(offered), features)

    def options(self, chosen: Config, name: str) -> list[Value]:
        """The values of one parameter with which `chosen` can be completed, or at least not be shown not to."""
        (group,) = (group for group in self._groups if name in group.domains)
        if not group.constraints:
            return list(group.domains[name])
        domains = {other: [chosen[other]] if other in chosen else values for other, values in group.domains.items()}
        return [value for value in domains[name] if group.may_be_met({**domains, name: [value]}, _OPTION_EFFORT)]

    def sample(self, generator: random.Random) -> dict[str, Value]:
        """A random config: uniform, unless the constraints are so tight that drawing blindly finds none."""
        return self._in_order([self._sample(group, generator) for group in self._groups])

    def repair(self, config: Config, generator: random.Random, keep: str | None = None) -> dict[str, Value]:
        """A valid config near `config`, if possible with the same value for the parameter `keep`."""

        def nearest_first(domains: Domains) -> tuple[str, Sequence[Value]]:
            name = keep if keep in domains else generator.choice(list(domains))
            assert name is not None
            distance = functools.partial(self.parameters[name].distance, config[name])
            return name, sorted(domains[name], key=lambda value: distance(value) + generator.random())

        return self._in_order(
            [
                {name: config[name] for name in group.domains}
                if group.allows(config)
                else self._solve(group, nearest_first, EFFORT // 100) or self._sample(group, generator)
                for group in self._groups
            ]
        )

    def adapted(self, config: Config, generator: random.Random) -> dict[str, Value]:
        """A valid config near one of another space, which may have other parameters and values."""
        near = {name: each.nearest(config.get(name, self.default[name])) for name, each in self.parameters.items()}
        return self.repair(near, generator)

    def neighbour(self, config: Config, generator: random.Random) -> dict[str, Value]:
        """`config` with one parameter changed, and any others that the constraints then need changed."""
        if not self._varying:
            return dict(config)
        name = generator.choice(self._varying)
        return self.repair({**config, name: self.parameters[name].other(config[name], generator)}, generator, name)

    def _in_order(self, parts: Sequence[Config]) -> dict[str, Value]:
        merged = {name: value for part in parts for name, value in part.items()}
        return {name: merged[name] for name in self.parameters}

    @staticmethod
    def _solve(group: ParameterGroup, choose: Chooser, effort: int) -> dict[str, Value] | None:
        with contextlib.suppress(OutOfEffortError):
            return next(group.solutions(choose, effort), None)
        return None

    def _draw(self, group: ParameterGroup, generator: random.Random, effort: int) -> dict[str, Value] | None:
        def at_random(domains: Domains) -> tuple[str, Sequence[Value]]:
            # The parameter with the fewest values left goes first: a dead end shows there soonest.
            name = min(domains, key=lambda name: len(domains[name]) / len(group.domains[name]) + generator.random() / 8)
            return name, generator.sample(domains[name], len(domains[name]))

        for _ in range(_REJECTIONS):
            drawn = {name: generator.choice(values) for name, values in group.domains.items()}
            if group.allows(drawn):
                return drawn
        # A bad early choice can cost any amount of backtracking, so start afresh often.
        allowance = 2000
        while effort > 0:
            if found := self._solve(group, at_random, allowance):
                return found
            effort, allowance = effort - allowance, allowance * 5 // 4
        return None

    def _sample(self, group: ParameterGroup, generator: random.Random) -> dict[str, Value]:
        return self._draw(group, generator, EFFORT // 10) or {name: self.default[name] for name in group.domains}

    def _first(self, group: ParameterGroup) -> dict[str, Value]:
        listed = {name: self.listed_default[name] for name in group.domains}
        if group.allows(listed):
            return listed
        blamed = " together with ".join(map(str, group.constraints[:8])) + " ..." * (len(group.constraints) > 8)
        try:
            if found := next(group.solutions(in_listed_order, EFFORT // 2), None):
                return found
        except OutOfEffortError:
            if found := self._draw(group, random.Random(0), EFFORT):
                return found
            raise EmptySpaceError(
                f"found no config that meets {blamed}; if there is one, list its values first"
            ) from None
        raise EmptySpaceError(f"no config meets {blamed}")
