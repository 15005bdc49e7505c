"""Tunes cases with TVM MetaSchedule, and times them. It runs under the Python that has TVM.

It answers each line that it reads with one. A line of JSON, with an operator, a shape and seconds, has that tuned. An
empty line asks for the seconds of a call of the last winner.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from typing import Any

import numpy as np
import tvm
import tvm.s_tir.tensor_intrin  # half a minute, which is not held against it
from tvm import te, topi
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule

_BATCH = 16  # candidates between two looks at the clock
_TURN_S = 0.06


def _tensors(op: str, shape: dict[str, int]) -> list[Any]:
    if op == "matmul":
        a, b = te.placeholder((shape["M"], shape["K"]), name="A"), te.placeholder((shape["K"], shape["N"]), name="B")
        k = te.reduce_axis((0, shape["K"]), name="k")
        return [a, b, te.compute((shape["M"], shape["N"]), lambda m, n: te.sum(a[m, k] * b[k, n], axis=k), name="C")]
    if op == "conv2d":
        x, kernel = (te.placeholder([shape[each] for each in names], name=names) for names in ("NCHW", "FCRS"))
        return [x, kernel, topi.nn.conv2d_nchw(x, kernel, shape["stride"], shape["pad"], 1)]
    x = te.placeholder((shape["R"], shape["C"]), name="X")
    if op == "softmax":
        return [x, topi.nn.softmax(x, 1)]
    gamma, beta = (te.placeholder((shape["C"],), name=name) for name in ("gamma", "beta"))
    return [x, gamma, beta, topi.nn.layer_norm(x, gamma, beta, [1], 1e-5)]


def _build(module: Any, target: Any, _: object) -> Any:
    """Its own builder's work, less an import of every tensor intrinsic, which outlasts the timeout of each worker."""
    from tvm.driver import build
    from tvm.s_tir.transform import RemoveWeightLayoutRewriteBlock

    return build(RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(module), target=target)


def _tuned(function: Any, target: Any, seconds: float, folder: str) -> tuple[Any, int]:
    """It has no time limit of its own. The batch that is under way at the deadline still counts."""
    deadline = time.monotonic() + seconds

    @derived_object
    class Deadline(meta_schedule.measure_callback.PyMeasureCallback):  # type: ignore[misc]
        def apply(self, *_: Any) -> None:
            if time.monotonic() > deadline:
                raise TimeoutError

    cores, database = len(os.sched_getaffinity(0)), meta_schedule.database.JSONDatabase(work_dir=folder)
    try:
        meta_schedule.tune_tir(
            function,
            target,
            folder,
            max_trials_global=100_000,
            num_trials_per_iter=_BATCH,
            builder=meta_schedule.builder.LocalBuilder(max_workers=cores, f_build=_build),
            database=database,
            measure_callbacks=[*meta_schedule.measure_callback.MeasureCallback.create("default"), Deadline()],
            num_tuning_cores=cores,
            seed=0,
        )
    except Exception:
        if time.monotonic() < deadline:
            raise
    schedule = meta_schedule.tir_integration.compile_tir(database, function, target)
    return tvm.compile(schedule.mod, target), len(database)


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    os.environ["TVM_NUM_THREADS"] = "1"
    target = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu(), "num-cores": 1})
    print(tvm.__version__, file=answers)
    for line in sys.stdin:
        if line.strip():
            op, shape, seconds = json.loads(line)
            tensors, began, generator = _tensors(op, shape), time.monotonic(), np.random.default_rng(0)
            with tempfile.TemporaryDirectory() as folder:
                built, trials = _tuned(te.create_prim_func(tensors), target, seconds, folder)
            values = (generator.uniform(-1, 1, list(map(int, each.shape))) for each in tensors)
            arrays = [tvm.runtime.tensor(each.astype("float32")) for each in values]
            print(f"{trials} trials in {time.monotonic() - began:.0f} s", file=answers)
            continue
        times: list[float] = []
        built(*arrays)
        while sum(times) < _TURN_S:
            start = time.perf_counter()
            built(*arrays)
            times.append(time.perf_counter() - start)
        print(statistics.median(times), file=answers)


if __name__ == "__main__":
    main()
