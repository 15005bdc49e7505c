"""Training a policy on logs, and scoring it on logs that it has not seen."""

import dataclasses
import math
import random
import statistics
from collections import Counter
from collections.abc import Sequence

import torch

from farm.records.candidate import Observation, Value
from farm.records.digest import digest
from farm.records.log import Log
from farm.search.policy import gradient
from farm.search.policy.chronos import Chronos
from farm.search.policy.episodes import Layout
from farm.search.policy.file import Policy
from farm.search.policy.network import PolicyNetwork
from farm.search.sequences import ActionMask
from ptxopt.actions import TRANSFORMS

_GROUP, _RATE, _DECAY = 64, 0.01, 0.5
_GROUPS_PER_STEP = 2
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 25, 150, 20_000
# So often a group's device goes unnamed, which teaches the policy what to do on a device that is new to it.
_ANONYMOUS = 0.5


def _time(observation: Observation) -> float:
    return observation.time_ms or math.inf


def split(logs: Sequence[Log], share: float, by_trials: bool = False) -> tuple[list[Log], list[Log], str]:
    """Logs to train on, logs to hold out, and what those are. The same store is always split the same way."""
    if not share:
        return list(logs), [], "nothing"

    def place(log: Log) -> tuple[str, str]:  # every version of it goes to the same side
        return log.subject.kernel, digest(log.subject.shape, log.subject.device)

    places = sorted(set(map(place, logs)), key=digest)
    left, held = Counter(kernel for kernel, _ in places), set[tuple[str, str]]()
    for kernel, where in places:
        if left[kernel] > 1 and len(held) < max(1, round(share * len(places))):
            left[kernel] -= 1
            held.add((kernel, where))
    if held and not by_trials:
        return [log for log in logs if place(log) not in held], [log for log in logs if place(log) in held], "tasks"
    # With one shape and device for each kernel, only trials can be held out.
    kept, out = [], []
    for log in logs:
        shuffled = sorted(log.observations, key=lambda each: digest(each.candidate))
        count = round(share * len(shuffled))
        parts = [dataclasses.replace(log, observations=part) for part in (shuffled[count:], shuffled[:count])]
        kept.append(parts[0] if all(part.compares for part in parts) else log)
        out += parts[1:] * all(part.compares for part in parts)
    return kept, out, "trials" if out else "nothing"


class _TrainingTask:
    """One log as episodes. A log does not tell what was allowed, so the masks leave out what it never tried."""

    def __init__(self, network: PolicyNetwork, log: Log, advisor: Chronos | None = None) -> None:
        names = min(log.observations, key=_time).candidate.config.keys()  # a spec may have gained or lost some
        ranked = sorted((each for each in log.observations if each.candidate.config.keys() == names), key=_time)
        self._ranked = ranked
        values: dict[str, dict[Value, None]] = {name: {} for name in sorted(names)}
        for name, value in (pair for each in ranked for pair in each.candidate.values):
            values[name][value] = None
        self.layout = Layout(network, log.subject, values, advisor)
        self._steps = {name: self.layout.value_step(name, values[name]) for name in self.layout.parameters}
        used = {name for each in ranked for name in each.candidate.transforms}
        self._offered = tuple(name for name in TRANSFORMS if name in used)
        self.advantages = gradient.advantages([each.time_ms for each in ranked])
        self.speeds = torch.tensor([_time(ranked[0]) / each.time_ms if each.time_ms else 0.0 for each in ranked])

    def __len__(self) -> int:
        return len(self._ranked)

    def log_probabilities(
        self, network: PolicyNetwork, members: Sequence[int], knows_device: bool = True
    ) -> torch.Tensor:
        episodes = []
        for observation in (self._ranked[at] for at in members):
            candidate, config = observation.candidate, observation.candidate.config
            episode = [(step, self.layout.number(name, config[name])) for name, step in self._steps.items()]
            if self._offered:
                action_mask = ActionMask(candidate.plain, self._offered)
                episode += self.layout.sequence_steps(action_mask, candidate.transforms, observation.features)
            episodes.append(episode)
        return self.layout.log_probabilities(network, self.layout.batch(episodes), knows_device)

    def group(self, generator: random.Random) -> list[int]:
        """The fast ones come up more often: it is among them that the policy must tell better from good."""
        return [int(len(self) * generator.random() ** 2) for _ in range(_GROUP)]


class Training:
    """A run of policy-gradient training on recorded trials."""

    def __init__(self, logs: Sequence[Log], seed: int, network: PolicyNetwork | None = None, done: int = 0) -> None:
        """Carries on from a `network` that has `done` steps."""
        self.network, self.done = network or PolicyNetwork(seed=seed % 2**31), done
        self._generator = random.Random(f"{seed} {done}")
        self._tasks = [_TrainingTask(self.network, log) for log in logs]
        self._weights = [math.sqrt(len(lesson)) for lesson in self._tasks]
        kernels = len({log.subject.kernel for log in logs})
        steps = _EPOCHS * sum(map(len, self._tasks)) // (_GROUP * _GROUPS_PER_STEP)
        self.steps = min(max(steps, _FEWEST_STEPS * kernels), _MOST_STEPS)
        self._optimizer = gradient.optimizer(self.network, _RATE, _DECAY / kernels)

    def step(self, progress: float) -> None:
        """`progress` goes from 0 to 1, by the steps or by the clock. The steps get smaller towards the end."""
        self._optimizer.param_groups[0]["lr"] = _RATE * min(1, 2 * (1 - progress))
        self._optimizer.zero_grad()
        for lesson in self._generator.choices(self._tasks, self._weights, k=_GROUPS_PER_STEP):
            group, knows_device = lesson.group(self._generator), self._generator.random() >= _ANONYMOUS
            chances = lesson.log_probabilities(self.network, group, knows_device)
            torch.autograd.backward(gradient.loss(chances, lesson.advantages[group]))
        self._optimizer.step()
        self.done += 1


def score(policy: Policy, logs: Sequence[Log]) -> float:
    """The speed of a candidate that the policy draws from among a log's, as a share of that log's best; on average."""
    network, scores = policy.learner(), []
    for log in logs:
        lesson = _TrainingTask(network, log, policy.advisor)
        with torch.no_grad():
            parts = (range(at, min(at + 256, len(lesson))) for at in range(0, len(lesson), 256))
            chances = torch.cat([lesson.log_probabilities(network, part) for part in parts])
        scores.append(float(chances.softmax(0) @ lesson.speeds))
    return statistics.fmean(scores)
