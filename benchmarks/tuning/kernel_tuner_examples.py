"""Runs Kernel Tuner's own example scripts with their import changed, CUDA ones on the emulator.

The examples are not in its package: clone github.com/KernelTuner/kernel_tuner and name its folder `examples`. They are
copied, and their sizes and long lists of values are made smaller by substitution.
"""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.measuring import new_folder
from benchmarks.report import Names, benchmark, targets

_IMPORTS = {
    r"from kernel_tuner import (?=(tune|run)_kernel)": "from farm.kernel_tuner import ",
    r"\bkernel_tuner\.(?=(tune|run)_kernel\()": "farm.kernel_tuner.",
    r"(?m)^import kernel_tuner$": "import kernel_tuner, farm.kernel_tuner",
}
# In the scripts and in the kernels, some of which have the size in them.
_SIZES = {
    r"\b[18]0000000\b": "40000",
    r"72\*1024\*1024": "72*1024",
    r"\b4096\b": "128",
    r"\b2048\b": "64",
}
_LIST = r"(?m)^(\s*tune_params\[.%s.\] *= *\[(?:.* for .*|(?:\d+, *){3,}\d+)\])(?=\s*(#.*)?$)"
# A filter's size changes the right output, so configs with another than the default's would count as wrong.
_SPACES = {_LIST % r"(?:filter_\w+|tile_size_x)": r"\1[:1]", _LIST % r"(?!filter_|tile_size_x)\w+": r"\1[:3:2]"}
_TIMEOUT_S = 900


def _substituted(text: str, substitutions: dict[str, str]) -> str:
    for pattern, replacement in substitutions.items():
        text = re.sub(pattern, replacement, text)
    return text


def _stopped_by(script: Path) -> str | None:
    """A script that only defines tests is given to pytest. One that has a config rejected does not count."""
    is_test = "\ndef test_" in script.read_text() and "__main__" not in script.read_text()
    command = [sys.executable, *(["-m", "pytest", "-qrs", "--tb=line"] if is_test else []), script.name]
    device = "emulator:sm_80" if script.parent.name.startswith("cuda") else ""
    environment = {**os.environ, "FARM_DEVICE": device, "FARM_DB": f"{script.stem}.db"}
    try:
        done = subprocess.run(
            command, cwd=script.parent, env=environment, capture_output=True, text=True, timeout=_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        return f"it takes over {_TIMEOUT_S} s"
    reasons: list[str] = re.findall(r"(?m)^(?:SKIPPED .*|\S*Error\b.*|E .*)", done.stdout + done.stderr)
    if done.returncode or (is_test and reasons):
        return (reasons or [f"exit status {done.returncode}"])[-1][:300]
    wrong = re.search(r"\d+ configs? gave wrong results.{,200}", done.stderr)
    return wrong[0] if wrong else None


@benchmark
def main(examples: Path, names: Names = None) -> None:
    """NAMES picks scripts, such as cuda/matmul.py."""
    folder = shutil.copytree(examples, new_folder() / "examples")
    for path in folder.rglob("*"):
        if path.suffix in (".py", ".cu", ".cl"):
            own = _IMPORTS | _SPACES if path.suffix == ".py" else {}
            path.write_text(_substituted(path.read_text(), _SIZES | own))
    scripts = [path for path in sorted(folder.rglob("*.py")) if "farm.kernel_tuner" in path.read_text()]
    scripts = [path for path in scripts if not names or str(path.relative_to(folder)) in names]
    running = 0
    for script in scripts:
        began, reason = time.monotonic(), _stopped_by(script)
        running += reason is None
        print(f"{script.relative_to(folder)!s:40} {time.monotonic() - began:4.0f} s  {reason or 'runs'}", flush=True)
    targets.at_least(f"scripts that run, of {len(scripts)}", running, min(10, len(scripts)))
