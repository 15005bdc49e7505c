"""The candidates that the process scores: all of a small space, and of a large one a part that follows the search."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from farm.records.candidate import Candidate
from farm.search.strategies import Setting
from farm.search.surrogate.encoding import Array, Points
from ptxopt.actions import GROUP_OF

_LISTED = 20_000  # the largest space that is scored whole
_KEPT = 2500  # of a larger one, from fit to fit
_NEIGHBOURS, _REPAIRED = 120, 6  # of one candidate


class Pool:
    def __init__(self, setting: Setting, describe: Callable[[Sequence[Candidate]], Points]) -> None:
        self._setting, self._describe = setting, describe
        listing = setting.space.listing(_LISTED, setting.joint)
        self.is_whole = listing is not None
        self._varying = {name: each.values for name, each in setting.space.parameters.items() if len(each.values) > 1}
        members = listing or [Candidate.of(setting.space.default)]
        self._reset(members, describe(members), np.zeros(len(members), np.float32))

    def _reset(self, members: list[Candidate], points: Points, closed: Array) -> None:
        self.members, self.points, self.closed = members, points, closed
        self._numbers = {candidate: number for number, candidate in enumerate(members)}
        self._explored: set[Candidate] = set()

    def admit(self, candidates: Sequence[Candidate]) -> list[int]:
        """Their numbers. Those that are no members yet join."""
        if new := [candidate for candidate in dict.fromkeys(candidates) if candidate not in self._numbers]:
            self._numbers |= {candidate: len(self.members) + at for at, candidate in enumerate(new)}
            self.members, self.points = self.members + new, self.points + self._describe(new)
            self.closed = np.concatenate([self.closed, np.zeros(len(new), np.float32)])
        return [self._numbers[candidate] for candidate in candidates]

    def close(self, candidates: Iterable[Candidate]) -> None:
        self.closed[[self._numbers[candidate] for candidate in candidates if candidate in self._numbers]] = math.inf

    def closed_beyond(self, centre: Candidate) -> Array:
        """As `closed`, and closed to all that is more than one change away from `centre`."""
        closed, config = np.full_like(self.closed, math.inf), centre.config
        changed = ({**config, name: value} for name, values in self._varying.items() for value in values)
        near = (self._numbers.get(Candidate.of(each, centre.transforms)) for each in changed)
        numbers = [number for number in near if number is not None]
        closed[numbers] = self.closed[numbers]
        return closed

    def best(self, promise: Array) -> Candidate | None:
        """The most promising member that may be proposed."""
        setting = self._setting
        while promise[number := int(promise.argmax())] > -math.inf:
            member = self.members[number]
            applies = not setting.joint or setting.action_masks[member.plain].candidate(member.transforms) == member
            if applies and member not in setting.taken:
                return member
            promise[number], self.closed[number] = -math.inf, math.inf
        return None

    def thin(self, promise: Array) -> None:
        """Drop the least promising. The others get new numbers."""
        if not self.is_whole and len(self.members) > _KEPT:
            kept = np.argsort(-promise, kind="stable")[:_KEPT]
            self._reset([self.members[number] for number in kept], self.points[kept], self.closed[kept])

    def explore(self, around: Iterable[Candidate], strangers: Iterable[Candidate] = ()) -> bool:
        """Admit the neighbours of some candidates, and some others. Returns whether any was new."""
        size, centres = len(self.members), [each for each in dict.fromkeys(around) if each not in self._explored]
        self._explored.update(centres)
        found = [*strangers, *(neighbour for centre in centres for neighbour in self._neighbours(centre))]
        self.admit([candidate for candidate in found if candidate not in self._setting.taken])
        return len(self.members) > size

    def _neighbours(self, centre: Candidate) -> Iterator[Candidate]:
        space, generator, action_masks = self._setting.space, self._setting.generator, self._setting.action_masks
        config, sequence = centre.config, centre.transforms
        changes = [(name, value) for name, values in self._varying.items() for value in values if value != config[name]]
        changed = [{**config, name: value} for name, value in generator.sample(changes, min(len(changes), _NEIGHBOURS))]
        # Where the constraints tie parameters together, no one of them can change alone.
        repaired = [space.neighbour(config, generator) for _ in range(_REPAIRED)]
        for other in map(Candidate.of, [*(each for each in changed if each in space), *repaired]):
            yield action_masks[other].candidate(sequence) if self._setting.joint else other
        if self._setting.joint:
            action_mask = action_masks[centre.plain]
            for name in action_mask.offered:
                others = [other for other in sequence if GROUP_OF[other] != GROUP_OF[name]]
                yield from map(action_mask.candidate, ([name, *others], [*others, name], others))
