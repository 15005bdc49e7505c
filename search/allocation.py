"""Splits a sweep's time among tasks: an equal share first, then more to the task with the largest expected gain."""

import math

FIRST_SHARE = 0.25  # of an even split
_FIRST_TRIALS, _UNDER_WAY = 8, 25  # the first share ends early after so many in this sweep, and so many in all
# On recorded spaces, doubling a search of n trials gains about 1/n in log time, so the next trial gains about 1/n².
_PRIOR_TRIALS = 10
# What its last half has gained tells less than that, so it can at most treble a task's promise.
_PACE, _MOST_GAIN = 4.0, 0.5
_LARGEST_BATCH = 64


class TaskStatistics:
    """One task's trials, in this sweep and earlier ones, and the gain that more trials are expected to bring."""

    def __init__(self) -> None:
        self._best: list[float] = []  # the least log time after each trial
        self.spent_s = 0.0  # in this sweep
        self.ended = self.in_flight = 0  # attempts, in this sweep

    @property
    def trials(self) -> int:
        return len(self._best)

    @property
    def best_ms(self) -> float:
        """0 while nothing has worked."""
        return math.exp(self._best[-1]) if self._best and self._best[-1] < math.inf else 0

    @property
    def largest_batch(self) -> int:
        """Of trials to give it at once: about as many as halve its promise."""
        return min(max(_FIRST_TRIALS, (self.trials + self.in_flight + _PRIOR_TRIALS) * 2 // 5), _LARGEST_BATCH)

    def learn(self, time_ms: float | None) -> None:
        self._best.append(min([math.log(time_ms) if time_ms else math.inf, *self._best[-1:]]))

    def priority(self, even_split_s: float) -> tuple[bool, float]:
        """Whether its first share is still due, and then a number that ranks the gain that a second of it may bring."""
        trial_s = max(self.spent_s / max(self.ended, 1), 1e-6)
        promised_s = self.spent_s + self.in_flight * trial_s
        is_under_way = self.ended + self.in_flight >= _FIRST_TRIALS and self.trials >= _UNDER_WAY
        if promised_s < FIRST_SHARE * even_split_s and not is_under_way:
            return True, 1 / max(promised_s, 1e-6)
        return False, self._pace() / (self.trials + self.in_flight + _PRIOR_TRIALS) ** 2 / trial_s

    def _pace(self) -> float:
        if not self._best or self._best[-1] == math.inf:  # nothing has worked yet, and most likely nothing will
            return 1 / (1 + self.trials)
        return 1 + _PACE * min(self._best[self.trials // 2] - self._best[-1], _MOST_GAIN)
