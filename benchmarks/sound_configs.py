"""Checks the default and some random configs of every spec in configs/ on all data sets. None may be rejected.

Each runs at its spec's first shape, with sizes cut down for the stand-ins of a GPU.
"""

import argparse
import asyncio
import contextlib
import random
import sys
import time
from pathlib import Path

from benchmarks.report import Targets, print_machine
from farm.records.candidate import Candidate, assignments
from farm.records.job import Build
from farm.spec.kernel import Kernel
from farm.spec.loading import load_kernel
from farm.spec.problem import Problem
from farm.tuning.measurer import Measurer
from farm.tuning.single_config import InProcessWorker, local_model
from farm.tuning.verification import Verifier
from farm.tuning.workloads import Workloads
from farm.workers.node import Node
from farm.workers.scratch import Scratch

CONFIGS = Path(__file__).parents[1] / "configs"
_MOST_ON_A_STAND_IN, _MOST_IN_ALL = 160, 300_000


def _problem(kernel: Kernel) -> Problem:
    (shape, *_) = kernel.shapes(None)
    if kernel.device_kind in ("cuda", "metal"):
        most = _MOST_ON_A_STAND_IN if len(shape) > 1 else _MOST_IN_ALL
        shape = {name: min(size, most) for name, size in shape.items()}
    return Problem(kernel, shape)


async def failures(spec: Path, count: int) -> tuple[int, list[str]]:
    """How many configs ran, and what went wrong on any data set, be it one that is set aside."""
    kernel, generator = load_kernel(spec), random.Random(spec.name)
    problem, emulate = _problem(kernel), "sm_86" if kernel.device_kind == "cuda" else None
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(contextlib.closing(Scratch())).path
        node = stack.enter_context(contextlib.closing(Node(kernel.spec.target, folder, emulate=emulate)))
        workloads = stack.enter_context(contextlib.closing(Workloads(folder, node.forget)))
        space = problem.space(model := local_model(node, kernel.spec.target, None))
        bench, checked, found = Measurer(InProcessWorker(node, model), problem, model, workloads), 0, []
        verifier = Verifier(bench, lambda: asyncio.sleep(0))  # the default is checked first anyway
        async with workloads.use(problem):
            for config in [space.default, *(space.sample(generator) or space.default for _ in range(count))]:
                if not isinstance(build := await bench.build(candidate := Candidate.of(config)), Build):
                    continue
                if not (checked or kernel.has_reference):
                    bench.judge_by(candidate, build)
                await verifier.check(candidate, build, kernel.method.timeout_s)
                if (rejection := verifier.rejection(build.code)) and rejection.status == "launch_error":
                    continue  # too large for the device
                checked += 1
                found += [
                    f"{assignments(config)}: {name}: {why}" for name, why in verifier.failures(build.code).items()
                ]
    return checked, found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="*", type=Path)
    parser.add_argument("--configs", type=int, default=12, help="random ones of each spec")
    options, total, failed = parser.parse_args(), 0, 0
    print_machine()
    for spec in options.specs or sorted(path for path in CONFIGS.rglob("*.toml") if path.name != "nightly.toml"):
        began, (checked, found) = time.monotonic(), asyncio.run(failures(spec, options.configs))
        print(f"{spec.name}: {checked} configs in {time.monotonic() - began:.0f} s", *found, sep="\n  ", flush=True)
        total, failed = total + checked, failed + len(found)
    (targets := Targets()).at_most(f"failures of {total} configs", failed, 0)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
