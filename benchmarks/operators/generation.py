"""Times generating a candidate's source beside compiling it, for configs of every generated spec in `configs/`."""

import multiprocessing
import random
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import CONFIGS
from benchmarks.report import benchmark, targets
from farm.records.candidate import Candidate, assignments
from farm.records.device import DeviceType
from farm.records.job import BuildJob
from farm.spec.loading import load_kernel
from farm.spec.problem import Problem
from farm.targets.c import toolchain as c_toolchain
from farm.workers.building.generated import generate
from tests.fuzz.running import ptx_of

COUNT, TURNS = 5, 3  # the default, and random ones


def _share(job: BuildJob) -> float:
    """For CUDA only NVRTC counts as compiling, and not ptxas."""
    assert job.recipe is not None
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        written, source = generate(job, job.recipe)
        generated = time.perf_counter()
        if job.target == "c":
            c_toolchain.build(written, Path(folder))
        else:
            ptx_of(source, 86)
        return (generated - began) / (time.perf_counter() - generated)


@benchmark
def main() -> None:
    generator, shares = random.Random(0), dict[str, dict[str, float]]()
    for path in sorted((CONFIGS / "generated").glob("*.toml")):
        kernel = load_kernel(path)
        model = DeviceType(kernel.target.runner("sm_86").devices("sm_86")[0], "")
        space = (problem := Problem(kernel, kernel.shapes(None)[0])).space(model)
        for config in (space.default, *(space.sample(generator) for _ in range(COUNT - 1))):
            job = problem.build_job(Candidate.of(config), model)
            if job.target not in shares:  # a worker loads the templates and the compiler once
                _share(job)
            # As in a worker, each is a new child, and so remembers nothing of the last.
            with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
                share = statistics.median(pool.map(_share, [job] * TURNS, chunksize=1))
            shares.setdefault(job.target, {})[f"{problem} {assignments(config)}"] = share
    for target, found in shares.items():
        worst = max(found, key=found.__getitem__)
        print(f"{target}: {len(found)} configs; median {statistics.median(found.values()):.2f}; worst: {worst}")
        targets.at_most("generating over compiling, at worst", found[worst], 1)
