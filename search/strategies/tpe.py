"""Optuna's tree-structured Parzen estimator, on a study that lives in memory and stays small."""

import bisect
import collections
import math
import warnings

import optuna

from farm.records.candidate import Candidate, Observation
from farm.search.sequences import ActionMask
from farm.search.strategies import Strategy
from ptxopt.actions import GROUPS

# A proposal's cost grows with the study, so the study holds only the fastest trials and the latest.
FASTEST, LATEST, SLACK = 60, 120, 40
_DETOURS = 30


def _loss(observation: Observation) -> float:
    # TPE ignores a trial that is told as failed, and goes on proposing its like. It only ranks values,
    # so a failure is told as the worst of them.
    return math.inf if observation.time_ms is None else observation.time_ms


class TpeSearch(Strategy):
    """Search by Optuna's TPE sampler."""

    def start(self) -> None:
        setting = self.setting
        # Optuna sees each value's index, so it need not know what kind of value that stands for.
        self._values = {name: parameter.values for name, parameter in setting.space.parameters.items()}
        # Each group of transforms is one more parameter: which of them is taken, if any.
        self._groups = {f"transform {group}": (None, *names) for group, names in GROUPS.items() if setting.joint}
        self._distributions: dict[str, optuna.distributions.BaseDistribution] = {
            name: optuna.distributions.CategoricalDistribution(range(len(values)))
            for name, values in (self._values | self._groups).items()
        }
        self._fastest: list[Observation] = []
        self._latest: collections.deque[Observation] = collections.deque(maxlen=LATEST)
        self._study: optuna.Study | None = None
        self._size = 0
        self._in_flight: dict[Candidate, optuna.Trial] = {}

    def propose(self) -> Candidate | None:
        space, generator = self.setting.space, self.setting.generator
        study = self._study or self._rebuild()
        trial = study.ask(self._distributions)
        self._size += 1
        wanted = {name: values[trial.params[name]] for name, values in self._values.items()}
        transforms = [name for group, names in self._groups.items() if (name := names[trial.params[group]])]
        # TPE knows neither the constraints nor what is taken: go to the nearest candidate that is free.
        config = space.repair(wanted, generator)
        for _ in range(_DETOURS):
            action_mask = (
                self.setting.action_masks[Candidate.of(config)]
                if self.setting.joint
                else ActionMask(Candidate.of(config), ())
            )
            if candidate := action_mask.free_near(tuple(transforms), self.setting.taken, generator):
                if self._indices(candidate) != trial.params:
                    study.tell(trial, state=optuna.trial.TrialState.FAIL)
                    trial = self._begin(study, candidate)
                self._in_flight[candidate] = trial
                return candidate
            config = space.neighbour(config, generator)
        study.tell(trial, state=optuna.trial.TrialState.FAIL)
        return None

    def tell(self, observation: Observation) -> None:
        self._latest.append(observation)
        bisect.insort(self._fastest, observation, key=_loss)
        del self._fastest[FASTEST:]
        # The result may be of another sequence than was proposed, if some of that did not apply.
        proposed = next((each for each in self._in_flight if each.values == observation.candidate.values), None)
        trial = self._in_flight.pop(proposed) if proposed else None
        if self._study is None or self._size > FASTEST + LATEST + SLACK:
            self._study = None  # the next proposal rebuilds it
        elif trial is not None and proposed == observation.candidate:
            self._study.tell(trial, _loss(observation))
        else:
            if trial is not None:
                self._study.tell(trial, state=optuna.trial.TrialState.FAIL)
            self._add(self._study, observation)

    def _indices(self, candidate: Candidate) -> dict[str, int]:
        indices = {name: self._values[name].index(value) for name, value in candidate.values}
        for group, names in self._groups.items():
            indices[group] = next((at for at, name in enumerate(names) if name in candidate.transforms), 0)
        return indices

    def _add(self, study: optuna.Study, observation: Observation) -> None:
        indices = self._indices(observation.candidate)
        study.add_trial(
            optuna.create_trial(params=indices, distributions=self._distributions, value=_loss(observation))
        )
        self._size += 1

    def _begin(self, study: optuna.Study, candidate: Candidate) -> optuna.Trial:
        """A running trial of just this candidate. TPE steers away from running trials."""
        study.enqueue_trial(self._indices(candidate))
        self._size += 1
        return study.ask(self._distributions)

    def _rebuild(self) -> optuna.Study:
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        with warnings.catch_warnings(action="ignore"):
            seed = self.setting.generator.getrandbits(32)
            sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True, constant_liar=True)
        self._study, self._size = optuna.create_study(sampler=sampler), 0
        optuna.logging.set_verbosity(verbosity)
        for observation in dict.fromkeys([*self._fastest, *self._latest]):
            self._add(self._study, observation)
        self._in_flight = {candidate: self._begin(self._study, candidate) for candidate in self._in_flight}
        return self._study
