"""The transform sequences that are open to one config."""

import itertools
import random
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from farm.records.candidate import Candidate
from ptxopt.actions import GROUP_OF, MAX_STEPS, STOP, TRANSFORMS, allowed_after, canonical

Sequence = tuple[str, ...]


@dataclass(frozen=True)
class ActionMask:
    """A config with the transforms that apply to it. Until a worker has compiled it, any may."""

    config: Candidate
    offered: tuple[str, ...] = TRANSFORMS
    features: Mapping[str, float] | None = field(default=None, compare=False)  # of the config's PTX

    def candidate(self, wished: Iterable[str]) -> Candidate:
        """With as much of `wished` as is offered and keeps the rules."""
        sequence: list[str] = []
        for name in wished:
            sequence += [name] if name in allowed_after(sequence, self.offered) else []
        return Candidate(self.config.values, canonical(sequence))

    def __iter__(self) -> Iterator[Candidate]:
        """Every one, the shortest first."""
        groups = [list(names) for _, names in itertools.groupby(self.offered, GROUP_OF.get)]
        for length in range(min(len(groups), MAX_STEPS) + 1):
            for chosen in itertools.combinations(groups, length):
                for names in itertools.product(*chosen):
                    yield from dict.fromkeys(map(self.candidate, itertools.permutations(names)))

    def steps_after(self, begun: Sequence) -> list[str]:
        return [*allowed_after(begun, self.offered), STOP]

    def sample(self, generator: random.Random) -> Candidate:
        sequence: list[str] = []
        # Short ones are likelier: most transforms do little, and a short sequence shows which did what.
        while (options := allowed_after(sequence, self.offered)) and generator.random() < 0.65:
            group = generator.choice(list(dict.fromkeys(GROUP_OF[name] for name in options)))
            sequence.append(generator.choice([name for name in options if GROUP_OF[name] == group]))
        return self.candidate(sequence)

    def free_near(self, wished: Sequence, taken: Container[Candidate], generator: random.Random) -> Candidate | None:
        """`wished` if that is free, or else a free one a few changes away."""
        candidate = start = self.candidate(wished)
        for attempt in range(40 if self.offered else 0):
            if candidate not in taken:
                break
            sequence = list((candidate if attempt % 4 and attempt > 12 else start).transforms)
            name = generator.choice(self.offered)
            others = [other for other in sequence if GROUP_OF[other] != GROUP_OF[name]]
            if name not in sequence:
                others.insert(generator.randint(0, len(others)), name)
            candidate = self.candidate(others)
        return None if candidate in taken else candidate
