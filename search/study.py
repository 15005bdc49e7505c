"""One search of one space: whatever the strategy, the default goes first and nothing is proposed twice.

Where transforms are searched too, asking has two steps, since which of them apply depends on the config's
PTX. `ask` gives a config with the sequence that the strategy would like. Once a worker has compiled that
config, `settle` gives the candidate.
"""

import collections
import contextlib
import random
from collections.abc import Iterator, Mapping, Sequence

from farm.records.candidate import Candidate, Observation, assignments
from farm.records.errors import FarmError
from farm.search.action_masks import ActionMasks
from farm.search.solver import OutOfEffortError
from farm.search.space import Space
from farm.search.strategies import Knowledge, Setting, Strategy, StrategyError, resolve, strategy_name
from farm.search.strategies.grid import GridSearch
from farm.search.strategies.random import RandomSearch

_STARTS = 3


def _starts(setting: Setting) -> list[Candidate]:
    """The likeliest starting points, as near as the space has them."""
    space, found = setting.space, dict[Candidate, None]()
    for config in setting.knowledge.starting_points[: 10 * _STARTS]:
        if len(found) < _STARTS and not config.keys().isdisjoint(space.parameters):
            found.setdefault(Candidate.of(space.adapted(config, setting.generator)))
    return list(found)


class _Taken(set[Candidate]):
    def __init__(self) -> None:
        super().__init__()
        self.spent: set[Candidate] = set()  # configs that have no sequence left

    def __contains__(self, candidate: object) -> bool:
        return super().__contains__(candidate) or (isinstance(candidate, Candidate) and candidate.plain in self.spent)


