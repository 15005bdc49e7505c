"""The default: the Gaussian process, with the help of a policy if one is given."""

from farm.records.candidate import Candidate, Observation
from farm.search.sequences import ActionMask
from farm.search.strategies import Strategy, resolve
from farm.search.strategies.random import RandomSearch

_COUNTABLE = 1000
_POLICY_OPENING, _POLICY_TURN = 4, 8  # a policy makes the first proposals, and then one in so many


class AutoSearch(Strategy):
    """The default strategy: a Gaussian process, taking turns with a policy if one is given."""

    def start(self) -> None:
        setting = self.setting
        self._random, self._proposed = RandomSearch().for_task(setting), 0
        self._gp = self._rl = None
        # A budget that covers the whole space leaves nothing to decide, so nothing is spent on deciding.
        if setting.joint or setting.trials is None or setting.space.size(min(setting.trials, _COUNTABLE)) is None:
            from farm.search.strategies.gp import GpSearch

            self._gp = GpSearch().for_task(setting)
        if policy := setting.knowledge.policy:
            knows_values = policy.knows(setting.knowledge.subject.kernel)
            self._rl = resolve("rl").for_task(setting) if setting.joint or knows_values else None

    def propose(self) -> Candidate | None:
        return next(iter(self.propose_batch(1)), None)

    def propose_batch(self, most: int) -> list[Candidate]:
        self._proposed += 1
        until_policy = 0 if self._proposed <= _POLICY_OPENING else -self._proposed % _POLICY_TURN
        if self._rl is not None:
            if not until_policy and (candidate := self._rl.propose()):
                if self._gp is not None:
                    self._gp.expect(candidate)
                return [candidate]
            most = min(most, until_policy or 1)
        batch = (self._gp or self._random).propose_batch(most)
        self._proposed += len(batch[1:])
        return batch

    def sequence(self, wish: Candidate, action_mask: ActionMask) -> Candidate:
        return self._rl.sequence(wish, action_mask) if self._rl else wish

    def tell(self, observation: Observation) -> None:
        for learner in filter(None, (self._gp, self._rl)):
            learner.tell(observation)
