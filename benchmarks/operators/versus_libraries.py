"""Tunes generated operators, and times each winner beside OpenBLAS, torch, NumPy and TVM MetaSchedule, interleaved."""

from benchmarks.operators import openblas  # isort: skip  (it settles OpenBLAS's environment before NumPy loads)

import contextlib
import ctypes
import functools
import json
import operator
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import numpy as np
import threadpoolctl
import torch

import farm
from benchmarks.measuring import aligned, in_turns, new_folder
from benchmarks.operators.cases import CUSTOM, LIBRARY, Case
from benchmarks.report import benchmark, targets
from farm.export.exporting import export
from farm.records.candidate import Candidate, assignments
from farm.records.device import DeviceType
from farm.results.answers import Question
from farm.spec.loading import load_kernel
from farm.spec.problem import Problem
from farm.targets.c import toolchain as c_toolchain
from farm.workers import host_cpu
from tests.support.specs import write_toml

ROUNDS = 9
Ask = Callable[[str], str]


@contextlib.contextmanager
def _metaschedule(python: Path) -> Iterator[Ask]:
    command = [str(python), "-P", str(Path(__file__).with_name("metaschedule_side.py"))]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True) as side,
    ):

        def ask(line: str | None) -> str:
            assert side.stdin and side.stdout
            if line is not None:
                print(line, file=side.stdin, flush=True)
            if not (answer := side.stdout.readline()):
                log.seek(0)
                raise SystemExit(f"MetaSchedule stopped: {log.read()[-2000:]}")
            return answer.strip()

        print(f"TVM {ask(None)}")
        yield ask


def _default_library(spec: Path) -> bytes:
    kernel = load_kernel(spec)
    job = Problem(kernel, kernel.shapes(None)[0]).build_job(Candidate.of({}), DeviceType(host_cpu.describe(), ""))
    return c_toolchain.build(job, new_folder()).files[c_toolchain.BINARY]


def compare(case: Case, time_s: float, threads: int, tvm: Ask | None = None) -> dict[str, float]:
    """The winner's speed over each peer's and over the default's: the median of the rounds' ratios.

    With no time for tuning, the winner is the default.
    """
    folder = new_folder()
    keys = {"name": "kernel", "target": "c", "op": case.op, "shapes": [case.shape], "measure": {"threads": threads}}
    spec, budget = write_toml(folder / "spec.toml", **keys), {"time": time_s} if time_s else {"trials": 1}
    (result,) = farm.tune(spec, **budget, seed=0, db=folder / "farm.db")
    manifest = export(folder / "farm.db", Question("kernel"), folder / "out", True, print)
    (folder / "default.so").write_bytes(_default_library(spec))
    generator = np.random.default_rng(0)
    arrays = [aligned(generator.uniform(-1, 1, arg["shape"])) for arg in manifest["args"]]
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
    calls: dict[str, Callable[[], object]] = {
        name: functools.partial(ctypes.CDLL(str(folder / file))[manifest["entry"]], *pointers)
        for name, file in (("default", "default.so"), ("ours", "out/kernel.so"))
    }
    calls["ours"]()
    peers = case.peers(case.shape, *arrays[:-1])
    for peer in peers.values():
        np.testing.assert_allclose(
            arrays[-1], np.asarray(peer()).reshape(arrays[-1].shape), rtol=1e-3, atol=1e-4 * np.abs(arrays[-1]).max()
        )
    print(f"{case}, {threads} threads: {assignments(result.config)}")
    remote = {"MetaSchedule": lambda: float(tvm(""))} if tvm else {}
    if tvm:
        print(f"  MetaSchedule: {tvm(json.dumps([case.op, case.shape, time_s]))}")
    with threadpoolctl.threadpool_limits(threads, user_api="blas"):
        torch.set_num_threads(threads)
        timers = {name: functools.partial(openblas.turn_s, call) for name, call in {**calls, **peers}.items()} | remote
        times = in_turns(operator.call, timers, ROUNDS)
    ratios = {name: statistics.median(its / times["ours"]) for name, its in times.items() if name != "ours"}
    if result.time_ms == result.default_time_ms:
        print("  the default won")
        ratios["default"] = 1  # two timings of one code would differ by noise alone
    shown = ", ".join(f"{ratio:.2f}x {name}" for name, ratio in ratios.items())
    print(f"  {1e6 * np.median(times['ours']):.1f} us; {shown}", flush=True)
    return ratios | {"best peer": min(ratios[name] for name in peers)}


@benchmark
def main(
    time: float = 60, threads: int = 1, tvm: Path | None = None, only: Literal["library", "custom"] | None = None
) -> None:
    """--tvm is a Python with apache-tvm 0.27, apache-tvm-ffi 0.1.14 (0.1.16 crashes), cloudpickle, psutil, xgboost."""
    print(f"{openblas.peer()}; torch {torch.__version__}")
    if only != "custom":
        with _metaschedule(tvm) if tvm else contextlib.nullcontext() as ask:
            found = [compare(case, time, threads, ask) for case in LIBRARY]
        best = [each["best peer"] for each in found]
        targets.at_least("geometric mean over the better of OpenBLAS and torch", statistics.geometric_mean(best), 1)
        targets.at_least("the worst case", min(best), 0.75)
        untuned = statistics.geometric_mean(each["best peer"] / each["default"] for each in found)
        print(f"       the same mean for the defaults: {untuned:.3g}")
        if over_tvm := [each["MetaSchedule"] for each in found if "MetaSchedule" in each]:
            targets.at_least(
                f"geometric mean over MetaSchedule, {len(over_tvm)} cases", statistics.geometric_mean(over_tvm), 1
            )
    for case in CUSTOM if only != "library" else ():
        ratios = compare(case, time, threads)
        peer = "torch" if "torch" in ratios else "NumPy"
        targets.at_least(f"{case} over {peer}", ratios[peer], 1 if peer == "torch" else 5)