class Study:
    """The ask-and-tell search of one space by one strategy, which is a built-in's name or a `Strategy`."""

    def __init__(
        self,
        space: Space,
        strategy: str | Strategy,
        seed: int,
        trials: int | None = None,
        joint: bool = False,
        knowledge: Knowledge | None = None,
    ) -> None:
        self._first = [Candidate.of(space.default)] if space.has_default else []
        self.gave_up = False  # whether configs may be left that the constraints hide too well
        self._joint, self._taken = joint, _Taken()
        self._name, self._is_built_in = strategy_name(strategy), isinstance(strategy, str)
        self._setting = setting = Setting(
            space, random.Random(seed), self._taken, trials, joint, ActionMasks(space), knowledge or Knowledge()
        )
        with self._reporting("start"):
            self._strategy = resolve(strategy).for_task(setting)
        self._in_order = isinstance(self._strategy, GridSearch)
        # A strategy with nothing to offer does not end the search: only the grid knows that nothing is left.
        self._fallbacks = [] if self._in_order else [RandomSearch().for_task(setting), GridSearch().for_task(setting)]
        self._starts = [] if self._in_order else _starts(setting)
        self._proposals: list[Candidate] = []  # the rest of the strategy's last batch
        self._unsettled: set[Candidate] = set()
        self._revisits: collections.OrderedDict[Candidate, None] = collections.OrderedDict()
        self._walks: dict[Candidate, Iterator[Candidate]] = {}

    def ask(self) -> Candidate | None:
        """A new candidate, or None when the space has run out."""
        return self._ask(1)

    def ask_batch(self, count: int) -> list[Candidate]:
        """So many new candidates, or all that are left."""
        batch: list[Candidate] = []
        while len(batch) < count and (candidate := self._ask(count - len(batch))):
            batch.append(candidate)
        return batch

    def _ask(self, wanted: int) -> Candidate | None:
        self._first = [each for each in self._first if each not in self._taken]
        start = next((each for each in self._starts if each not in self._taken), None)
        candidate = self._first.pop(0) if self._first else start or self._propose(wanted)
        self._starts = [each for each in self._starts if each != candidate]
        if candidate is None:
            return self._revisit()
        self._unsettled |= {candidate} if self._joint and candidate not in self._taken else set()
        self._take(candidate)
        return candidate

    def suggest(self, candidate: Candidate) -> None:
        """Have a candidate of the space go before the strategy's."""
        self._first.append(candidate)

    def keep(self, wish: Candidate) -> None:
        """Settle a wish that has no transforms as it is, without waiting to hear which apply."""
        self._unsettled.discard(wish)

    def settle(
        self, wish: Candidate, offered: Sequence[str], features: Mapping[str, float] | None = None
    ) -> Candidate | None:
        """What to try for a wish from `ask`. None if its config has no new sequence of those `offered`."""
        action_mask = self._setting.action_masks.learn(wish.plain, offered, features)
        is_held = wish in self._unsettled and action_mask.candidate(wish.transforms) == wish
        self._unsettled.discard(wish)
        with self._reporting("sequence"):
            chosen = self._strategy.sequence(wish, action_mask)
        if is_held and chosen == wish:
            return wish
        if is_held:
            self._give_back(wish)
        candidate = (
            None if self._in_order else action_mask.free_near(chosen.transforms, self._taken, self._setting.generator)
        )
        if candidate is None:
            walk = self._walks.setdefault(action_mask.config, iter(action_mask))
            candidate = next((each for each in walk if each not in self._taken), None)
        if candidate is None or not action_mask.offered:
            self._taken.spent.add(action_mask.config)
            self._revisits.pop(action_mask.config, None)
        if candidate is not None:
            self._take(candidate)
            self._setting.advised.update([candidate] * (chosen in self._setting.advised))
        return candidate

    def policy_of(self, candidate: Candidate) -> str | None:
        """The name of the policy that chose it, if one did."""
        policy = self._setting.knowledge.policy
        return policy.name if policy and candidate in self._setting.advised else None

    def tell(self, observation: Observation) -> None:
        """Give a result for a candidate of the space, asked for or not."""
        self._take(observation.candidate)
        with self._reporting("tell"):
            self._strategy.tell(observation)

    def _take(self, candidate: Candidate) -> None:
        self._taken.add(candidate)
        if self._joint and candidate.plain not in self._taken.spent:
            self._revisits.setdefault(candidate.plain)

    def _give_back(self, wish: Candidate) -> None:
        self._taken.discard(wish)
        self._taken.spent.discard(wish.plain)
        self._walks.pop(wish.plain, None)  # it may have gone past

    def _revisit(self) -> Candidate | None:
        """Once every config has been tried, each in turn, for another sequence."""
        if config := next(iter(self._revisits), None):
            self._revisits.move_to_end(config)
        return config

    def _propose(self, wanted: int) -> Candidate | None:
        for propose in (lambda: self._checked_proposal(wanted), *(fallback.propose for fallback in self._fallbacks)):
            try:
                if (candidate := propose()) is not None:
                    return candidate
            except OutOfEffortError:
                self.gave_up = True
        return None

    def _checked_proposal(self, wanted: int) -> Candidate | None:
        with self._reporting("propose"):
            self._proposals = self._proposals or list(self._strategy.propose_batch(wanted))
        if not self._proposals:
            return None
        proposal = self._proposals.pop(0)
        space, blamed = self._setting.space, f"the strategy {self._name!r} proposed"
        if not isinstance(proposal, Candidate):
            raise StrategyError(f"{blamed} {proposal!r:.80}; return Candidate.of(config), or None")
        if reason := space.why_invalid(config := proposal.config):
            raise StrategyError(f"{blamed} {assignments(config)}, which is not in the space: {reason}")
        if proposal.transforms and not self._joint:
            raise StrategyError(f"{blamed} the transforms {proposal.transforms}, but this search has none")
        # A NumPy integer or 4.0 equals a listed value, but would be stored and compiled as another.
        listed = {name: each.listed(config[name]) for name, each in space.parameters.items()}
        candidate = Candidate.of(listed, tuple(proposal.transforms))
        is_used_up = candidate.plain in self._taken.spent if self._joint else candidate in self._taken
        return None if is_used_up else candidate

    @contextlib.contextmanager
    def _reporting(self, method: str) -> Iterator[None]:
        """Name the user's strategy in an exception from it. A bug in a built-in strategy keeps its traceback."""
        try:
            yield
        except Exception as error:
            if self._is_built_in or isinstance(error, FarmError | OutOfEffortError):
                raise
            raise StrategyError(f"the strategy {self._name!r} raised {error!r} in {method}()") from error
