"""How well the emulator's estimates rank configs that were measured on an A100.

The kernel and the times are from the FAIR Benchmark Hub for Auto-Tuning, by Floris-Jan Willemsen, Rob V. van
Nieuwpoort and Ben van Werkhoven (doi:10.5281/zenodo.15364124). Each config is also checked against NumPy.
"""

import argparse
import concurrent.futures
import contextlib
import csv
import gzip
import random
import sys
import tempfile
from pathlib import Path

from scipy import stats

from farm.records.candidate import Candidate
from farm.records.device import Device, DeviceType
from farm.records.job import MeasureJob
from farm.records.measurement import Measurement
from farm.spec.loading import load_kernel
from farm.spec.problem import Problem
from farm.tuning.workloads import make_workload
from farm.workers.data import DataMaker
from farm.workers.node import Node
from tests.support.specs import convolution_spec

PARAMETERS = ("block_size_x", "block_size_y", "tile_size_x", "tile_size_y", "read_only", "use_padding")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, help="the folder with kernels/ and spaces/")
    parser.add_argument("--rows", type=int, default=120)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with gzip.open(options.shared / "spaces/convolution/A100.csv.gz", "rt") as file:
        usable = [row for row in csv.DictReader(file) if row["use_shmem"] == "1" and row["time_ms"]]
    rows = random.Random(options.seed).sample(usable, options.rows)
    with tempfile.TemporaryDirectory() as temporary, contextlib.ExitStack() as stack:
        folder = Path(temporary)
        kernel = load_kernel(convolution_spec(options.shared, folder))
        problem = Problem(kernel, kernel.shapes(None)[0])
        workload = make_workload(problem, stack.enter_context(contextlib.closing(DataMaker(folder)))).workload
        node = stack.enter_context(contextlib.closing(Node(kernel.target, folder, emulate="sm_80")))
        report = node.report()

        def estimate(row: dict[str, str], device: Device) -> Measurement:
            candidate = Candidate.of({name: int(row[name]) for name in PARAMETERS})
            built = node.build(problem.build_job(candidate, DeviceType(device, report.toolchain or "")))
            return (
                built
                if isinstance(built, Measurement)
                else node.measure(MeasureJob(workload, (built,), None), device)[0]
            )

        devices = [report.devices[index % len(report.devices)] for index in range(len(rows))]
        results = list(
            stack.enter_context(concurrent.futures.ThreadPoolExecutor(report.cores)).map(estimate, rows, devices)
        )
    for row, result in zip(rows, results, strict=True):
        if result.status != "ok":
            print(f"{[row[name] for name in PARAMETERS]}: {result.status}: {result.error}")
    pairs = [
        (result.time_ms, float(row["time_ms"])) for row, result in zip(rows, results, strict=True) if result.time_ms
    ]
    estimated, measured = zip(*pairs, strict=True)
    errors = sorted(estimate / time for estimate, time in pairs)
    print(f"{len(pairs)} of {len(rows)} rows, drawn from {len(usable)}, agree with NumPy in the sampled blocks")
    print(f"Spearman's rank correlation of estimated with measured: {stats.spearmanr(estimated, measured)[0]:.2f}")
    deciles = ", ".join(f"{errors[len(errors) * at // 10]:.2f}" for at in (1, 5, 9))
    print(f"estimated over measured: {deciles} (deciles 1, 5, 9)")
    print(f"the config with the least estimate is {min(pairs)[1] / min(measured):.2f}x as slow as the best of these")
    return len(rows) - len(pairs)


if __name__ == "__main__":
    sys.exit(min(main(), 1))
