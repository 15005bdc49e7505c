"""Runs all of ONNX's node tests, or many random graphs, of which the tests run only a share."""

import functools
import tempfile
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Literal

import typer

from benchmarks.measuring import new_folder
from benchmarks.report import Names, benchmark, targets
from tests.fuzz import batches, graphs
from tests.support import node_cases


def _run(checks: Mapping[object, Callable[[Path], None]]) -> None:
    failed = 0
    for name, check in checks.items():
        try:
            with tempfile.TemporaryDirectory() as folder:
                check(Path(folder))
        except Exception:
            failed += 1
            print(f"{name}: {traceback.format_exc(limit=-2)[-900:]}", flush=True)
    targets.at_most(f"failures among {len(checks)} cases", failed, 0)


@benchmark
def main(
    suite: Literal["nodes", "graphs", "batches"],
    operators: Names = None,
    target: str | None = None,
    level: Annotated[int, typer.Option("-O")] = 2,
    count: int = 0,
    first: int = 0,
) -> None:
    """With no --target, the NumPy evaluator runs each case. --count and --first choose the random graphs' seeds."""
    seeds, folder = range(first, first + (count or (300 if suite == "graphs" else 1000))), new_folder()
    if suite == "nodes":
        chosen = [case for case in node_cases.cases() if case.op in (operators or node_cases.OPERATORS)]
        print(f"{len({case.op for case in chosen})} operators")
        _run({case.name: functools.partial(node_cases.run_case, case, target=target, level=level) for case in chosen})
    elif suite == "graphs":
        _run({seed: functools.partial(graphs.check, seed, target=target) for seed in seeds})
    else:
        found = [batches.verdicts(seed, folder) for seed in seeds]
        print(f"rightly accepted: {found.count((True, True))}; rightly refused: {found.count((False, False))}")
        for what, verdict in (
            ("refused though their samples stay apart", (False, True)),
            ("wrongly accepted", (True, False)),
        ):
            print(f"{what}: {[seed for seed, its in zip(seeds, found, strict=True) if its == verdict]}")
        targets.at_most("wrongly accepted", found.count((True, False)), 0)
