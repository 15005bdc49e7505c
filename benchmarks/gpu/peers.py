"""Times a winner beside cuBLAS and under Triton's `do_bench`, in this process."""

import contextlib
import importlib.util
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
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

Peers = Callable[[Any, list[Any]], dict[str, Callable[[], Any]]]  # from torch, and a tensor for each argument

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


def _side_by_side(tuned: Tuned, peers_of: Peers) -> dict[str, float]:
    """The time of `ours`, and of each peer. All are queued behind a delay, and take turns."""
    with _loaded(tuned) as (context, ours, problem), contextlib.ExitStack() as stack:
        kernels = {"ours": ours}
        if torch := _torch():
            torch.set_float32_matmul_precision("highest")
            torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
            torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
            stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(context.stream)))
            arrays = (arg for arg in problem.args if arg.shape)
            tensors = [2 * torch.rand(arg.shape, device="cuda", dtype=getattr(torch, arg.dtype)) - 1 for arg in arrays]
            for name, call in peers_of(torch, tensors).items():
                call()  # a library's first call loads it
                kernels[name] = Launches(context, [call], ours.resets)
        taken = sampling.take_samples(
            [each.time for each in kernels.values()], SamplingPlan(20, 200, 500, 0.002), CudaRunner.MIN_SAMPLE_MS
        )
    return {name: timing.typical(samples) for name, (_, samples) in zip(kernels, taken, strict=True)}


def _figures(times: dict[str, float], peer: str, target: float) -> dict[str, Any]:
    if peer not in times:
        return {"side_by_side_ms": times["ours"], peer.lower(): NO_TORCH}
    ratio, others = (
        times[peer] / times["ours"],
        {f"{name.lower()}_ms": ms for name, ms in times.items() if name != "ours"},
    )
    return {"side_by_side_ms": times["ours"], **others, **judged(f"speed over {peer}", ratio, ratio >= target, target)}


def versus_cublas(tuned: Tuned, target: float, with_triton: bool = False) -> dict[str, Any]:
    """cuBLAS has no TF32, and sums in float32."""

    def peers_of(torch: Any, tensors: list[Any]) -> dict[str, Callable[[], Any]]:
        a, b, c = tensors
        found = {"cuBLAS": lambda: torch.matmul(a, b, out=c)}
        if with_triton and importlib.util.find_spec("triton"):
            from benchmarks.gpu.triton_matmul import tuned_matmul

            found["Triton"] = tuned_matmul(a, b, c, torch.cuda.get_device_properties(0).multi_processor_count)
            torch.testing.assert_close(c, a @ b, rtol=0.03, atol=0.03 * a.shape[1] ** 0.5)
        return found

    times = _side_by_side(tuned, peers_of)
    skipped = {"triton": f"{NO_TORCH}, and Triton"} if with_triton and "Triton" not in times else {}
    return _figures(times, "cuBLAS", target) | skipped


def versus_torch_gelu(tuned: Tuned) -> dict[str, Any]:
    """torch adds the bias within cuBLAS, and then runs the exact GELU as a second kernel."""

    def peers_of(torch: Any, tensors: list[Any]) -> dict[str, Callable[[], Any]]:
        x, w, bias, y = tensors
        return {"torch": lambda: torch.ops.aten.gelu_(torch.addmm(bias, x, w, out=y))}

    return _figures(_side_by_side(tuned, peers_of), "torch", 1.0)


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
