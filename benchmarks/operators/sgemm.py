"""Tunes configs/sgemm.toml from an empty store and build cache, and compares each winner with OpenBLAS."""

from benchmarks.operators import openblas  # isort: skip  (before NumPy is loaded)

import os
import shutil

import farm
from benchmarks import CONFIGS
from benchmarks.measuring import new_folder
from benchmarks.report import benchmark, targets
from farm.records.candidate import assignments
from farm.text.options import parse_shape

SQUARE = "M=1024,N=1024,K=1024"
# Primes, so that no tile divides them.
ODD = ("M=307,N=311,K=313", "M=1499,N=331,K=709", "M=401,N=1493,K=1201", "M=1013,N=997,K=353")


@benchmark
def main(time: str = "90s", shape: list[str] | None = None, threads: int = 1) -> None:
    """--time is for each case. --shape may be repeated, and with --threads takes the place of the usual cases."""
    cases = [(each, threads) for each in shape or ()]
    print(openblas.peer())
    for text, threads in cases or [(SQUARE, 1), *((each, 1) for each in ODD), (SQUARE, 2), (ODD[2], 2)]:
        folder = shutil.copytree(CONFIGS, new_folder() / "configs")
        os.environ["FARM_CACHE"] = str(folder.parent)
        spec, db = folder / "sgemm.toml", folder / "farm.db"
        spec.write_text(spec.read_text().replace("threads = 1", f"threads = {threads}"))
        (result,) = farm.tune(spec, shape=parse_shape(text), time=time, db=db)
        figures = openblas.compare(db, result.shape, result.device)
        print(
            f"\n{text}, threads {threads}: {assignments(result.config)}\n"
            f"  {figures.ours_gflops:.1f} GFLOP/s, OpenBLAS {figures.openblas_gflops:.1f}: {figures.ratio:.2f}x; "
            f"{figures.share_of_peak:.0%} of the peak of {figures.peak_gflops:.1f}; {result.speedup:.2f}x the default"
        )
        if threads == 1:
            targets.at_least("ratio to OpenBLAS", figures.ratio, 0.9 if text == SQUARE else 0.8)
