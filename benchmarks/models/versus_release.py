"""ResNet-50 and MiniLM at -O2, as today's code compiles them and as the last release did, timed in turns.

It needs a git clone, and for its first run what `benchmarks.models.versus_onnx_runtime` needs.
"""

import functools
from pathlib import Path

import farm
from benchmarks import ROOT
from benchmarks.measuring import new_folder, run_python
from benchmarks.models.versus_onnx_runtime import CASES, fetched, race
from benchmarks.report import Names, benchmark, targets
from tests.support import release
from tests.support.networks import require_agreement


def _compiled(tree: Path, name: str, model: Path) -> Path:
    dims = [f"--dim={symbol}={size}" for symbol, size in (CASES[name].dims or {}).items()]
    command = ["-m", "farm", "compile", model.absolute(), "-O2", *dims, "--to", "out", "--json"]
    run_python(folder := new_folder(), *command, PYTHONPATH=str(tree))
    return folder / "out"


@benchmark
def main(names: Names = None, models: Path = Path("build/models")) -> None:
    """--models is the folder where the models are kept."""
    with release.checkout() as old:
        for name in names or ("resnet-50", "minilm"):
            print(name, flush=True)
            path, inputs, calls = fetched(name, models), CASES[name].inputs(), {}
            for label, tree in ((release.COMMIT, old), ("today", ROOT)):
                model = farm.load(_compiled(tree, name, path))
                calls[label] = functools.partial(model, **inputs)
                require_agreement(path, inputs, calls[label]())
            targets.at_least(f"{name}: speed over {release.COMMIT}'s", race(calls)["today"], 0.97)
