"""Which of several tasks gets the next trial: each has a first share, and then the one that promises most a second."""

import bisect
import math

FIRST_SHARE = 0.25  # of an even split
_FIRST_TRIALS = 8  # more would not be needed to see how a task begins
_TOP = 8
# A task that shows no sign of more to gain is still taken to have this much, in log time, over as many trials again.
_HOPE = 0.02
_PRIOR_TRIALS = 10


class Prospect:
    """What one task's trials, those of earlier nights too, say of its next ones."""

    def __init__(self) -> None:
        self._best: list[float] = []  # the least log time after each trial
        self._top: list[float] = []
        self.spent_s = 0.0  # in this sweep
        self.ended = self.in_flight = 0  # attempts, in this sweep

    @property
    def trials(self) -> int:
        return len(self._best)

    def learn(self, time_ms: float | None) -> None:
        if time_ms:
            bisect.insort(self._top, math.log(time_ms))
            del self._top[_TOP:]
        self._best.append(self._top[0] if self._top else math.inf)

    def priority(self, even_split_s: float) -> tuple[bool, float]:
        """Whether its first share is still due, and then the log speed-up that a second of it is expected to bring."""
        trial_s = max(self.spent_s / max(self.ended, 1), 1e-6)
        promised_s = self.spent_s + self.in_flight * trial_s
        if promised_s < FIRST_SHARE * even_split_s and (
            self.ended + self.in_flight < _FIRST_TRIALS or self.trials < 25
        ):
            return True, 1 / max(promised_s, 1e-6)
        return False, self._gain() / (self.trials + self.in_flight + _PRIOR_TRIALS) / trial_s

    def _gain(self) -> float:
        """Over as many trials again. The last half of the search shows its pace, and the gaps among the fastest
        show how thinly the top of the space has been tried."""
        if not self._top:
            return _HOPE * 10 / (1 + self.trials)  # nothing has worked yet, and most likely nothing will
        recent = min(self._best[len(self._best) // 2] - self._best[-1], 0.5)
        gaps = min(self._top[-1] - self._top[0], 0.5)
        return _HOPE + _RECENT * recent + _GAPS * gaps


_RECENT, _GAPS = 0.5, 0.5
