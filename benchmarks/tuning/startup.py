"""`farm tune --trials 1` on a small C spec, beside the last release that started a Ray of its own.

Each run is a new process with an empty store and an empty cache, and the two take turns. It needs a git clone.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import KERNELS, ROOT
from benchmarks.report import Targets, print_machine
from tests.support.specs import arrays, write_toml

BASELINE = "6466f5a"
_ROUNDS = 9


def _seconds(tree: Path) -> float:
    with tempfile.TemporaryDirectory() as name:
        Path(name, "reference.py").write_text("def expected(a, b):\n    return a + b.T\n")
        keys = {"source": str(KERNELS / "transposed_sum.c"), "entry": "work", "reference": "reference.py:expected"}
        space = {"params": {"X": [8, 4], "Y": [24, 48], "Z": [1, 2]}, "shapes": [{"SIZE": 240}]}
        args = arrays(["out", "a", "b"], ["SIZE", "SIZE"])
        spec = write_toml(Path(name, "spec.toml"), name="small", target="c", args=args, **keys, **space)
        environment = {**os.environ, "PYTHONPATH": str(tree), "FARM_CACHE": name}
        command, began = [sys.executable, "-P", "-m", "farm", "tune", str(spec), "--trials", "1"], time.perf_counter()
        subprocess.run([*command, "--db", "farm.db"], cwd=name, env=environment, check=True, capture_output=True)
        return time.perf_counter() - began


def main() -> int:
    print_machine()
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.run(["git", "archive", BASELINE], cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", old], check=True)
        _, *rounds = ([_seconds(tree) for tree in (ROOT, Path(old))] for _ in range(1 + _ROUNDS))
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"farm tune --trials 1: {ours:.2f} s; at {BASELINE}: {theirs:.2f} s")
    (targets := Targets()).at_most(f"time over {BASELINE}'s", ours / theirs, 0.5)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
