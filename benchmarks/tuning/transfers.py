"""The bytes that a trial of a 4096-cubed SGEMM moves between host and GPU, as the stand-in driver counts them.

NumPy does the product in the kernel's place. The checks are the real ones, on the emulator. It needs `make install`.
"""

import contextlib
import dataclasses
import sys
import tempfile
from pathlib import Path

from benchmarks import ROOT
from benchmarks.report import Targets
from farm.records.candidate import Candidate
from farm.records.device import DeviceType
from farm.records.job import Build, MeasureJob
from farm.spec.loading import load_kernel
from farm.spec.problem import Problem
from farm.tuning.race import search_plan
from farm.tuning.workloads import make_workload
from farm.workers.data import DataMaker
from farm.workers.node import Node

_SIZE = 4096


def main() -> int:
    kernel, moved = load_kernel(ROOT / "configs/sgemm_cuda.toml"), []
    problem = Problem(kernel, dict.fromkeys("MNK", _SIZE))
    with contextlib.ExitStack() as stack:
        log = (folder := Path(stack.enter_context(tempfile.TemporaryDirectory()))) / "log"
        environment = {"LD_LIBRARY_PATH": f"{sys.prefix}/standin", "PYTHONPATH": str(ROOT / "tests/standin")}
        environment |= {"STANDIN_GPUS": "Stand-in:sm_90", "STANDIN_GEMM": str(_SIZE), "STANDIN_LOG": str(log)}
        node = stack.enter_context(contextlib.closing(Node(kernel.target, folder, environment)))
        model = DeviceType((report := node.report()).devices[0], report.toolchain or "")
        workload = make_workload(problem, stack.enter_context(contextlib.closing(DataMaker(folder)))).workload
        workload = dataclasses.replace(workload, method=dataclasses.replace(workload.method, timeout_s=600))
        for change in ({}, {"BM": 128, "BN": 128, "TM": 8, "TN": 8, "STAGES": 2}):
            build = node.build(problem.build_job(Candidate.of({**problem.space(model).default, **change}), model))
            assert isinstance(build, Build), build
            log.write_text("")
            (measurement,) = node.measure(MeasureJob(workload, (build,), search_plan(None)), model.device)
            assert measurement.status == "ok", measurement.error
            lines = map(str.split, log.read_text().splitlines())
            moved.append(sum(int(words[2]) for words in lines if words[1] == "moved") / 2**20)
    print(f"the first trial moves {moved[0]:.1f} MiB, and the next {1024 * moved[1]:.1f} KiB, its cubin included")
    (targets := Targets()).at_most("MiB moved by a trial after the first", moved[1], 1)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
