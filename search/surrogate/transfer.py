"""What the kernel's other tasks suggest of this one. The process learns how far each of them is to be believed."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from farm.records.log import Log
from farm.search.surrogate import process
from farm.search.surrogate.encoding import Array, Encoder, Points
from farm.search.surrogate.process import Covariance

_OF_EACH, _OF_ALL = 300, 1200  # the most trials that the models of the sources hold
_FEWEST = 8
_SPEED_WEIGHT = 1.0
_TAKEN_OVER = 0.5  # of what the sources show of which inputs matter
_SHARED = 0.9  # the correlation that two sources are taken to have
# Added to the logs of the consensus's inverse length scales and amplitude. A smoother process carries trends on into
# the corners that no source has tried, where the optimum often lies.
_SMOOTHER, _LARGER = -0.6, 0.7
_CHUNK = 2048


def _bare(inputs: Array) -> Points:
    return Points(inputs, np.zeros((len(inputs), 0), inputs.dtype), np.zeros(len(inputs), inputs.dtype))


@dataclass(frozen=True)
class _Model:
    kernel: Covariance
    design: Points  # scaled
    weights: Array

    def __call__(self, inputs: Array) -> Array:
        chunks = (self.kernel.scaled(_bare(inputs[at : at + _CHUNK])) for at in range(0, len(inputs), _CHUNK))
        return np.concatenate([self.kernel.between(chunk, self.design) @ self.weights for chunk in chunks])


def _model(kernel: Covariance, inputs: Array, weights: Array) -> _Model:
    return _Model(kernel, kernel.scaled(_bare(inputs)), weights.astype(np.float32))


def _covariance(kernel: Covariance, inputs: Array) -> Array:
    design = kernel.scaled(_bare(inputs.astype(float)))
    return kernel.between(design, design)


class _Source:
    def __init__(self, log: Log, encoder: Encoder, most: int, generator: random.Random) -> None:
        ranked = log.fastest_first
        if len(ranked) > most:
            ranked[most // 3 :] = generator.sample(ranked[most // 3 :], most - most // 3)
        self.inputs, _ = encoder([each.candidate for each in ranked])
        self.scores = process.scores([each.time_ms for each in ranked], _SPEED_WEIGHT)
        expected = Covariance.expected(encoder.relevance)
        self.kernel = process.fit(_bare(self.inputs), self.scores, expected, 0.8, expected, steps=25)
        precision, _ = process.inverse(_covariance(self.kernel, self.inputs) + self.kernel.noise * np.eye(len(ranked)))
        weights = precision @ self.scores
        self.model = _model(self.kernel, self.inputs, weights)
        # Times that cannot be predicted from each other predict nothing elsewhere either.
        worked = np.array([each.time_ms is not None for each in ranked])
        left_out, actual = (self.scores - weights / precision.diagonal())[worked], self.scores[worked]
        varies = actual.std() > 1e-6 and left_out.std() > 1e-6
        self.is_coherent = varies and np.corrcoef(left_out, actual)[0, 1] > min(0.6, 4 / math.sqrt(len(actual)))


class Transfer:
    """Transfer learning: predicts a task's scores from models of the kernel's other tasks."""

    def __init__(self, logs: Sequence[Log], encoder: Encoder, generator: random.Random) -> None:
        logs = [log for log in logs if len(log.observations) >= _FEWEST and log.compares]
        most = min(_OF_EACH, max(200, _OF_ALL // max(len(logs), 1)))
        sources = [source for log in logs if (source := _Source(log, encoder, most, generator)).is_coherent]
        self._models = [source.model for source in sources]
        self.relevance = encoder.relevance
        if sources:
            # One process on all their trials sees finer detail than the mean of their own processes does.
            kernel = Covariance(np.mean([source.kernel.logs for source in sources], axis=0))
            self.relevance = _TAKEN_OVER * kernel.relevance + (1 - _TAKEN_OVER) * encoder.relevance
            kernel = Covariance(kernel.logs + np.array([*[_SMOOTHER] * len(kernel.relevance), _LARGER, 0, 0]))
            inputs = np.concatenate([source.inputs for source in sources])
            owner = np.repeat(range(len(sources)), [len(source.inputs) for source in sources])
            covariance = _covariance(kernel, inputs) * np.where(owner[:, None] == owner, 1, _SHARED)
            covariance += kernel.noise * np.eye(len(inputs))
            weights = scipy.linalg.solve(
                covariance, np.concatenate([source.scores for source in sources]), assume_a="pos"
            )
            self._consensus = _model(kernel, inputs, weights * (_SHARED if len(sources) > 1 else 1))

    def __bool__(self) -> bool:
        return bool(self._models)

    def __call__(self, inputs: Array) -> tuple[Array, Array]:
        """The score that the sources agree on, and how each of them departs from their mean."""
        each = np.stack([model(inputs) for model in self._models], axis=1)
        return self._consensus(inputs), (each - each.mean(1, keepdims=True)) / math.sqrt(len(self._models))
