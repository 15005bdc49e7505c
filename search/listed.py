"""A space that is given as a list of its candidates, as in a recorded table."""

import random
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from farm.records.candidate import Candidate, Config, Value
from farm.search import sequences
from farm.search.sequences import ActionMask
from farm.search.space import Space
from ptxopt.actions import STOP, TRANSFORMS


def _order(value: Value) -> tuple[bool, Value]:
    return isinstance(value, str), value


@dataclass(frozen=True)
class ListedActionMask(ActionMask):
    """An action mask that allows only the listed sequences."""

    listed: tuple[sequences.Sequence, ...] = ((),)

    def candidate(self, wished: Iterable[str]) -> Candidate:
        return self._nearest(tuple(wished), self)

    def __iter__(self) -> Iterator[Candidate]:
        return (Candidate(self.config.values, sequence) for sequence in self.listed)

    def steps_after(self, begun: sequences.Sequence) -> list[str]:
        ended = ((*sequence, STOP) for sequence in self.listed if sequence[: len(begun)] == begun)
        return list(dict.fromkeys(sequence[len(begun)] for sequence in ended))

    def sample(self, generator: random.Random) -> Candidate:
        return Candidate(self.config.values, generator.choice(self.listed))

    def free_near(
        self, wished: sequences.Sequence, taken: Container[Candidate], generator: random.Random
    ) -> Candidate | None:
        free = [candidate for candidate in self if candidate not in taken]
        return self._nearest(wished, generator.sample(free, len(free))) if free else None

    @staticmethod
    def _nearest(wished: sequences.Sequence, among: Iterable[Candidate]) -> Candidate:
        return min(among, key=lambda each: (len({*wished} ^ {*each.transforms}), each.transforms != wished))


class ListedSpace(Space):
    """A space of listed candidates. The list's order is dropped, since it might give away their times."""

    has_default = False

    def __init__(self, names: Sequence[str], candidates: Iterable[Candidate]) -> None:
        listed: dict[tuple[tuple[str, Value], ...], set[sequences.Sequence]] = {}
        for candidate in candidates:
            listed.setdefault(candidate.values, set()).add(candidate.transforms)
        at = {name: index for index, name in enumerate(sorted(names))}
        super().__init__({name: sorted({config[at[name]][1] for config in listed}, key=_order) for name in names})
        self._ranks = {
            name: {value: rank for rank, value in enumerate(parameter.values)}
            for name, parameter in self.parameters.items()
        }
        self._configs = sorted(listed, key=lambda config: [_order(config[at[name]][1]) for name in names])
        self._sequences = {config: tuple(sorted(its, key=lambda s: (len(s), s))) for config, its in listed.items()}
        self._columns = {
            name: np.array([ranks[config[at[name]][1]] for config in self._configs], np.int32)
            for name, ranks in self._ranks.items()
        }
        self.default = self.listed_default = self._config(0)
        self.has_sequences = any(its != ((),) for its in self._sequences.values())

    def __contains__(self, config: Config) -> bool:
        return tuple(sorted(config.items())) in self._sequences

    def __iter__(self) -> Iterator[dict[str, Value]]:
        return map(self._config, range(len(self._configs)))

    def size(self, limit: int) -> int | None:
        return len(self._configs) if len(self._configs) <= limit else None

    def count(self) -> int:
        return len(self._configs)

    def listing(self, limit: int, joint: bool) -> list[Candidate] | None:
        if sum(map(len, self._sequences.values())) > limit:
            return None
        return [Candidate(config, sequence) for config in self._configs for sequence in self._sequences[config]]

    def action_mask(
        self, config: Candidate, offered: Sequence[str], features: Mapping[str, float] | None = None
    ) -> ListedActionMask:
        listed = self._sequences[config.values]
        used = {name for sequence in listed for name in sequence}
        return ListedActionMask(config, tuple(name for name in TRANSFORMS if name in used), features, listed)

    def sample(self, generator: random.Random) -> dict[str, Value]:
        return self._config(generator.randrange(len(self._configs)))

    def repair(self, config: Config, generator: random.Random, keep: str | None = None) -> dict[str, Value]:
        if config in self:
            return dict(config)
        distance = np.zeros(len(self._configs), np.int32)
        for name, parameter in self.parameters.items():
            steps = np.array([parameter.distance(config[name], value) for value in parameter.values], np.int32)
            distance += (np.minimum(steps, 1) << 20 if name == keep else steps)[self._columns[name]]
        return self._config(generator.choice(np.flatnonzero(distance == distance.min()).tolist()))

    def options(self, chosen: Config, name: str) -> list[Value]:
        rows = np.arange(len(self._configs))
        for other, value in chosen.items():
            if len(self._ranks[other]) > 1:
                rows = rows[self._columns[other][rows] == self._ranks[other][value]]
        values = self.parameters[name].values
        return [values[rank] for rank in np.flatnonzero(np.bincount(self._columns[name][rows]))]

    def _config(self, row: int) -> dict[str, Value]:
        return self._in_order([dict(self._configs[row])])


class ConfigList(ListedSpace):
    """A user's list of configs. The first is the default, and each may take any transforms."""

    has_default = True

    def __init__(self, configs: Sequence[Config]) -> None:
        super().__init__(list(configs[0]), map(Candidate.of, configs))
        self.default = self.listed_default = dict(configs[0])

    def listing(self, limit: int, joint: bool) -> list[Candidate] | None:
        return None if joint else super().listing(limit, joint)

    action_mask = Space.action_mask  # type: ignore[assignment]
