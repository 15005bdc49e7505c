"""Runs seeded random sm_90 kernels on the emulator, with all its checks, and compares them with the evaluator."""

from benchmarks.operators.fuzz import agreements
from benchmarks.report import benchmark, targets


@benchmark
def main(count: int = 500, first: int = 0, processes: int | None = None) -> None:
    """Each is a random config of a random product. The data are whole numbers, so each must agree exactly."""
    agreed = agreements([("sm_90", first + at, False) for at in range(count)], processes)["sm_90"]
    targets.at_least("kernels with wgmma and TMA that agree, with no finding", agreed, 500)
    targets.at_most("kernels that do not", count - agreed, 0)
