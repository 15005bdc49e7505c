"""What a run shows on stderr: lines for what happens and, on a terminal, a bar for each task.

In a notebook, all but the warnings is one output of the cell.
"""

import contextlib
import sys
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from farm.records.candidate import Candidate, assignments
from farm.records.data_sets import DATA_SETS
from farm.records.device import Device
from farm.records.measurement import Measurement, Trial
from farm.records.passwords import hidden
from farm.text.configs import config_text
from farm.text.formatting import counted, gist, plain, time_text
from farm.tuning.notebook import CellOutput, in_notebook

if TYPE_CHECKING:
    from rich.live import Live

    from farm.search.space import Space
    from farm.spec.problem import Problem

_REDRAW_S = 0.2
_LOG_S = 10.0  # between status lines, where they cannot be redrawn
_MOST_BARS = 12
_KEPT_WARNINGS, _WARNING_CHARS = 20, 1000


def set_aside_text(data_set: str, failure: str) -> str:
    return (
        f"no config that was checked passes on {DATA_SETS[data_set].description}, so that data is set aside: {failure}"
    )


class Progress:
    """A command's messages and status. Warnings are always shown; the rest only if `shown`."""

    def __init__(self, shown: bool) -> None:
        self.is_shown, self._cell = shown, CellOutput() if shown and in_notebook() else None
        self._redraws = shown and (self._cell is not None or sys.stderr.isatty())
        self._live: Live | None = None
        self._status, self._drawn_at = "", time.monotonic()
        self.tasks: dict[TaskProgress, bool] = {}  # those under way, with whether each has news; the latest last
        self.titles, self.devices = set[str](), set[str]()
        self.warnings: deque[dict[str, str]] = deque(maxlen=_KEPT_WARNINGS)  # for `farm status`

    def say(self, text: str) -> None:
        if self._cell is not None:
            self._cell.lines.append(plain(text))
            self._draw()
        elif self.is_shown:
            self._write(text)

    def warn(self, text: str) -> None:
        at = datetime.now(UTC).isoformat(timespec="seconds")
        self.warnings.append({"at": at, "message": hidden(text[:_WARNING_CHARS])})
        self._write(f"warning: {text}")

    def status_is_due(self) -> bool:
        return self.is_shown and time.monotonic() - self._drawn_at >= (_REDRAW_S if self._redraws else _LOG_S)

    def status(self, text: str) -> None:
        """Set the line that stands for the whole command."""
        self._status = text
        self.refresh()

    def refresh(self) -> None:
        if not self.status_is_due():
            return
        self._drawn_at = time.monotonic()
        if self._redraws:
            with contextlib.suppress(OSError):
                self._draw()
            return
        lines = [task.status_line() for task, has_news in self.tasks.items() if has_news and not task.is_quiet]
        self.tasks = dict.fromkeys(self.tasks, False)
        for line in filter(None, [*lines, self._status]):
            self._write(line)

    def close(self) -> None:
        if self._cell is not None:
            self._cell.draw([])
        if self._live is not None:
            with contextlib.suppress(OSError):
                self._live.stop()
            self._live = None

    def _draw(self) -> None:
        tasks = sorted(list(self.tasks)[-_MOST_BARS:], key=lambda task: task.began)
        if self._cell is not None:
            self._cell.draw(
                [(task.share_done(), plain(f"{task.label or task.title}: {task.tally()}")) for task in tasks]
            )
            return
        from rich.console import Console, Group
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Column, Table
        from rich.text import Text

        if self._live is None:
            # No thread of Rich's draws: it would take the CPU from a kernel that is being timed.
            self._live = Live(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False)
            self._live.start()
        bars = Table.grid(*(Column(no_wrap=True) for _ in range(3)), padding=(0, 1))
        for task in tasks:
            share = task.share_done()
            bar = ProgressBar(None if share is None else 1, share or 0, width=16)
            bars.add_row(Text(plain(task.label or task.title)), bar, Text(task.tally()))
        self._live.update(Group(bars, *[Text(plain(self._status))] * bool(self._status)), refresh=True)

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a closed terminal must not end the run
            if self._live is None:
                print(plain(text), file=sys.stderr, flush=True)
            else:
                self._live.console.out(plain(text), highlight=False)


