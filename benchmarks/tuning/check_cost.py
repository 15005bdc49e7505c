"""What checking leaders and the winner on the data sets adds to a run of 200 trials.

Each spec is tuned with the checks and without them, in turns, from an empty store and cache. `random` with one seed
gives both the same candidates.
"""

import statistics
from pathlib import Path

from benchmarks import CONFIGS, KERNELS
from benchmarks.measuring import new_folder, run_python
from benchmarks.report import Names, benchmark, targets
from tests.support.specs import square_spec

_WITHOUT = "from farm.tuning.measurer import Measurer; Measurer.data_sets = (); from farm.__main__ import main; main()"


def _seconds(spec: Path, options: str, seed: int, is_checked: bool) -> float:
    command = [*(["-m", "farm"] if is_checked else ["-c", _WITHOUT]), "tune", spec, *options.split(), "--json"]
    return run_python(new_folder(), *command, "--trials", 200, "--strategy", "random", "--seed", seed)[0]


@benchmark
def main(names: Names = None, rounds: int = 3) -> None:
    """The names are small, sgemm, generated and emulated."""
    params = {"X": [1, 2, 3, 4, 5, 6, 8, 10, 12, 16], "Y": [8, 16, 24, 48, 120], "Z": [1, 2, 4, 8]}
    small = square_spec(new_folder() / "small.toml", KERNELS / "transposed_sum.c", 240, "a + b.T", params=params)
    cases = {
        "small": (small, ""),
        "sgemm": (CONFIGS / "sgemm.toml", ""),
        "generated": (CONFIGS / "generated/conv2d.toml", "--shape N=1,C=64,H=56,W=56,F=64,R=3,S=3"),
        "emulated": (CONFIGS / "sgemm_cuda.toml", "--device emulator:sm_86 --shape M=256,N=256,K=256"),
    }
    for name in names or cases:
        times = [[_seconds(*cases[name], seed, each) for each in (True, False)] for seed in range(rounds)]
        print(f"{name}: " + "; ".join(f"{ours:.1f} s against {bare:.1f} s" for ours, bare in times))
        targets.at_most(f"{name}, with the checks over without", statistics.median(a / b for a, b in times), 1.1)
