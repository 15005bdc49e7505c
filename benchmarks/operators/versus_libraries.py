"""Tunes generated operators, and times each winner beside OpenBLAS, torch, NumPy and TVM MetaSchedule, interleaved."""

from benchmarks.operators import openblas  # isort: skip  (it settles OpenBLAS's environment before NumPy loads)

import argparse
import contextlib
import ctypes
import functools
import json
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import threadpoolctl
import torch

import farm
from benchmarks.operators.cases import CUSTOM, LIBRARY, Case, aligned
from benchmarks.report import Targets, print_machine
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
    with tempfile.TemporaryDirectory() as folder:
        return c_toolchain.build(job, Path(folder)).files[c_toolchain.BINARY]


def _compare(case: Case, seconds: float, threads: int, tvm: Ask | None) -> dict[str, float]:
    """The winner's speed over each peer's and over the default's: the median of the rounds' ratios."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        keys = {"name": "kernel", "target": "c", "op": case.op, "shapes": [case.shape], "measure": {"threads": threads}}
        (result,) = farm.tune(
            spec := write_toml(folder / "spec.toml", **keys), time=seconds, seed=0, db=folder / "farm.db"
        )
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
        print(f"  MetaSchedule: {tvm(json.dumps([case.op, case.shape, seconds]))}")
    with threadpoolctl.threadpool_limits(threads, user_api="blas"):
        torch.set_num_threads(threads)
        timers = {name: functools.partial(openblas.seconds, call) for name, call in {**calls, **peers}.items()} | remote
        rounds = [{name: timers[name]() for name in sorted(timers, reverse=turn % 2 == 1)} for turn in range(ROUNDS)]
    ratios = {
        name: statistics.median(each[name] / each["ours"] for each in rounds) for name in timers if name != "ours"
    }
    microseconds = 1e6 * statistics.median(each["ours"] for each in rounds)
    print(
        f"  {microseconds:.1f} us; " + ", ".join(f"{ratio:.2f}x {name}" for name, ratio in ratios.items()), flush=True
    )
    return ratios | {"best peer": min(ratios[name] for name in peers)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", type=float, default=60, help="seconds of tuning for each case")
    parser.add_argument("--threads", type=int, default=1)
    needs = "apache-tvm 0.27, apache-tvm-ffi 0.1.14 (with 0.1.16 it crashes), cloudpickle, psutil and xgboost"
    parser.add_argument("--tvm", type=Path, help=f"a Python with {needs}")
    parser.add_argument("--only", choices=("library", "custom"))
    options = parser.parse_args()
    print_machine()
    print(f"{openblas.peer()}; torch {torch.__version__}")
    targets = Targets()
    if options.only != "custom":
        with _metaschedule(options.tvm) if options.tvm else contextlib.nullcontext() as tvm:
            found = [_compare(case, options.time, options.threads, tvm) for case in LIBRARY]
        best = [each["best peer"] for each in found]
        targets.at_least("geometric mean over the better of OpenBLAS and torch", statistics.geometric_mean(best), 1)
        targets.at_least("the worst case", min(best), 0.75)
        untuned = statistics.geometric_mean(each["best peer"] / each["default"] for each in found)
        print(f"       the same mean for the defaults: {untuned:.3g}")
        if over_tvm := [each["MetaSchedule"] for each in found if "MetaSchedule" in each]:
            targets.at_least(
                f"geometric mean over MetaSchedule, {len(over_tvm)} cases", statistics.geometric_mean(over_tvm), 1
            )
    for case in CUSTOM if options.only != "library" else ():
        ratios = _compare(case, options.time, options.threads, None)
        peer = "torch" if "torch" in ratios else "NumPy"
        targets.at_least(f"{case} over {peer}", ratios[peer], 1 if peer == "torch" else 5)
    raise SystemExit(bool(targets.missed))


if __name__ == "__main__":
    main()
