"""Runs other people's Triton kernels, unedited, under `farm check`, and compares their results with torch's."""

import json
from pathlib import Path

from benchmarks import ROOT
from benchmarks.measuring import new_folder, run_python
from benchmarks.report import Names, benchmark, targets


@benchmark
def main(folder: Path, names: Names = None, device: str = "emulator:sm_80") -> None:
    """FOLDER has Triton's `tutorials`, and the unpacked wheels of liger-kernel, fla-core, einops and vllm.

    NAMES are the first letters of the cases to run, such as `liger` or `tutorial_add`.
    """
    scratch, script = new_folder(), ROOT / "tests/corpus/triton_libraries.py"
    command = ("-m", "farm", "check", script, "--device", device, "--json", "--", folder.resolve(), "errors.json")
    seconds, report = run_python(scratch, *command, *(names or ()), status=lambda report: int(not report["ok"]))
    errors = json.loads((scratch / "errors.json").read_text())
    for name, error in errors.items():
        print(f"{name:<28}{error if isinstance(error, str) else f'its error is {error:.2g} of the tolerance'}")
    doubted = [each for each in report["checks"] if each["status"] in ("fault", "unchecked")]
    for each in doubted:
        print(f"{each['status']}: {each['kernel']}: {each['file']}:{each['line']}: {each['reason']}")
    kernels = {each["kernel"] for each in report["checks"]}
    print(f"{len(report['checks'])} checks of {len(kernels)} kernels in {seconds:.0f} s")
    agreeing = [name for name, error in errors.items() if not isinstance(error, str) and error <= 1]
    targets.at_most(f"of {len(errors)} cases, those that fail or differ from torch", len(errors) - len(agreeing), 0)
    targets.at_most("checks that blame a kernel, or leave it unchecked", len(doubted), 0)
    if not names:
        count = sum(name.startswith(("liger", "fla")) for name in agreeing)
        targets.at_least("operators of Liger and flash-linear-attention that agree", count, 15)
