"""What checking leaders and the winner on the data sets adds to a run of 200 trials.

Each spec is tuned with the checks and without them, in turns, from an empty store and cache. `random` with one seed
gives both the same candidates.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import CONFIGS, KERNELS
from benchmarks.report import Targets, print_machine
from tests.support.specs import arrays, write_toml

_WITHOUT = "from farm.tuning.measurer import Measurer; Measurer.data_sets = (); from farm.__main__ import main; main()"


def _small_spec(folder: Path) -> Path:
    (folder / "reference.py").write_text("def expected(a, b):\n    return a + b.T\n")
    keys = {"source": str(KERNELS / "transposed_sum.c"), "entry": "work", "reference": "reference.py:expected"}
    params = {"X": [1, 2, 3, 4, 5, 6, 8, 10, 12, 16], "Y": [8, 16, 24, 48, 120], "Z": [1, 2, 4, 8]}
    args = arrays(["out", "a", "b"], ["SIZE", "SIZE"])
    return write_toml(
        folder / "small.toml", name="small", target="c", args=args, params=params, shapes=[{"SIZE": 240}], **keys
    )


def _seconds(arguments: list[str], seed: int, is_checked: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        program = [sys.executable, "-P", *(["-m", "farm"] if is_checked else ["-c", _WITHOUT])]
        command = [*program, "tune", *arguments, "--trials", "200", "--strategy", "random", "--seed", str(seed)]
        environment, began = {**os.environ, "FARM_CACHE": folder, "FARM_DB": "farm.db"}, time.perf_counter()
        subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
        return time.perf_counter() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="small, sgemm, generated or emulated (default: all)")
    parser.add_argument("--rounds", type=int, default=3)
    options, targets = parser.parse_args(), Targets()
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        cases = {
            "small": [str(_small_spec(Path(folder)))],
            "sgemm": [str(CONFIGS / "sgemm.toml")],
            "generated": [str(CONFIGS / "generated" / "conv2d.toml"), "--shape", "N=1,C=64,H=56,W=56,F=64,R=3,S=3"],
            "emulated": [
                str(CONFIGS / "sgemm_cuda.toml"),
                "--device",
                "emulator:sm_86",
                "--shape",
                "M=256,N=256,K=256",
            ],
        }
        for name in options.names or cases:
            rounds = [[_seconds(cases[name], seed, each) for each in (True, False)] for seed in range(options.rounds)]
            print(f"{name}: " + "; ".join(f"{ours:.1f} s against {bare:.1f} s" for ours, bare in rounds))
            targets.at_most(f"{name}, with the checks over without", statistics.median(a / b for a, b in rounds), 1.1)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
