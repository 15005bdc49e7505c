"""The candidates that the process scores: all of a small space, and of a large one a part that follows the search."""

import math
import random
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

import numpy as np

from farm.records.candidate import Candidate
from farm.search.action_masks import ActionMasks
from farm.search.space import Space
from farm.search.surrogate.encoding import Array, Points
from ptxopt.actions import GROUP_OF

_LISTED = 20_000  # the largest space that is scored whole
_KEPT = 2500  # of a larger one, from fit to fit
_NEIGHBOURS, _REPAIRED = 120, 6  # of one candidate


class CandidatePool:
    """The candidates over which expected improvement is maximized."""

    def __init__(
        self,
        space: Space,
        generator: random.Random,
        taken: Container[Candidate],
        action_masks: ActionMasks | None,
        describe: Callable[[Sequence[Candidate]], Points],
    ) -> None:
        """`action_masks` is None unless transforms are searched too."""
        self._space, self._generator, self._taken = space, generator, taken
        self._action_masks, self._describe = action_masks, describe
        listing = space.listing(_LISTED, action_masks is not None)
        self.is_whole = listing is not None
        self._varying = {name: each.values for name, each in space.parameters.items() if len(each.values) > 1}
        members = listing or [Candidate.of(space.default)]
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

    def best(self, improvement: Array) -> Candidate | None:
        """The most promising member that may be proposed."""
        while improvement[number := int(improvement.argmax())] > -math.inf:
            if member := self.if_free(number):
                return member
            improvement[number] = -math.inf
        return None

    def if_free(self, number: int) -> Candidate | None:
        """That member, if it may be proposed. If not, it is closed."""
        member, masks = self.members[number], self._action_masks
        applies = masks is None or masks[member.plain].candidate(member.transforms) == member
        if applies and member not in self._taken:
            return member
        self.closed[number] = math.inf
        return None

    def thin(self, improvement: Array) -> None:
        """Drop the least promising. The others get new numbers."""
        if not self.is_whole and len(self.members) > _KEPT:
            kept = np.argsort(-improvement, kind="stable")[:_KEPT]
            self._reset([self.members[number] for number in kept], self.points[kept], self.closed[kept])

    def explore(self, around: Iterable[Candidate], others: Iterable[Candidate] = ()) -> bool:
        """Admit the neighbours of some candidates, and some others. Returns whether any was new."""
        size, centres = len(self.members), [each for each in dict.fromkeys(around) if each not in self._explored]
        self._explored.update(centres)
        found = [*others, *(neighbour for centre in centres for neighbour in self._neighbours(centre))]
        self.admit([candidate for candidate in found if candidate not in self._taken])
        return len(self.members) > size

    def _neighbours(self, centre: Candidate) -> Iterator[Candidate]:
        space, generator, action_masks = self._space, self._generator, self._action_masks
        config, sequence = centre.config, centre.transforms
        changes = [(name, value) for name, values in self._varying.items() for value in values if value != config[name]]
        changed = [{**config, name: value} for name, value in generator.sample(changes, min(len(changes), _NEIGHBOURS))]
        # Where the constraints tie parameters together, no one of them can change alone.
        repaired = [space.neighbour(config, generator) for _ in range(_REPAIRED)]
        for other in map(Candidate.of, [*(each for each in changed if each in space), *repaired]):
            yield action_masks[other].candidate(sequence) if action_masks is not None else other
        if action_masks is not None:
            action_mask = action_masks[centre.plain]
            for name in action_mask.offered:
                others = [other for other in sequence if GROUP_OF[other] != GROUP_OF[name]]
                yield from map(action_mask.candidate, ([name, *others], [*others, name], others))
