"""What a run shows on stderr. On a terminal the last line is a status that is redrawn."""

import contextlib
import shutil
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from farm.records.candidate import assignments
from farm.records.data_sets import DATA_SETS
from farm.records.device import Device
from farm.records.measurement import Trial
from farm.text.formatting import gist, plain, time_text
from farm.text.options import Request

if TYPE_CHECKING:
    from farm.search.space import Space

_REDRAW_S = 0.1
_LOG_S = 10.0  # between status lines, where they cannot be redrawn


def set_aside_text(data_set: str, failure: str) -> str:
    return (
        f"no config that was checked passes on {DATA_SETS[data_set].description}, so that data is set aside: {failure}"
    )


class Progress:
    """Warnings are always shown; the rest only if `shown`."""

    def __init__(self, shown: bool) -> None:
        self._shown, self._live = shown, shown and sys.stderr.isatty()
        self._status_at = time.monotonic()
        self.queues = 1

    def say(self, text: str) -> None:
        if self._shown:
            self._write(f"{plain(text)}\n")

    def warn(self, text: str) -> None:
        self._write(f"warning: {plain(text)}\n")

    def status_is_due(self) -> bool:
        return self._shown and time.monotonic() - self._status_at >= (_REDRAW_S if self._live else _LOG_S)

    def status(self, text: str) -> None:
        self._status_at = time.monotonic()
        self._write(plain(text)[: shutil.get_terminal_size().columns - 1] if self._live else f"{plain(text)}\n")

    def close(self) -> None:
        self._write("")

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a closed terminal must not end the run
            print("\r\x1b[K" * self._live + text, end="", file=sys.stderr, flush=True)


class TaskProgress:
    def __init__(self, progress: Progress, request: Request, title: str, device: Device) -> None:
        self._progress, self._request, self._title, self._device = progress, request, title, device.name
        self._label = " (estimated)" if device.evidence == "estimated" else ""
        self._began = time.monotonic()
        self._statuses: Counter[str] = Counter()
        self._best_ms: float | None = None
        self._default_ms: float | None = None
        self._order: Sequence[str] = ()
        self._noted: set[str] = set()

    def start(self, space: "Space", known: int, winner: Trial | None, default: Trial | None) -> None:
        self._order = list(space.parameters)
        self._best_ms = winner.measurement.time_ms if winner else None
        self._default_ms = default.measurement.time_ms if default else None
        stored = f", {known} known already" if known else ""
        size = f"up to {space.combinations:,} configs" if space.combinations > 1 else "1 config"
        self._progress.say(f"{self._title} on {self._device}: {size}{stored}")
        if space.default != space.listed_default:
            self.warn(f"the first values break a constraint, so the default is {assignments(space.default)}")

    def warn(self, text: str) -> None:
        self._progress.warn(f"{self._title} on {self._device}: {text}")

    def trial(self, trial: Trial, is_default: bool) -> None:
        measurement = trial.measurement
        self._statuses[measurement.status] += 1
        if is_default:
            self._default_ms = measurement.time_ms
        if measurement.status != "ok" and self._statuses[measurement.status] == 1:
            self._say(f"{measurement.status:<13} {self._config(trial)}: {gist(measurement.error or '')}")
        elif is_default:
            self._say_time("default", trial)
        self._note_conditions(trial)
        self.tick()

    def leads(self, trial: Trial, is_default: bool) -> None:
        self._best_ms = trial.measurement.time_ms
        if not is_default:
            self._say_time(f"best{self._gain()}", trial)

    def rejected(self, trial: Trial) -> None:
        """The first on each data set is shown."""
        if (cause := f"rejected {trial.measurement.conditions.get('data_set')}") not in self._noted:
            self._noted.add(cause)
            failure = f"{trial.measurement.status}: {gist(trial.measurement.error or '')}"
            self.warn(f"{self._config(trial) or 'the default'} is out: {failure}")

    def set_aside(self, reasons: Mapping[str, str], failures: Mapping[str, str], zero_outputs: Sequence[str]) -> None:
        """Where the winner's checks were weak. `failures` are its own, on the sets that none passes."""
        for name, failure in failures.items():
            self.warn(set_aside_text(name, failure))
        if unanswered := [name for name in reasons if name not in failures]:
            self._say(f"note: data sets set aside: {', '.join(unanswered)}; on the first, {reasons[unanswered[0]]}")
        for name in zero_outputs:
            self.warn(f"{name} is expected to be all zeros on every data set, which checks little")

    def _say_time(self, label: str, trial: Trial) -> None:
        self._say(f"{label:<13} {time_text(trial.measurement.time_ms):>9}{self._label}  {self._config(trial)}")

    def tick(self) -> None:
        if self._progress.status_is_due():
            self._progress.status(
                f"{self._prefix()}{self._tally()}; best {time_text(self._best_ms)}{self._label}{self._gain()}"
            )

    def confirming(self, finalists: int) -> None:
        self._say(f"{self._tally()}; timing {finalists} finalist{'s' * (finalists != 1)} and the default again")

    def confirmed(self, trials: Sequence[Trial]) -> None:
        for trial in trials:
            self._note_conditions(trial)
            if (measurement := trial.measurement).status != "ok":
                cause = f"{measurement.status}: {gist(measurement.error or '')}"
                self.warn(f"{self._config(trial)} failed when it was timed again, and is out: {cause}")

    def _note_conditions(self, trial: Trial) -> None:
        conditions = trial.measurement.conditions
        for key, text in (
            ("disturbed", "timings stay disturbed when repeated: {disturbed}"),
            ("interrupted", "other processes take the CPU from kernels: {interrupted:.0%} of one trial's time"),
            ("harmless_read", "{harmless_read}; the outputs do not depend on it"),
            ("sampled", "the launch is too large to emulate: {blocks_run} of {blocks} blocks are run and checked"),
        ):
            if conditions.get(key) and key not in self._noted:
                self._noted.add(key)
                self.warn(text.format(**conditions))

    def _tally(self) -> str:
        done, request = self._statuses.total(), self._request
        failed = f" ({done - self._statuses['ok']} failed)" if done > self._statuses["ok"] else ""
        trials = f"{done}{f' of {request.trials}' if request.trials else ''} trials{failed}"
        return (
            f"{trials} in {time.monotonic() - self._began:.0f}{f' of {request.time_s:g}' if request.time_s else ''} s"
        )

    def _gain(self) -> str:
        return f" {self._default_ms / self._best_ms:.2f}x" if self._default_ms and self._best_ms else ""

    def _config(self, trial: Trial) -> str:
        config = trial.candidate.config
        return " ".join(
            [assignments({name: config[name] for name in self._order}), *trial.candidate.transforms]
        ).strip()

    def _prefix(self) -> str:
        return f"  [{self._device}] " if self._progress.queues > 1 else "  "

    def _say(self, text: str) -> None:
        self._progress.say(self._prefix() + text)
