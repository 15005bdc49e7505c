"""A policy builds each candidate step by step, and goes on learning from the results."""

from farm.records.candidate import Candidate, Observation
from farm.search.policy.agent import Agent
from farm.search.policy.file import Policy
from farm.search.sequences import ActionMask, Sequence
from farm.search.strategies import Strategy

# A policy that is sure of itself draws what it has tried already, so each further draw has a higher temperature.
_TEMPERATURES = tuple(1.1**draw for draw in range(24))


class RlSearch(Strategy):
    """Reinforcement learning: a policy proposes, and is updated from the results."""

    def start(self) -> None:
        setting = self.setting
        self._policy = setting.knowledge.policy
        self._agent = Agent(self._policy or Policy(), setting.knowledge.subject, setting.space, setting.generator)
        self._wishes: set[Candidate] = set()  # made before their config was compiled
        self._drawn: dict[Candidate, Sequence] = {}
        # The first thing to ask a trained policy is what it would do to the default.
        self._opens = setting.joint and self._policy is not None and setting.space.has_default
        self._opening: Candidate | None = None

    def propose(self) -> Candidate | None:
        setting = self.setting
        self._agent.learn()
        if self._opens:
            self._opens, self._opening = False, Candidate.of(setting.space.default)
            return self._opening
        for temperature in _TEMPERATURES:
            candidate = self._agent.config(temperature)
            if setting.joint:
                candidate = self._with_sequence(setting.action_masks[candidate], temperature)
            if candidate not in setting.taken:
                self._wishes |= {candidate} if setting.joint and candidate.plain not in setting.action_masks else set()
                return self._credited(candidate)
        return None

    def sequence(self, wish: Candidate, action_mask: ActionMask) -> Candidate:
        if wish == self._opening:
            self._opening, temperatures = None, (0, *_TEMPERATURES)
        elif wish in self._wishes:
            self._wishes.remove(wish)
            temperatures = _TEMPERATURES
        else:
            return wish
        for temperature in temperatures:
            candidate = self._with_sequence(action_mask, temperature)
            if candidate not in self.setting.taken or (candidate == wish and temperatures is _TEMPERATURES):
                return self._credited(candidate)
        return wish

    def tell(self, observation: Observation) -> None:
        action_mask = self.setting.action_masks[observation.candidate.plain] if self.setting.joint else None
        self._agent.note(observation, action_mask, self._drawn.pop(observation.candidate, None))

    def _with_sequence(self, action_mask: ActionMask, temperature: float) -> Candidate:
        candidate = action_mask.candidate(drawn := self._agent.sequence(action_mask, temperature))
        if candidate not in self.setting.taken:
            self._drawn[candidate] = drawn
        return candidate

    def _credited(self, candidate: Candidate) -> Candidate:
        if self._policy is not None:
            self.setting.advised.add(candidate)
        return candidate
