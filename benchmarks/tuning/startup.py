"""`farm tune --trials 1` on a small C spec, beside the last release that started a Ray of its own.

Each run is a new process with an empty store and an empty cache, and the two take turns. It needs a git clone.
"""

import statistics
from pathlib import Path

from benchmarks import KERNELS, ROOT
from benchmarks.measuring import new_folder, run_python
from benchmarks.report import benchmark, targets
from tests.support import release
from tests.support.specs import square_spec

_ROUNDS = 9


def _seconds(tree: Path) -> float:
    folder, params = new_folder(), {"X": [8, 4], "Y": [24, 48], "Z": [1, 2]}
    spec = square_spec(folder / "spec.toml", KERNELS / "transposed_sum.c", 240, "a + b.T", params=params)
    return run_python(folder, "-m", "farm", "tune", spec, "--trials", 1, "--json", PYTHONPATH=str(tree))[0]


@benchmark
def main() -> None:
    with release.checkout() as old:
        _, *rounds = ([_seconds(tree) for tree in (ROOT, old)] for _ in range(1 + _ROUNDS))
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"farm tune --trials 1: {ours:.2f} s; at {release.COMMIT}: {theirs:.2f} s")
    targets.at_most(f"time over {release.COMMIT}'s", ours / theirs, 0.5)
