"""Times a winner beside cuBLAS and under Triton's `do_bench`, in this process."""

import contextlib
import importlib.util
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.gpu.tuning import Tuned
from farm.records import timing
from farm.records.candidate import Candidate
from farm.records.device import DeviceType
from farm.records.job import SamplingPlan
from farm.records.kernel import Workload
from farm.spec.loading import load_kernel
from farm.spec.problem import Problem
from farm.targets.cuda import toolchain as cuda_toolchain
from farm.targets.cuda.context import GpuContext, context_of
from farm.targets.cuda.runner import CudaRunner
from farm.targets.cuda.timing import Launches
from farm.workers import sampling
from farm.workers.data import DataMaker
from farm.workers.data_source import DataSource
from farm.workers.session import open_session

NO_TORCH = "skipped: needs torch's CUDA build"


def _torch() -> Any:
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        return None
    return torch if torch.version.cuda and torch.cuda.is_available() else None


@contextlib.contextmanager
def _loaded(tuned: Tuned) -> Iterator[tuple[GpuContext, Launches, Problem]]:
    """The winner, on its own random data."""
    kernel = load_kernel(tuned.spec)
    device = next(each for each in CudaRunner.devices(None) if each.name == tuned.winner["device"])
    problem = Problem(kernel, kernel.shapes(None)[0])
    candidate = Candidate.of(tuned.winner["config"], tuple(tuned.winner["transforms"]))
    with tempfile.TemporaryDirectory() as name, contextlib.closing(DataMaker(folder := Path(name))) as maker:
        build = cuda_toolchain.build(problem.build_job(candidate, DeviceType(device, "")), folder)
        maker.make(workload := Workload(uuid.uuid4().hex, problem.args, problem.method), DataSource({}))
        with open_session(CudaRunner, device, workload, [build], folder / workload.key, folder) as session:
            session.checked_call(0, launches := session.load(0, build), second=False)
            assert isinstance(launches, Launches)
            yield context_of(device), launches, problem


def versus_cublas(tuned: Tuned, target: float) -> dict[str, Any]:
    """Both are queued behind a delay and take turns. cuBLAS has no TF32, and sums in float32."""
    with _loaded(tuned) as (context, ours, problem), contextlib.ExitStack() as stack:
        kernels = [ours]
        if torch := _torch():
            torch.set_float32_matmul_precision("highest")
            torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
            stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(context.stream)))
            (m, n, k), dtype = (problem.shape[name] for name in "MNK"), getattr(torch, problem.args[0].dtype)
            a, b = (2 * torch.rand(shape, device="cuda", dtype=dtype) - 1 for shape in ((m, k), (k, n)))
            c = a @ b
            kernels.append(Launches(context, [lambda: torch.matmul(a, b, out=c)], ours.resets))
        taken = sampling.take_samples(
            [each.time for each in kernels], SamplingPlan(20, 200, 500, 0.002), CudaRunner.MIN_SAMPLE_MS
        )
    ours_ms, *theirs_ms = (timing.typical(samples) for _, samples in taken)
    if not theirs_ms:
        return {"side_by_side_ms": ours_ms, "cublas": NO_TORCH}
    ratio = theirs_ms[0] / ours_ms
    return {
        "side_by_side_ms": ours_ms,
        "cublas_ms": theirs_ms[0],
        **judged("speed over cuBLAS", ratio, ratio >= target, target),
    }


def versus_do_bench(tuned: Tuned, trial_s: float) -> dict[str, Any]:
    """It flushes the cache before each call, so the spec must have been timed cold."""
    with _loaded(tuned) as (context, ours, _):
        if not (torch := _torch()) or not importlib.util.find_spec("triton"):
            ours.enqueue()
            return {"do_bench": f"{NO_TORCH}, and Triton"}
        do_bench = importlib.import_module("triton.testing").do_bench
        with torch.cuda.stream(torch.cuda.ExternalStream(context.stream)):
            do_bench(ours.enqueue)  # its first call starts Triton
            began = time.perf_counter()
            theirs_ms = do_bench(ours.enqueue, return_mode="median")
            theirs_s = time.perf_counter() - began
    gap, cost = abs(tuned.winner["time_ms"] / theirs_ms - 1), trial_s / theirs_s
    return {
        "do_bench_ms": theirs_ms,
        "do_bench_s": theirs_s,
        **judged("difference in time", gap, gap <= 0.03 or theirs_ms < 0.05, 0.03),
        **judged("device time of a trial over do_bench's", cost, cost <= 1, 1),
    }


def judged(what: str, figure: float, is_met: bool, target: float) -> dict[str, Any]:
    return {what: {"figure": figure, "target": target, "met": is_met}}
