"""Whole spaces of 200 C configs, in the farm and in Kernel Tuner: each a new process, with empty caches.

Both check every config against NumPy and keep their results on disk. Afterwards both winners are built
alike and timed, interleaved, by a loop that belongs to neither.
"""

import argparse
import ctypes
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import KERNELS
from benchmarks.report import Targets, print_machine
from farm.records.candidate import Config, assignments

_TIE = 1.01  # the precision of the final comparison


@dataclass(frozen=True)
class Case:
    name: str
    size: int
    params: Mapping[str, Sequence[int]]
    formula: str

    @property
    def source(self) -> Path:
        return KERNELS / f"{self.name}.c"


CASES = (
    Case(
        "tiled_matmul",
        256,
        {"X": [1, 2, 4, 8, 16, 32, 64, 128], "Y": [16, 32, 64, 128, 256], "Z": [1, 2, 4, 8, 32]},
        "a @ b",
    ),
    Case(
        "transposed_sum",
        240,
        {"X": [2, 3, 4, 6, 8, 12, 24, 48], "Y": [24, 48, 80, 120, 240], "Z": [1, 2, 3, 4, 6]},
        "a + b.T",
    ),
)


def _timed(command: Sequence[str | Path], folder: Path) -> tuple[float, Any]:
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env={**os.environ, "FARM_CACHE": str(folder)}, capture_output=True)
    if done.returncode:
        raise SystemExit(done.stderr.decode())
    return time.perf_counter() - start, json.loads(done.stdout)


def _farm(case: Case, folder: Path) -> tuple[float, Config]:
    (folder / "ref.py").write_text(f"def expected(a, b):\n    return {case.formula}\n")
    lines = [f'name = "{case.name}"', 'target = "c"', f"source = {json.dumps(str(case.source))}", 'entry = "work"']
    lines += ['reference = "ref.py:expected"', f"shapes = [{{ SIZE = {case.size} }}]", "[params]"]
    lines += [f"{name} = {values}" for name, values in case.params.items()]
    for name, role in (("out", "out"), ("a", "in"), ("b", "in")):
        lines += ["[[args]]", f'name = "{name}"', 'dtype = "float32"', 'shape = ["SIZE", "SIZE"]', f'role = "{role}"']
    (folder / "spec.toml").write_text("\n".join(lines))
    seconds, (result,) = _timed(
        [sys.executable, "-m", "farm", "tune", "spec.toml", "--trials", "200", "--json"], folder
    )
    trials = _timed([sys.executable, "-m", "farm", "trials", "--status", "ok", "--json"], folder)[1]
    assert sum(trial["purpose"] == "search" for trial in trials) == 200
    return seconds, result["config"]


def _kernel_tuner(case: Case, folder: Path) -> tuple[float, Config]:
    job = {"name": case.name, "size": case.size, "params": case.params, "source": str(case.source)}
    seconds, result = _timed(
        [sys.executable, "-P", Path(__file__).with_name("kernel_tuner_side.py"), json.dumps(job)], folder
    )
    assert result["tried"] == 200
    return seconds, result["config"]


def _time_ratio(case: Case, configs: Sequence[Config], folder: Path) -> float:
    """The first config's time over the second's."""
    if configs[0] == configs[1]:
        return 1.0
    functions = []
    for index, config in enumerate(configs):
        macros = [f"-D{name}={value}" for name, value in {**config, "SIZE": case.size}.items()]
        library = folder / f"{index}.so"
        subprocess.run(
            ["gcc", "-O3", "-march=native", "-shared", "-fPIC", *macros, case.source, "-o", library], check=True
        )
        functions.append(ctypes.CDLL(str(library)).work)
    arrays = [np.ones(case.size**2 + 16, np.float32) for _ in range(3)]
    pointers = [ctypes.c_void_p(-(-array.ctypes.data // 64) * 64) for array in arrays]
    ratios = []
    for turn in range(1000):
        seconds = [0.0, 0.0]
        for index in (turn % 2, 1 - turn % 2):
            start = time.perf_counter()
            functions[index](*pointers)
            seconds[index] = time.perf_counter() - start
        ratios.append(seconds[0] / seconds[1])
    return statistics.median(ratios)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print_machine()
    print(f"Kernel Tuner {metadata.version('kernel_tuner')}")
    targets = Targets()
    for case in CASES:
        walls, winners = [], []
        for _ in range(rounds):
            with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
                (our_s, our_config), (their_s, their_config) = (
                    _farm(case, Path(ours)),
                    _kernel_tuner(case, Path(theirs)),
                )
                winners.append(_time_ratio(case, [our_config, their_config], Path(ours)))
            walls.append(our_s / their_s)
            print(
                f"{case.name}: farm {our_s:.1f} s, {assignments(our_config)}; Kernel Tuner {their_s:.1f} s, "
                f"{assignments(their_config)}; winner's time {winners[-1]:.3f}x"
            )
        targets.at_most("wall time over Kernel Tuner's, median", statistics.median(walls), 0.75)
        targets.at_most("winner's time over Kernel Tuner's, median", statistics.median(winners), _TIE)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
