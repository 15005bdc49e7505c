"""ResNet-50 and MiniLM at -O2, as today's code compiles them and as the last release did, timed in turns.

It needs a git clone, and for its first run what `benchmarks.models.versus_onnx_runtime` needs.
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import farm
from benchmarks import ROOT
from benchmarks.models.versus_onnx_runtime import CASES, fetched, race
from benchmarks.report import Targets, print_machine
from benchmarks.tuning.startup import BASELINE
from tests.support.networks import require_agreement


def _compiled(tree: Path, name: str, model: Path, to: Path) -> Path:
    dims = [f"--dim={symbol}={size}" for symbol, size in (CASES[name].dims or {}).items()]
    command = [sys.executable, "-P", "-m", "farm", "compile", str(model), "-O2", *dims, "--to", str(to)]
    environment = {**os.environ, "PYTHONPATH": str(tree)}
    subprocess.run([*command, "--db", f"{to}.db"], env=environment, check=True, stdout=subprocess.DEVNULL)
    return to


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["resnet-50", "minilm"], help=f"of {', '.join(CASES)}")
    parser.add_argument("--models", type=Path, default=Path("build/models"), help="where the models are kept")
    options, targets = parser.parse_args(), Targets()
    print_machine()
    with tempfile.TemporaryDirectory() as old, tempfile.TemporaryDirectory() as outputs:
        archive = subprocess.run(["git", "archive", BASELINE], cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        for name in options.names:
            print(name, flush=True)
            path, inputs, calls = fetched(name, options.models), CASES[name].inputs(), {}
            for label, tree in ((BASELINE, Path(old)), ("today", ROOT)):
                model = farm.load(_compiled(tree, name, path, Path(outputs, f"{name}-{label}")))
                calls[label] = functools.partial(model, **inputs)
                require_agreement(path, inputs, calls[label]())
            targets.at_least(f"{name}: speed over {BASELINE}'s", race(calls)["today"], 0.97)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
