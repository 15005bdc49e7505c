"""Checks on a real GPU what is otherwise shown only on the emulator, and measures what only a GPU can.

    python -m benchmarks.gpu_prepare --arch sm_90      # anywhere, after `make install`
    python benchmarks/gpu_check.py --to OUT            # on the GPU's host, with the checkout and build/gpu-check

The host needs the same minor version of Python, NumPy, a C compiler and, for cuBLAS, torch. Nothing else is
imported. It ends within --minutes, and says what it had to leave out.
"""

import argparse
import asyncio
import contextlib
import csv
import dataclasses
import json
import math
import os
import shutil
import statistics
import sys
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path[0] = str(ROOT)

import numpy as np

import farm
from benchmarks.gpu_bundle import JOBS, MODELS, SAMPLES, Batch, Bundle
from farm.evidence import rates
from farm.tuning import race
from records.candidate import Candidate, assignments
from records.job import Build, MeasureJob, Plan
from records.kernel import Method, Workload
from records.measurement import CandidateError, Measurement, Trial
from workers import sandboxed
from workers.data import DataMaker
from workers.node import Node
from workers.runners.emulator import EmulatorRunner
from workers.scratch import Scratch

_FINALISTS = 6


class Check:
    def __init__(self, bundle: Bundle, node: Node, maker: DataMaker, data: Path, out: Path) -> None:
        report = node.report()
        if not report.devices:
            raise SystemExit("\n".join(report.problems))
        self.device = report.devices[0]
        if self.device.arch != bundle.arch:
            raise SystemExit(f"the bundle is for {bundle.arch}; prepare one with --arch {self.device.arch}")
        self._node, self._maker, self._data, self._out = node, maker, data, out
        self.failures: list[str] = []

    def _make_data(self, batch: Batch) -> None:
        reference = (ROOT / batch.reference[0], batch.reference[1]) if batch.reference else None
        self._maker.make(batch.workload, reference, batch.operator)

    def _measure(self, batch: Batch, candidates: Sequence[Candidate], plan: Plan | None) -> list[Measurement]:
        builds = tuple(batch.builds[candidate] for candidate in candidates)
        return self._node.measure(MeasureJob(batch.workload, builds, plan), self.device)

    def _fail(self, batch: Batch, candidate: Candidate, cause: str) -> None:
        self.failures.append(
            f"{batch.kernel} {assignments(candidate.config)} {' '.join(candidate.transforms)}: {cause}"
        )

    def _expect_what_the_emulator_gives(self, batch: Batch) -> None:
        folder, emulator = self._data / batch.workload.key, EmulatorRunner.devices(self.device.arch)[0]
        self._maker.make(batch.workload, None)
        sandboxed.record_baseline(next(iter(batch.builds.values())), batch.workload, emulator, folder, folder, folder)

    def agreement(self, batches: Sequence[Batch]) -> dict[str, Any]:
        """The emulator's output for each default is the reference for all of its batch on the GPU."""
        before = len(self.failures)
        for batch in batches:
            try:
                self._expect_what_the_emulator_gives(batch)
            except CandidateError as error:
                self._fail(batch, next(iter(batch.builds)), f"on the emulator: {error}")
                continue
            for candidate, result in zip(batch.builds, self._measure(batch, list(batch.builds), None), strict=True):
                if result.status != "ok":
                    self._fail(batch, candidate, f"the GPU disagrees with the emulator: {result.error}")
        return {"candidates": sum(len(batch.builds) for batch in batches), "disagree": len(self.failures) - before}

    def generated(self, batches: Sequence[Batch]) -> dict[str, Any]:
        before = len(self.failures)
        for batch in batches:
            self._make_data(batch)
            for candidate, result in zip(batch.builds, self._measure(batch, list(batch.builds), None), strict=True):
                if result.status != "ok":
                    self._fail(batch, candidate, f"{result.status}: {result.error}")
        return {"candidates": sum(len(batch.builds) for batch in batches), "disagree": len(self.failures) - before}

    def sustained(self, build: Build, operations: float, seconds: float) -> dict[str, Any]:
        """As `farm evidence` runs it, and then its energy as the objective measures that."""
        self._maker.make(workload := Workload(uuid.uuid4().hex, build.args, Method(60)), None)
        run = self._node.sustain(MeasureJob(workload, (build,), None), self.device, 5, seconds)
        if isinstance(run, Measurement):
            self.failures.append(f"the sustained run of {build.launches[0].function}: {run.error}")
            return {}
        figures = rates.throughput(run, {"logical_tops": operations / 1e12}) | {"power": rates.power(run)}
        if self.device.measures_energy:
            frugal = dataclasses.replace(workload, method=Method(60, objective="energy"))
            (result,) = self._node.measure(
                MeasureJob(frugal, (build,), Plan(1, 3, 100, 0.01)), self.device, compare=False
            )
            figures |= {"energy_j": result.cost}
        shutil.rmtree(self._data / workload.key)
        return figures

    def hazards(self, batch: Batch) -> dict[str, Any]:
        self._expect_what_the_emulator_gives(batch)
        statuses = []
        for hazard, expected in ((1, "crash"), (0, "ok"), (2, "timeout"), (0, "ok")):
            (result,) = self._measure(batch, [candidate := Candidate.of({"HAZARD": hazard})], None)
            statuses.append(result.status)
            if result.status != expected:
                self._fail(batch, candidate, f"expected {expected}, got {result.status}: {result.error}")
        return {"fault, sound, hang, sound": statuses}

    def tune(self, batch: Batch, deadline: float) -> dict[str, Any]:
        """Try the batch's candidates until the deadline, race the best as `farm tune` does, and save the trials."""
        self._make_data(batch)
        trials: list[Trial] = []
        by_code: dict[str, Trial] = {}
        for candidate, build in batch.builds.items():
            if trials and time.monotonic() > deadline:
                break
            best_ms = min(filter(None, (trial.measurement.time_ms for trial in trials)), default=None)
            twin = by_code.get(build.code)
            result = twin.measurement if twin else self._measure(batch, [candidate], race.search_plan(best_ms))[0]
            trials.append(Trial(candidate, "search", result, build.code))
            by_code.setdefault(build.code, trials[-1])
            if result.status not in ("ok", "launch_error"):
                self._fail(batch, candidate, f"{result.status}: {result.error}")
        self._save(batch, trials)

        async def retime(earlier: Sequence[Trial], plan: Plan) -> list[Trial]:
            results = self._measure(batch, [trial.candidate for trial in earlier], plan)
            return [
                dataclasses.replace(t, purpose="confirm", measurement=r) for t, r in zip(earlier, results, strict=True)
            ]

        sound = sorted((t for t in by_code.values() if t.measurement.time_ms), key=lambda t: t.measurement.time_ms or 0)
        outcome = asyncio.run(race.race(sound[:_FINALISTS], trials[0], retime, 1000)) if sound else None
        shutil.rmtree(self._data / batch.workload.key)
        summary = {"kernel": batch.kernel, "shape": batch.shape, "tried": len(trials), "of": len(batch.builds)}
        if outcome is None or outcome[1] is None:
            self._fail(
                batch, trials[0].candidate, f"no winner to compare with the default: {trials[0].measurement.error}"
            )
            return summary
        winner_ms, default_ms = (trial.measurement.time_ms or 0 for trial in (outcome[0], outcome[1]))
        winner = {"config": outcome[0].candidate.config, "transforms": outcome[0].candidate.transforms}
        return (
            summary | winner | {"time_ms": winner_ms, "default_time_ms": default_ms, "speedup": default_ms / winner_ms}
        )

    def _save(self, batch: Batch, trials: Sequence[Trial]) -> None:
        name = "_".join([batch.kernel, *(f"{key}{value}" for key, value in batch.shape.items())])
        with (self._out / f"{name}.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow([*trials[0].candidate.config, "transforms", "time_ms", "status"])
            for trial in trials:
                candidate, result = trial.candidate, trial.measurement
                writer.writerow(
                    [*candidate.config.values(), " ".join(candidate.transforms), result.time_ms, result.status]
                )


def check_model(folder: Path, failures: list[str]) -> dict[str, Any]:
    samples = np.load(folder / SAMPLES)
    try:
        error = float(np.linalg.norm(farm.load(folder)(samples["x"]) - samples["y"]) / np.linalg.norm(samples["y"]))
    except farm.FarmError as cause:
        failures.append(f"the compiled model: {cause}")
        return {}
    if not error <= samples["error"]:
        failures.append(f"the compiled model {folder.name} has a relative error of {error:.2g}")
    return {"relative_error": error}


def cublas_ms(dtype: str, m: int, n: int, k: int) -> float | None:
    """Without TF32, and with sums in float32. None where torch is missing or was built without CUDA."""
    try:
        import torch
    except ImportError:
        return None
    if torch.version.cuda is None or not torch.cuda.is_available():
        return None
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    a, b = (2 * torch.rand(shape, device="cuda", dtype=getattr(torch, dtype)) - 1 for shape in ((m, k), (k, n)))
    c, times = a @ b, []
    for _ in range(40):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        start.record()
        torch.matmul(a, b, out=c)
        end.record()
        end.synchronize()
        times.append(float(start.elapsed_time(end)))
    return statistics.median(times[10:])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bundle", type=Path, default=ROOT / "build" / "gpu-check")
    parser.add_argument("--to", type=Path, default=ROOT / "build" / "gpu-results", help="for summary.json and tables")
    parser.add_argument("--minutes", type=float, default=7.5)
    parser.add_argument("--sustain", type=float, default=2.5, help="seconds, for each sustained run")
    options, began = parser.parse_args(), time.monotonic()
    if not (options.bundle / JOBS).exists():
        raise SystemExit(f"{options.bundle} holds no bundle; make one with `python -m benchmarks.gpu_prepare`")
    options.to.mkdir(parents=True, exist_ok=True)
    bundle, summary = Bundle.load(options.bundle), dict[str, Any]()
    paths = os.pathsep.join(filter(None, [str(options.bundle.absolute()), os.environ.get("PYTHONPATH")]))

    def note(part: str, figures: Any) -> None:
        summary[part] = figures
        (options.to / "summary.json").write_text(json.dumps(summary, indent=2))
        print(f"[{time.monotonic() - began:3.0f} s] {part}: {json.dumps(figures)}", flush=True)

    def at(share: float) -> float:
        return float(began + 60 * options.minutes * share)

    with contextlib.ExitStack() as stack:
        data = stack.enter_context(contextlib.closing(Scratch())).path
        node = stack.enter_context(contextlib.closing(Node("cuda", data, {"PYTHONPATH": paths})))
        check = Check(bundle, node, stack.enter_context(contextlib.closing(DataMaker(data))), data, options.to)
        note("device", {"name": check.device.name, "arch": check.device.arch, "driver": check.device.driver})
        note("agreement with the emulator", check.agreement(bundle.agreement))
        note("generated kernels against the evaluator", check.generated(bundle.generated))
        note("hazards", check.hazards(bundle.hazards))
        for index, batch in enumerate(bundle.transforms, 1):
            gains = check.tune(batch, at(0.2 + 0.15 * index / len(bundle.transforms)))
            note(f"transforms over ptxas -O3, {batch.kernel} {assignments(batch.shape)}", gains)
        gemms = [
            check.tune(batch, at(0.35 + 0.35 * index / len(bundle.gemms)))
            for index, batch in enumerate(bundle.gemms, 1)
        ]
        for batch, peak, operations in bundle.int6:
            seconds, default = options.sustain, next(iter(batch.builds.values()))
            modes = {"real_data": (default, 2 * math.prod(batch.shape.values())), "compute_peak": (peak, operations)}
            sustained = {f"the default's {name}": check.sustained(*its, seconds) for name, its in modes.items()}
            note(batch.kernel, check.tune(batch, at(0.85)) | sustained)
    # Only now, since a context of our own would count as another process on the GPU.
    for samples in sorted((options.bundle / MODELS).glob(f"*/{SAMPLES}")):
        note(f"compiled model, {samples.parent.name}", check_model(samples.parent, check.failures))
    for batch, gemm in zip(bundle.gemms, gemms, strict=True):
        dtype = batch.workload.args[0].dtype
        peer_ms = cublas_ms(dtype, *(batch.shape[name] for name in "MNK"))
        ratio = peer_ms / gemm["time_ms"] if peer_ms and "time_ms" in gemm else None
        target = (
            0.55 if dtype == "float16" and check.device.limits["capability"] == 90 else 0.9
        )  # there cuBLAS has wgmma
        note(batch.kernel, gemm | {"cublas_ms": peer_ms, "speed over cublas": ratio, "target": target})
    note("failures", check.failures)
    return int(bool(check.failures))


if __name__ == "__main__":
    sys.exit(main())
