"""The memory and the start-up of a sweep of 5,000 tasks, beside one of 500. It needs root.

Both run for the same short time on simulated devices, with the real search, Ray and Postgres.
"""

from benchmarks.report import benchmark, targets
from benchmarks.sweep.rig import rig, write_sweep

_DEVICES, _TRIAL_S = 32, 0.1


@benchmark
def main(seconds: float = 60, shapes: int = 50) -> None:
    """--shapes is the number that each spec has."""
    found = []
    with rig(_DEVICES, 1) as its:
        for tasks in (500, 5000):
            sweep = its.sweep(write_sweep(tasks, max(tasks // shapes, 1), time=seconds), _TRIAL_S)
            found.append((sweep.peak_bytes, start_s := min(began for began, _ in sweep.jobs)))
            print(
                f"{tasks:,} tasks: the first job on a device after {start_s:.1f} s; at most "
                f"{sweep.peak_bytes / 2**20:.0f} MiB in the coordinator and Ray's driver; "
                f"{len(sweep.summary['results'])} results and {len(sweep.trials):,} trials in {sweep.wall_s:.0f} s"
            )
    for what, few, many in zip(("memory", "start-up"), *found, strict=True):
        targets.at_most(f"{what}, 5,000 tasks over 500", many / few, 2)
