"""Tunes each spec in a folder for a few trials, and tells how many got a winner and what stopped the rest.

It is for specs of other projects' kernels, which are not in this repository.
"""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.measuring import new_folder
from benchmarks.report import Names, benchmark, targets


def _farm(folder: Path, *arguments: object) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-P", "-m", "farm", *map(str, arguments), "--json"]
    environment = {"FARM_CACHE": str(folder), **os.environ, "FARM_DB": "farm.db"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def _tune(spec: Path, device: str, trials: int) -> tuple[bool, str]:
    """Whether it has a winner, and a line about it."""
    tuned = _farm(folder := new_folder(), "tune", spec, "--device", device, "--trials", trials)
    searched = [each for each in json.loads(_farm(folder, "trials").stdout or "[]") if each["purpose"] == "search"]
    good = [each for each in searched if each["status"] == "ok"]
    if tuned.returncode == 0:
        return True, f"{len(good)} of {len(searched)} trials ok, by {good[0]['resources'].get('compiler', 'NVRTC')}"
    log = next((each["error"] for each in searched if each["error"]), tuned.stderr).strip()
    return False, (re.findall(r".*\berror\b.*", log) or log.splitlines())[0]


@benchmark
def main(folder: Path, names: Names = None, device: str = "emulator:sm_80", trials: int = 4) -> None:
    """A name picks the specs whose file starts with it."""
    specs = [each for each in sorted(folder.resolve().glob("*.toml")) if each.name.startswith(tuple(names or [""]))]
    if not specs:
        raise SystemExit(f"{folder} has no such spec")
    count = 0
    for spec in specs:
        began = time.perf_counter()
        is_tuned, line = _tune(spec, device, trials)
        count += is_tuned
        verdict = "tuned  " if is_tuned else "STOPPED"
        print(f"{verdict} {spec.stem} ({time.perf_counter() - began:.0f} s): {line}", flush=True)
    print(f"{count} of {len(specs)} tune")
    targets.at_least("share that tunes", count / len(specs), 0.9)
