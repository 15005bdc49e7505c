"""Tunes matmuls and convolutions of seeded random shapes, and times each winner beside OpenBLAS and torch."""

from benchmarks.operators import openblas  # isort: skip  (it settles OpenBLAS's environment before NumPy loads)

import statistics

import torch

from benchmarks.operators.cases import LIBRARY, random_case
from benchmarks.operators.versus_libraries import compare
from benchmarks.report import Names, benchmark, targets


@benchmark
def main(names: Names = None, count: int = 24, time: float = 30, threads: int = 1, seed: int = 0) -> None:
    """NAMES are numbers of shapes, from 0, or layer_norm. --time 0 times the defaults."""
    print(f"{openblas.peer()}; torch {torch.__version__}")
    names = names or [*map(str, range(count)), "layer_norm"]
    if found := [compare(random_case(seed, int(name)), time, threads) for name in names if name != "layer_norm"]:
        best = [each["best peer"] for each in found]
        mean = statistics.geometric_mean(best)
        targets.at_least(f"geometric mean of {len(found)} over the better of OpenBLAS and torch", mean, 1.25)
        targets.at_least("the worst case", min(best), 1)
        untuned = statistics.geometric_mean(each["best peer"] / each["default"] for each in found)
        print(f"       the same mean for the defaults: {untuned:.3g}")
    if "layer_norm" in names:
        ratios = compare(next(case for case in LIBRARY if case.op == "layer_norm"), time, threads)
        targets.at_least("layer_norm's winner over its default", ratios["default"], 1)
