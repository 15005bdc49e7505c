"""Tunes configs/sgemm.toml from an empty store and build cache, and compares each winner with OpenBLAS."""

from benchmarks.operators import openblas  # isort: skip  (before NumPy is loaded)

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

import farm
from benchmarks import CONFIGS
from benchmarks.report import Targets, print_machine
from farm.records.candidate import assignments
from farm.text.options import parse_shape

SQUARE = "M=1024,N=1024,K=1024"
# Primes, so that no tile divides them.
ODD = ("M=307,N=311,K=313", "M=1499,N=331,K=709", "M=401,N=1493,K=1201", "M=1013,N=997,K=353")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", default="90s", help="of tuning, for each case")
    parser.add_argument("--shape", action="append", help="in place of the usual cases; may be repeated")
    parser.add_argument("--threads", type=int, default=1, help="for --shape")
    options = parser.parse_args()
    cases = [(shape, options.threads) for shape in options.shape or ()]
    print_machine()
    print(openblas.peer())
    targets = Targets()
    for text, threads in cases or [(SQUARE, 1), *((shape, 1) for shape in ODD), (SQUARE, 2), (ODD[2], 2)]:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(shutil.copytree(CONFIGS, Path(temporary, "configs")))
            os.environ["FARM_CACHE"] = temporary
            spec, db = folder / "sgemm.toml", folder / "farm.db"
            spec.write_text(spec.read_text().replace("threads = 1", f"threads = {threads}"))
            (result,) = farm.tune(spec, shape=parse_shape(text), time=options.time, db=db)
            figures = openblas.compare(db, result.shape, result.device)
        print(
            f"\n{text}, threads {threads}: {assignments(result.config)}\n"
            f"  {figures.ours_gflops:.1f} GFLOP/s, OpenBLAS {figures.openblas_gflops:.1f}: {figures.ratio:.2f}x; "
            f"{figures.share_of_peak:.0%} of the peak of {figures.peak_gflops:.1f}; {result.speedup:.2f}x the default"
        )
        if threads == 1:
            targets.at_least("ratio to OpenBLAS", figures.ratio, 0.9 if text == SQUARE else 0.8)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
