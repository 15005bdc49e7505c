"""What one search has found out about the transforms that apply to its configs."""

from collections.abc import Mapping, Sequence

from farm.records.candidate import Candidate
from farm.search.sequences import ActionMask
from farm.search.space import Space
from ptxopt.actions import TRANSFORMS


class ActionMasks:
    """The action mask of each config in a search: which PTX transforms apply to the config."""

    def __init__(self, space: Space) -> None:
        self._space, self._known = space, dict[Candidate, ActionMask]()
        self._seen: tuple[str, ...] = ()
        self._features: Mapping[str, float] | None = None

    def __contains__(self, config: Candidate) -> bool:
        return config in self._known

    def __getitem__(self, config: Candidate) -> ActionMask:
        """A config that has not been compiled is taken to be like those that have."""
        return self._known.get(config) or self._space.action_mask(config, self._seen or TRANSFORMS, self._features)

    def learn(self, config: Candidate, offered: Sequence[str], features: Mapping[str, float] | None) -> ActionMask:
        self._seen = tuple(name for name in TRANSFORMS if name in offered or name in self._seen)
        self._features = features or self._features
        self._known[config] = self._space.action_mask(config, offered, features)
        return self._known[config]
