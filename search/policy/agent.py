"""A policy at work on one task: it draws candidates, and learns from results as they come."""

import copy
import random
from collections.abc import Iterator, Mapping

import torch

from farm.records.candidate import Candidate, Config, Observation, Value
from farm.records.log import Subject
from farm.search.policy import gradient
from farm.search.policy.episodes import Choice, Episode, Layout
from farm.search.policy.file import Policy
from farm.search.policy.network import one_thread
from farm.search.sequences import ActionMask, Sequence
from farm.search.space import Space
from ptxopt.actions import ACTIONS, MAX_STEPS, STOP

_GROUP = 8  # results between two updates
_ELITE, _REPLAYED = 24, 40  # earlier results that join them: the fastest, and others at random
_UPDATE_STEPS, _RATE = 10, 0.01
_REMEMBERED = 20_000  # masks


class Agent:
    """Draws candidates for one task from a policy, and updates its copy of the policy from the results."""

    def __init__(self, policy: Policy, subject: Subject, space: Space, generator: random.Random) -> None:
        self._space, self._generator, self._network = space, generator, policy.learner()
        values = {name: parameter.values for name, parameter in space.parameters.items()}
        self._layout = Layout(self._network, subject, values, policy.advisor)
        self._chances = self._layout.chances(self._network)
        self._anchor = copy.deepcopy(self._network)
        self._optimizer: torch.optim.Optimizer | None = None
        self._masks: dict[tuple[Value, ...], Choice] = {}
        self._results: list[tuple[Observation, ActionMask | None, Sequence]] = []
        self._elite: list[int] = []
        self._learned = 0

    def config(self, temperature: float) -> Candidate:
        chosen: dict[str, Value] = {}
        for name in self._layout.parameters:
            step = self._value_step(chosen, name)
            if not len(step.options):  # the masks could not see this dead end coming
                break
            chosen[name] = self._layout.options[self._draw(self._numbers(chosen), step, temperature)]
        return Candidate.of(self._space.repair({**self._space.default, **chosen}, self._generator))

    def sequence(self, action_mask: ActionMask, temperature: float) -> Sequence:
        """With no `temperature`, the likeliest transform at each step."""
        return tuple(action for action, _ in self.steps(action_mask, temperature) if action != STOP)

    def steps(self, action_mask: ActionMask, temperature: float) -> Iterator[tuple[str, dict[str, float]]]:
        """Each action that it takes, with the probabilities of all that it could have."""
        so_far = self._numbers(action_mask.config.config)
        begun: Sequence = ()
        while len(begun) < MAX_STEPS:
            step = self._layout.action_step(begun, actions := action_mask.steps_after(begun), action_mask.features)
            probabilities = dict(zip(actions, self._chances(so_far, step, temperature or 1), strict=True))
            drawn = self._generator.choices(actions, list(probabilities.values()))[0]
            action = drawn if temperature else max(actions, key=probabilities.__getitem__)
            yield action, probabilities
            if action == STOP:
                return
            so_far, begun = [*so_far, ACTIONS.index(action)], (*begun, action)

    def note(self, observation: Observation, action_mask: ActionMask | None, drawn: Sequence | None) -> None:
        """`drawn` is the order in which its transforms were chosen, if this agent chose them."""
        self._results.append((observation, action_mask, observation.candidate.transforms if drawn is None else drawn))

    def learn(self) -> None:
        """Update the network, if a whole group of results has come in."""
        count = len(self._results)
        if count - self._learned < _GROUP:
            return
        by_time = sorted(
            [*self._elite, *range(self._learned, count)], key=lambda at: self._results[at][0].time_ms or 1e300
        )
        self._optimizer = self._optimizer or gradient.optimizer(self._network, _RATE)
        self._elite, rounds, self._learned = by_time[:_ELITE], min((count - self._learned) // _GROUP, 8), count
        with one_thread():
            for _ in range(rounds):  # several, where a run carries on from the store
                others = self._generator.sample(range(count), min(count, _REPLAYED))
                self._update(list(dict.fromkeys([*range(count - _GROUP, count), *self._elite, *others])))
        self._chances = self._layout.chances(self._network)

    def _update(self, members: list[int]) -> None:
        assert self._optimizer is not None
        group = [self._results[at] for at in members]
        batch = self._layout.batch([self._episode(*result) for result in group])
        advantages = gradient.advantages([observation.time_ms for observation, _, _ in group])
        with torch.no_grad():
            anchor = self._layout.log_probabilities(self._anchor, batch)
        with torch.enable_grad():
            for _ in range(_UPDATE_STEPS):
                self._optimizer.zero_grad()
                loss = gradient.loss(self._layout.log_probabilities(self._network, batch), advantages, anchor)
                torch.autograd.backward(loss)
                self._optimizer.step()

    def _episode(self, observation: Observation, action_mask: ActionMask | None, sequence: Sequence) -> Episode:
        config, chosen = observation.candidate.config, dict[str, Value]()
        episode = []
        for name in self._layout.parameters:
            episode.append((self._value_step(chosen, name), self._layout.number(name, config[name])))
            chosen[name] = config[name]
        return episode + (
            self._layout.sequence_steps(action_mask, sequence, observation.features) if action_mask else []
        )

    def _value_step(self, chosen: Mapping[str, Value], name: str) -> Choice:
        if (key := tuple(chosen.values())) not in self._masks:
            if len(self._masks) > _REMEMBERED:
                self._masks.clear()
            self._masks[key] = self._layout.value_step(name, self._space.options(chosen, name))
        return self._masks[key]

    def _numbers(self, config: Config) -> list[int]:
        return [self._layout.number(name, config[name]) for name in self._layout.parameters if name in config]

    def _draw(self, so_far: list[int], step: Choice, temperature: float) -> int:
        if len(step.options) == 1:
            return int(step.options[0])
        return int(self._generator.choices(step.options.tolist(), self._chances(so_far, step, temperature))[0])


def predict(policy: Policy, subject: Subject, features: Mapping[str, float]) -> list[tuple[str, dict[str, float]]]:
    """The likeliest action at each step, for PTX of an unknown config. Only the rules of a sequence mask any."""
    agent = Agent(policy, subject, Space({}), random.Random(0))
    return list(agent.steps(ActionMask(Candidate(()), features=features), temperature=0))
