"""`farm compare`: times a few configs in turns, and tests whether their differences are more than noise.

Samples that were taken one after another share the machine's state and the place of the code in memory, so a test
that took them for independent would call far too many differences real. The unit is a round instead: one job that
loads the builds afresh, and times them in turns. A round gives one ratio for each pair, and the interval is that of
Yuen's t-test on the rounds' log ratios, which a few spoiled rounds do not move.
"""

import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farm.records import timing
from farm.records.candidate import Shape
from farm.records.job import Build, SamplingPlan
from farm.records.measurement import Measurement
from farm.results.trials import usage
from farm.text.configs import GivenConfig
from farm.tuning.single_config import Checked, local_run

CONFIDENCE = 0.99  # that all of a comparison's intervals hold
_LOOKS = (10, 20, 40, 80)  # rounds. Each look is a chance of a false alarm, so they share what `CONFIDENCE` leaves
_PATIENCE_S = 20.0  # after which the next look is the last
_NEGLIGIBLE = math.log(1.005)  # the mere place of the code makes as much
_NARROW = math.log(1.02)  # an interval that reaches no further from its middle needs no more rounds
_ROUND_MS, _MOST_SAMPLES = 100.0, 12  # for each build

# Times the builds with these codes in one job, taking so many samples of each.
TimeRound = Callable[[Sequence[str], int], list[Measurement]]


@dataclass(frozen=True)
class Difference:
    """The log of the ratio of two builds' times, and how far it may be off."""

    middle: float
    margin: float

    @property
    def is_real(self) -> bool:
        return abs(self.middle) - self.margin > _NEGLIGIBLE

    @property
    def is_settled(self) -> bool:
        return self.is_real or self.margin <= _NARROW


class Rounds:
    """Times builds, which it knows by their machine codes, until their differences are settled."""

    def __init__(self, first_ms: Mapping[str, float]) -> None:
        self.failures: dict[str, Measurement] = {}
        self.rounds: dict[str, list[Measurement]] = {code: [] for code in first_ms}
        self._slowest_ms, self._pairs = max(first_ms.values(), default=1), max(math.comb(len(first_ms), 2), 1)

    def run(self, time_round: TimeRound) -> None:
        began = time.monotonic()
        for number in range(1, _LOOKS[-1] + 1):
            if not (codes := list(self.rounds)):
                return
            # Each takes its turn at being loaded first.
            order = codes[number % len(codes) :] + codes[: number % len(codes)]
            samples = min(math.ceil(_ROUND_MS / self._slowest_ms), _MOST_SAMPLES)
            for code, measurement in zip(order, time_round(order, samples), strict=True):
                if measurement.status == "ok":
                    self.rounds[code].append(measurement)
                else:
                    self.failures[code] = measurement
                    del self.rounds[code]
            self._slowest_ms = max((its[-1].time_ms or 1 for its in self.rounds.values()), default=1)
            if number in _LOOKS and (time.monotonic() - began > _PATIENCE_S or self._is_settled()):
                return

    def _is_settled(self) -> bool:
        return all(self.difference(*pair).is_settled for pair in itertools.combinations(self.rounds, 2))

    def difference(self, first: str, second: str) -> Difference:
        """Positive if the second is slower."""
        logs = [
            timing.typical([math.log(b / a) for a, b in zip(one.samples_ms, other.samples_ms, strict=False)])
            for one, other in zip(self.rounds[first], self.rounds[second], strict=True)
        ]
        return Difference(timing.typical(logs), timing.margin(logs, (1 - CONFIDENCE) / len(_LOOKS) / self._pairs))

    def pooled(self, code: str) -> Measurement:
        samples = tuple(sample for each in self.rounds.get(code, ()) for sample in each.samples_ms)
        return self.failures.get(code) or Measurement("ok", samples)


def _config_record(checked: Checked, measurement: Measurement) -> dict[str, Any]:
    return {
        "config": checked.config,
        "transforms": list(checked.transforms),
        "status": measurement.status,
        "time_ms": measurement.time_ms,
        "spread_ms": measurement.spread_ms,
        "error": measurement.error,
        "checked_on": checked.checked_on,
        **usage(checked.build.resources if checked.build else {}),
    }


def _comparison(first: Build, second: Build, rounds: Rounds | None, plain_ratio: float) -> dict[str, Any]:
    if first.code == second.code:
        return {"verdict": "identical", "real": False, "ratio": 1.0, "interval": [1.0, 1.0]}
    if rounds is None:
        return {"verdict": "estimated", "real": None, "ratio": plain_ratio, "interval": None}
    found = rounds.difference(first.code, second.code)
    if found.is_real:
        verdict = "slower" if found.middle > 0 else "faster"
    else:
        verdict = "same" if found.is_settled else "unclear"
    interval = [math.exp(found.middle - found.margin), math.exp(found.middle + found.margin)]
    return {"verdict": verdict, "real": found.is_real, "ratio": math.exp(found.middle), "interval": interval}


def compare(
    path: Path, given: Sequence[GivenConfig], shape: Shape | None, device: str | None, note: Callable[[str], None]
) -> dict[str, Any]:
    """At the first shape that `shape` picks. A config that fails is left out of the comparisons."""
    with local_run(path, given, shape, device, note, show_output=False) as run:
        chosen = [(run.config(each), each.transforms) for each in given]  # bad input ends it before any build
        checked = [run.check(*each) for each in chosen]
        results = [each.measurement for each in checked]
        sound = {at: each.build for at, each in enumerate(checked) if each.build and results[at].status == "ok"}
        builds, rounds = {build.code: build for build in sound.values()}, None

        def time_round(codes: Sequence[str], samples: int) -> list[Measurement]:
            return run.time([builds[code] for code in codes], SamplingPlan(samples, samples, _ROUND_MS, 0))

        if run.device.evidence == "measured":
            rounds = Rounds({build.code: results[at].time_ms or 1 for at, build in sound.items()})
            rounds.run(time_round)
            results = [rounds.pooled(sound[at].code) if at in sound else each for at, each in enumerate(results)]
    timed = [each for its in rounds.rounds.values() for each in its] if rounds else []
    if disturbed := next((each for each in timed if each.is_disturbed), None):
        note(f"warning: some timings were disturbed: {disturbed.conditions['disturbed']}")
    times = {at: each.time_ms for at, each in enumerate(results) if each.time_ms}
    return {
        **run.subject,
        "evidence": run.device.evidence,
        "rounds": max(map(len, rounds.rounds.values()), default=0) if rounds else 0,
        "confidence": CONFIDENCE if rounds else None,
        "configs": list(map(_config_record, checked, results)),
        "comparisons": [
            {"first": a, "second": b, **_comparison(sound[a], sound[b], rounds, times[b] / times[a])}
            for a, b in itertools.combinations(times, 2)
        ],
    }
