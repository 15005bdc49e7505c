"""Runs the real `farm tune` for a part, on variants of the shipped specs."""

import json
import os
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import CONFIGS
from benchmarks.gpu.summary import Summary
from farm.records.candidate import Shape, assignments
from tests.support.specs import write_toml

_SHOWN = ("device", "config", "transforms", "time_ms", "speedup", "confirmed")


@dataclass(frozen=True)
class Tuned:
    spec: Path  # in a folder of its own, with the store
    winner: Mapping[str, Any]
    trials: Sequence[Mapping[str, Any]]  # of the search

    @property
    def name(self) -> str:
        return f"{self.winner['kernel']} {assignments(self.winner['shape'])}"

    @property
    def figures(self) -> dict[str, Any]:
        disturbed = sum("disturbed" in trial["conditions"] for trial in self.trials)
        return {key: self.winner[key] for key in _SHOWN} | {"trials": len(self.trials), "disturbed": disturbed}


class Tuning:
    def __init__(self, summary: Summary, folder: Path, is_small: bool) -> None:
        self.summary, self._folder, self.is_small = summary, folder, is_small
        self.has_failed = False  # in a way that leaves its figures worth having
        self.prefix: Sequence[str] = ()  # for each command
        self.environment = {name: value for name, value in os.environ.items() if name != "FARM_DB"}

    def farm(self, spec: Path, *arguments: object) -> Any:
        name, *rest = map(str, arguments)  # the rest may end in a script's own arguments
        command = [*self.prefix, sys.executable, "-P", "-m", "farm", name, "--json", *rest]
        done = subprocess.run(command, cwd=spec.parent, env=self.environment, capture_output=True, text=True)
        if done.returncode:
            self.summary.note(f"farm {arguments[0]} {spec.name}", done.stderr[-2000:])
            raise SystemExit(1)
        return json.loads(done.stdout)

    def tune(self, name: str, shape: Shape | None, seconds: float, *options: str, **changes: Any) -> Tuned:
        """`name` is that of a spec below configs/, and `changes` take the place of its keys."""
        original = CONFIGS / f"{name}.toml"
        keys = tomllib.loads(original.read_text())
        keys |= {key: f"{original.parent}/{keys[key]}" for key in ("source", "reference") if key in keys}
        keys |= {"op": f"{original.parent}/{keys['op']}"} if ":" in keys.get("op", "") else {}
        keys |= {"shapes": [shape or keys["shapes"][0]], **changes}
        spec = write_toml(Path(tempfile.mkdtemp(dir=self._folder), original.name), **keys)
        budget = ["--trials", "2"] if self.is_small else ["--time", f"{seconds}s"]
        winner, *_ = self.farm(spec, "tune", spec, "--seed", 0, *budget, *options)
        self.summary.add_trials(trials := self.farm(spec, "trials"))
        if wrong := [trial for trial in trials if trial["status"] not in ("ok", "launch_error")]:
            self.summary.note(f"{name}: {len(wrong)} candidates fail, such as", wrong[0]["error"])
            self.has_failed = True
        return Tuned(spec, winner, [trial for trial in trials if trial["purpose"] == "search"])
