"""Whole spaces of 200 C configs, in the farm and in Kernel Tuner: each a new process, with empty caches.

Both check every config against NumPy and keep their results on disk. Afterwards both winners are built
alike and timed, interleaved, by a loop that belongs to neither.
"""

import functools
import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np

from benchmarks import KERNELS
from benchmarks.measuring import aligned, c_library, in_turns, new_folder, run_python, seconds
from benchmarks.report import benchmark, targets
from farm.records.candidate import Config, assignments
from farm.targets.c.toolchain import native_flag
from tests.support.specs import square_spec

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


def _farm(case: Case) -> tuple[float, Config]:
    spec = square_spec((folder := new_folder()) / "spec.toml", case.source, case.size, case.formula, params=case.params)
    wall_s, (result,) = run_python(folder, "-m", "farm", "tune", spec, "--trials", 200, "--json")
    _, trials = run_python(folder, "-m", "farm", "trials", "--status", "ok", "--json")
    assert sum(trial["purpose"] == "search" for trial in trials) == 200
    return wall_s, result["config"]


def _kernel_tuner(case: Case) -> tuple[float, Config]:
    job = {"name": case.name, "size": case.size, "params": case.params, "source": str(case.source)}
    wall_s, result = run_python(new_folder(), Path(__file__).with_name("kernel_tuner_side.py"), json.dumps(job))
    assert result["tried"] == 200
    return wall_s, result["config"]


def _time_ratio(case: Case, ours: Config, theirs: Config) -> float:
    if ours == theirs:
        return 1.0
    pointers, calls = [aligned(np.ones(case.size**2)).ctypes for _ in range(3)], {}
    for side, config in (("ours", ours), ("theirs", theirs)):
        macros = [f"-D{name}={value}" for name, value in {**config, "SIZE": case.size}.items()]
        calls[side] = functools.partial(c_library(case.source, "-O3", native_flag(), *macros).work, *pointers)
    times = in_turns(seconds, calls, 1000)
    return float(np.median(times["ours"] / times["theirs"]))


@benchmark
def main(rounds: int = 3) -> None:
    print(f"Kernel Tuner {metadata.version('kernel_tuner')}")
    for case in CASES:
        walls, winners = [], []
        for _ in range(rounds):
            (our_s, our_config), (their_s, their_config) = _farm(case), _kernel_tuner(case)
            winners.append(_time_ratio(case, our_config, their_config))
            walls.append(our_s / their_s)
            print(
                f"{case.name}: farm {our_s:.1f} s, {assignments(our_config)}; Kernel Tuner {their_s:.1f} s, "
                f"{assignments(their_config)}; winner's time {winners[-1]:.3f}x"
            )
        targets.at_most("wall time over Kernel Tuner's, median", statistics.median(walls), 0.75)
        targets.at_most("winner's time over Kernel Tuner's, median", statistics.median(winners), _TIE)
