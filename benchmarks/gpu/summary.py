"""The results of `make gpu`, which are on disk as soon as they are known."""

import csv
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_COLUMNS = ("kernel", "shape", "config", "transforms", "purpose", "status", "time_ms", "error", "conditions")


class Summary:
    """One part's share of them."""

    def __init__(self, folder: Path, part: str) -> None:
        self.folder, self._part = folder, part
        self._figures, self._trials = folder / "summary.json", folder / "trials.csv"

    def begin(self) -> None:
        """Drop what an earlier run of this part left."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self._write(self._read() | {self._part: {}})
        rows = []
        if self._trials.exists():
            with self._trials.open(newline="") as file:
                rows = [row for row in csv.reader(file) if row[0] not in ("part", self._part)]
        with self._trials.open("w", newline="") as file:
            csv.writer(file).writerows([("part", *_COLUMNS), *rows])

    def note(self, subject: str, figures: Any) -> None:
        everything = self._read()
        everything[self._part][subject] = figures
        self._write(everything)
        print(f"{self._part}: {subject}: {json.dumps(figures)}", flush=True)

    def add_trials(self, trials: Sequence[Mapping[str, Any]]) -> None:
        def cell(value: Any) -> Any:
            return json.dumps(value) if isinstance(value, dict | list) else value

        with self._trials.open("a", newline="") as file:
            csv.writer(file).writerows([self._part, *(cell(trial[key]) for key in _COLUMNS)] for trial in trials)

    def _read(self) -> dict[str, Any]:
        return dict(json.loads(self._figures.read_text())) if self._figures.exists() else {}

    def _write(self, everything: Mapping[str, Any]) -> None:
        (partial := self._figures.with_suffix(".partial")).write_text(json.dumps(everything, indent=2))
        partial.replace(self._figures)
