"""Counts the planted bugs that `farm check` finds, and the sound twins of their kernels that it blames."""

from typing import Any

from benchmarks.measuring import new_folder, run_python
from benchmarks.report import benchmark, targets
from tests.mutants.triton_scores import KINDS, SCRIPT, faults_of, is_found


def _checked(device: str, names: list[str]) -> Any:
    command = ("-m", "farm", "check", SCRIPT, "--device", device, "--json", "--", *names)
    seconds, report = run_python(new_folder(), *command, status=lambda report: int(not report["ok"]))
    print(f"{len(report['checks'])} checks in {seconds:.0f} s")
    return report


@benchmark
def main(device: str = "emulator:sm_80") -> None:
    """A bug counts as found only if its kind and its line are right."""
    faulty, sound = _checked(device, list(KINDS)), _checked(device, [f"{name}:sound" for name in KINDS])
    for name, kind in KINDS.items():
        twin = "BLAMED" if faults_of(name, sound) else "passed"
        print(f"{name:<28}{kind:<15}{'found ' if is_found(name, faulty) else 'MISSED'}  its sound twin {twin}")
    found = sum(is_found(name, faulty) for name in KINDS)
    targets.at_least(f"of {len(KINDS)} bugs, those found", found, len(KINDS) - 1)
    targets.at_most(
        "checks of sound kernels that did not pass", sum(each["status"] != "ok" for each in sound["checks"]), 0
    )
