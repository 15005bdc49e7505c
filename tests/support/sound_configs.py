"""Checks a spec's default and some random configs on all data sets, with sizes cut down for a GPU's stand-ins."""

import asyncio
import contextlib
import random
from pathlib import Path

from farm.records.candidate import Candidate, assignments
from farm.records.job import Build
from farm.spec.kernel import Kernel
from farm.spec.loading import load_kernel
from farm.spec.problem import Problem
from farm.tuning.measurer import Measurer
from farm.tuning.single_config import InProcessWorker, local_device_type
from farm.tuning.verification import Verifier
from farm.tuning.workloads import Workloads
from farm.workers.node import Node
from farm.workers.scratch import Scratch

_MOST_ON_A_STAND_IN, _MOST_IN_ALL = 160, 300_000


def _problem(kernel: Kernel) -> Problem:
    (shape, *_) = kernel.shapes(None)
    if kernel.target.device_kind in ("cuda", "metal"):
        most = _MOST_ON_A_STAND_IN if len(shape) > 1 else _MOST_IN_ALL
        shape = {name: min(size, most) for name, size in shape.items()}
    return Problem(kernel, shape)


async def failures(spec: Path, count: int) -> tuple[int, list[str]]:
    """How many configs ran, and what went wrong on any data set, be it one that is set aside."""
    kernel, generator = load_kernel(spec), random.Random(spec.name)
    problem, emulate = _problem(kernel), "sm_86" if kernel.target.emulator_module else None
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(contextlib.closing(Scratch())).path
        node = stack.enter_context(contextlib.closing(Node(kernel.target, folder, emulate=emulate)))
        workloads = stack.enter_context(contextlib.closing(Workloads(folder, node.forget)))
        space = problem.space(model := local_device_type(node, kernel.target, None))
        measurer, checked, found = Measurer(InProcessWorker(node, model), problem, model, workloads), 0, []
        verifier = Verifier(measurer, lambda: asyncio.sleep(0))  # the default is checked first anyway
        async with workloads.use(problem):
            for config in [space.default, *(space.sample(generator) or space.default for _ in range(count))]:
                if not isinstance(build := await measurer.build(candidate := Candidate.of(config)), Build):
                    continue
                if not (checked or kernel.has_reference):
                    measurer.judge_by(candidate, build)
                await verifier.check(candidate, build, kernel.method.timeout_s)
                if (rejection := verifier.rejection(build.code)) and rejection.status == "launch_error":
                    continue  # too large for the device
                checked += 1
                found += [
                    f"{assignments(config)}: {name}: {why}" for name, why in verifier.failures(build.code).items()
                ]
    return checked, found
