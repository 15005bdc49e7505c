"""A candidate as a series of choices: a value for each parameter, then transforms until `stop`."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from farm.records.candidate import Value
from farm.records.log import Subject
from farm.search.policy import tokens
from farm.search.policy.chronos import Chronos
from farm.search.policy.network import PolicyNetwork, one_thread
from farm.search.sequences import ActionMask
from ptxopt.actions import ACTIONS, MAX_STEPS, STOP

# With this head start for `stop`, an untrained policy prefers short sequences, and its likeliest is the empty one.
_STOP_LOGIT = 2.0
_NEW_OPTION_SPREAD = 0.3

Features = Mapping[str, float] | None


@dataclass(frozen=True)
class Choice:
    """One choice in an episode: the open options, and their logits before the network adds its own."""

    options: NDArray[np.intp]
    logits: NDArray[np.float32]
    features: Features = None  # values are chosen before there is any PTX, so only transforms see these


@dataclass(frozen=True)
class Batch:
    """Episodes, padded to one length. A step of padding has one option, so it adds nothing."""

    choices: Tensor  # episode, step
    logits: Tensor  # episode, step, option
    features: Tensor  # episode, step, feature


Episode = Sequence[tuple[Choice, int]]
# The probability of each of a step's options, after the choices so far and at a softmax temperature.
Chances = Callable[[Sequence[int], Choice, float], list[float]]


class Layout:
    """One task's options, numbered: the actions first, and then each parameter's values."""

    def __init__(
        self,
        network: PolicyNetwork,
        subject: Subject,
        values: Mapping[str, Iterable[Value]],
        advisor: Chronos | None = None,
    ) -> None:
        pairs = [(name, value) for name in sorted(values) for value in values[name]]
        self.options: list[Value] = [*ACTIONS, *(value for _, value in pairs)]
        self._numbers = {pair: len(ACTIONS) + at for at, pair in enumerate(pairs)}
        # In one order for every spec and table, since the network learns each choice given the earlier ones.
        self.parameters = [name for name, its in itertools.groupby(pairs, lambda pair: pair[0]) if len(list(its)) > 1]
        options = [tokens.action(subject.kernel, name) for name in ACTIONS]
        options += [tokens.value(subject.kernel, name, value) for name, value in pairs]
        context = [tokens.kernel(subject), tokens.device(subject)]
        network.meet(options, _NEW_OPTION_SPREAD)
        network.meet(context, 0)
        self._options, self._context, self._advisor = network.bags(options), network.bags(context), advisor

    def number(self, name: str, value: Value) -> int:
        return self._numbers[name, value]

    def value_step(self, name: str, values: Iterable[Value]) -> Choice:
        options = np.array([self._numbers[name, value] for value in values], np.intp)
        return Choice(options, np.zeros(len(options), np.float32))

    def action_step(self, begun: Sequence[str], actions: Sequence[str], features: Features) -> Choice:
        options = np.array(list(map(ACTIONS.index, actions)), np.intp)
        if self._advisor is not None and features:
            return Choice(options, self._advisor.logits(features, begun)[options], features)
        return Choice(options, np.array([_STOP_LOGIT * (name == STOP) for name in actions], np.float32), features)

    def sequence_steps(
        self, action_mask: ActionMask, sequence: tuple[str, ...], features: Features
    ) -> list[tuple[Choice, int]]:
        """The steps that lead to a sequence that was tried, and so was allowed, whatever `action_mask` has guessed."""
        steps = []
        for at, action in enumerate((*sequence, STOP)[:MAX_STEPS]):
            actions = list(dict.fromkeys([*action_mask.steps_after(sequence[:at]), action]))
            steps.append((self.action_step(sequence[:at], actions, features), ACTIONS.index(action)))
        return steps

    def batch(self, episodes: Sequence[Episode]) -> Batch:
        shape = (len(episodes), max(1, *map(len, episodes)))
        choices, logits = np.zeros(shape, np.int64), np.full((*shape, len(self.options)), -math.inf, np.float32)
        features = np.zeros((*shape, len(tokens.features(None))), np.float32)
        for row, episode in enumerate(episodes):
            logits[row, len(episode) :, 0] = 0
            for at, (step, choice) in enumerate(episode):
                choices[row, at], logits[row, at, step.options] = choice, step.logits
                if step.features:
                    features[row, at] = tokens.features(step.features)
        return Batch(*map(torch.from_numpy, (choices, logits, features)))

    def log_probabilities(self, network: PolicyNetwork, batch: Batch, knows_device: bool = True) -> Tensor:
        """Of each whole episode."""
        heard = self._options.of(network.heard)[batch.choices]
        context = self._context.of(network.heard)[: 1 + knows_device].sum(0)
        states = context + heard.cumsum(1) - heard + network.features(batch.features)
        logits: Tensor = network(states, self._options.of(network.scored)) + batch.logits
        return logits.log_softmax(-1).gather(-1, batch.choices[..., None]).sum((1, 2))

    def chances(self, network: PolicyNetwork) -> Chances:
        """By the network's weights as they are now."""
        with torch.no_grad(), one_thread():
            context = self._context.of(network.heard).sum(0)
            heard, scored = self._options.of(network.heard), self._options.of(network.scored)

        def of(so_far: Sequence[int], step: Choice, temperature: float) -> list[float]:
            with torch.no_grad(), one_thread():
                state = context + heard[list(so_far)].sum(0)
                if step.features:
                    state += network.features(torch.tensor(tokens.features(step.features)))
                logits = network(state, scored[step.options]) + torch.from_numpy(step.logits)
                probabilities: list[float] = (logits.double() / temperature).softmax(0).tolist()
            return probabilities

        return of
