"""How well the emulator's estimates rank configs that were measured on an A100.

The kernel and the times are from the FAIR Benchmark Hub for Auto-Tuning, by Floris-Jan Willemsen, Rob V. van
Nieuwpoort and Ben van Werkhoven (doi:10.5281/zenodo.15364124). Each config is also checked against NumPy.
"""

import concurrent.futures
import csv
import gzip
import itertools
import random
from pathlib import Path

from scipy import stats

from benchmarks.measuring import new_folder
from benchmarks.report import benchmark, targets
from farm.records.device import Device
from farm.records.job import Build
from farm.records.measurement import Measurement
from tests.support.rig import Rig
from tests.support.specs import convolution_spec

PARAMETERS = ("block_size_x", "block_size_y", "tile_size_x", "tile_size_y", "read_only", "use_padding")


@benchmark
def main(shared: Path, rows: int = 120, seed: int = 0) -> None:
    """SHARED is the folder with kernels/ and spaces/."""
    with gzip.open(shared / "spaces/convolution/A100.csv.gz", "rt") as file:
        usable = [row for row in csv.DictReader(file) if row["use_shmem"] == "1" and row["time_ms"]]
    drawn = random.Random(seed).sample(usable, rows)
    with Rig(convolution_spec(shared, new_folder()), emulate="sm_80") as rig:
        report = rig.node.report()

        def estimate(row: dict[str, str], device: Device) -> Measurement:
            built: Build | Measurement = rig.build(**{name: int(row[name]) for name in PARAMETERS})
            return built if isinstance(built, Measurement) else rig.check(built, device)

        with concurrent.futures.ThreadPoolExecutor(report.cores) as pool:
            results = list(pool.map(estimate, drawn, itertools.cycle(report.devices)))
    for row, result in zip(drawn, results, strict=True):
        if result.status != "ok":
            print(f"{[row[name] for name in PARAMETERS]}: {result.status}: {result.error}")
    pairs = [(its.time_ms, float(row["time_ms"])) for row, its in zip(drawn, results, strict=True) if its.time_ms]
    estimated, measured = zip(*pairs, strict=True)
    errors = sorted(estimate / time for estimate, time in pairs)
    print(f"{len(pairs)} of {rows} rows, drawn from {len(usable)}, agree with NumPy in the sampled blocks")
    print(f"Spearman's rank correlation of estimated with measured: {stats.spearmanr(estimated, measured)[0]:.2f}")
    deciles = ", ".join(f"{errors[len(errors) * at // 10]:.2f}" for at in (1, 5, 9))
    print(f"estimated over measured: {deciles} (deciles 1, 5, 9)")
    print(f"the config with the least estimate is {min(pairs)[1] / min(measured):.2f}x as slow as the best of these")
    targets.at_most("rows that do not agree", rows - len(pairs), 0)