class TaskProgress:
    """One task's lines and bar. They show times but no speed-up: only the final race can tell that from drift."""

    def __init__(self, progress: Progress, problem: "Problem", device: Device, is_quiet: bool = False) -> None:
        self._progress, self.title, self._device, self.is_quiet = progress, str(problem), device.name, is_quiet
        self._shape = self.title if is_quiet else assignments(problem.shape)
        self._is_bounded = not problem.kernel.searches_transforms  # by the number of its configs
        self._evidence = " (estimated)" if device.evidence == "estimated" else ""
        self._subject = {"kernel": problem.kernel.spec.name, "shape": problem.shape, "device": device.name}
        progress.titles.add(self.title)
        progress.devices.add(device.name)
        self.began, self.spent_s = time.monotonic(), 0.0  # the second is its share of the search's time
        self._most_trials: int | None = None
        self._most_s: float | None = None
        self._statuses: Counter[str] = Counter()
        self._best_ms: float | None = None
        self._order: Sequence[str] = ()
        self._noted: set[str] = set()

    @property
    def trials(self) -> int:
        return self._statuses.total()

    @property
    def label(self) -> str:
        """What tells it from the run's other tasks."""
        parts = ((self._shape, self._progress.titles), (self._device, self._progress.devices))
        return " on ".join(part for part, among in parts if len(among) > 1)

    def set_budget(self, trials: int | None, time_s: float | None) -> None:
        self._most_trials, self._most_s = trials, time_s

    def start(self, space: "Space", known: int, winner: Trial | None) -> None:
        self._order, self._best_ms = list(space.parameters), winner.measurement.time_ms if winner else None
        self._progress.tasks[self] = False
        if not self.is_quiet:
            count = space.count()
            if count is not None and self._is_bounded:
                self._most_trials = min(self._most_trials or count, self.trials + max(count - known, 0)) or None
            size = f"up to {space.combinations:,} configs" if count is None else counted(count, "config")
            self._progress.say(f"{self.title} on {self._device}: {size}{f', {known} known already' if known else ''}")
        if space.default != space.listed_default:
            self.warn(f"the first values break a constraint, so the default is {assignments(space.default)}")

    def end(self) -> None:
        self._progress.tasks.pop(self, None)

    def warn(self, text: str) -> None:
        self._progress.warn(f"{self.title} on {self._device}: {text}")

    def trial(self, trial: Trial, is_default: bool) -> None:
        measurement = trial.measurement
        self._statuses[measurement.status] += 1
        if measurement.status != "ok" and self._statuses[measurement.status] == 1:
            self._say(f"{measurement.status:<13} {self._config(trial.candidate)}: {gist(measurement.error or '')}")
        elif is_default:
            self._say_time("default", trial)
        self._note_conditions(trial)
        self._progress.tasks.pop(self, None)
        self._progress.tasks[self] = True

    def left_out(self, candidate: Candidate, misfit: Measurement) -> None:
        """The first is shown."""
        if "misfit" not in self._noted:
            self._noted.add("misfit")
            self._say(f"{'left out':<13} {self._config(candidate)}, and any like it: {gist(misfit.error or '')}")

    def leads(self, trial: Trial, is_default: bool) -> None:
        self._best_ms = trial.measurement.time_ms
        if not is_default:
            self._say_time("best", trial)

    def rejected(self, trial: Trial) -> None:
        """The first on each data set is shown."""
        if (cause := f"rejected {trial.measurement.conditions.get('data_set')}") not in self._noted:
            self._noted.add(cause)
            failure = f"{trial.measurement.status}: {gist(trial.measurement.error or '')}"
            self.warn(f"{self._config(trial.candidate) or 'the default'} is out: {failure}")

    def set_aside(self, reasons: Mapping[str, str], failures: Mapping[str, str], zero_outputs: Sequence[str]) -> None:
        """Where the winner's checks were weak. `failures` are its own, on the sets that none passes."""
        for name, failure in failures.items():
            self.warn(set_aside_text(name, failure))
        if unanswered := [name for name in reasons if name not in failures]:
            self._say(f"note: data sets set aside: {', '.join(unanswered)}; on the first, {reasons[unanswered[0]]}")
        for name in zero_outputs:
            self.warn(f"{name} is expected to be all zeros on every data set, which checks little")

    def summarize(self, lines: Sequence[str]) -> None:
        for line in lines:
            self._say(line)

    def _say_time(self, label: str, trial: Trial) -> None:
        self._say(
            f"{label:<13} {time_text(trial.measurement.time_ms):>9}{self._evidence}  {self._config(trial.candidate)}"
        )

    def confirming(self, finalists: int) -> None:
        trials = f"{counted(self.trials, 'trial')}{self._failed()} in {self.spent_s:.0f} s"
        self._say(f"{trials}; timing {counted(finalists, 'finalist')} and the default again")

    def confirmed(self, trials: Sequence[Trial]) -> None:
        for trial in trials:
            self._note_conditions(trial)
            if (measurement := trial.measurement).status != "ok":
                cause = f"{measurement.status}: {gist(measurement.error or '')}"
                self.warn(f"{self._config(trial.candidate)} failed when it was timed again, and is out: {cause}")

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

    def share_done(self) -> float | None:
        budgets = ((self.trials, self._most_trials), (self.spent_s, self._most_s))
        return max((spent / most for spent, most in budgets if most), default=None)

    def as_json(self) -> dict[str, Any]:
        """For `farm status`. Another thread may call it."""
        statuses, share = self._statuses.copy(), self.share_done()
        counts = {"trials": statuses.total(), "failed": statuses.total() - statuses["ok"]}
        best = {"best_ms": self._best_ms, "evidence": "estimated" if self._evidence else "measured"}
        return {**self._subject, "progress": share and min(share, 1), **counts, **best}

    def tally(self) -> str:
        trials = f"{self.trials} of {self._most_trials} trials" if self._most_trials else counted(self.trials, "trial")
        spent = f", {self.spent_s:.0f} of {self._most_s:g} s" if self._most_s else ""
        return f"{trials}{self._failed()}{spent}; best {time_text(self._best_ms)}{self._evidence}"

    def status_line(self) -> str:
        return self._prefix() + self.tally()

    def _failed(self) -> str:
        return f" ({failed} failed)" if (failed := self.trials - self._statuses["ok"]) else ""

    def _config(self, candidate: Candidate) -> str:
        config = candidate.config
        return config_text({name: config[name] for name in self._order}, candidate.transforms)

    def _prefix(self) -> str:
        return f"  [{self.label}] " if self.label else "  "

    def _say(self, text: str) -> None:
        if not self.is_quiet:
            self._progress.say(self._prefix() + text)
