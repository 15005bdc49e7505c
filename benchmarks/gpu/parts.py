"""The parts of `make gpu`. Each runs in a process of its own, and fails only on a fault, not on a missed target."""

import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.gpu import peers
from benchmarks.gpu.summary import Summary
from benchmarks.gpu.triton_parts import triton_race, triton_tables  # noqa: F401
from benchmarks.gpu.tuning import Tuning
from farm.records.candidate import Shape
from farm.targets.cuda.runner import CudaRunner
from tests.support.cluster import lone_cluster

_GPU_TESTS = [
    f"tests/farm/{name}.py"
    for name in (
        *("spec/test_launches", "targets/test_clusters", "targets/test_gpu_runners"),
        *("targets/test_python_on_gpus", "targets/test_tensor_maps", "triton/test_launcher"),
    )
]
_ODD = {"M": 67, "N": 130, "K": 35}
_ALIGNED = {"M": 136, "N": 72, "K": 200}
_SMALL_STENCIL = {"H": 16, "W": 64}


def tests(tuning: Tuning) -> None:
    report, workers = tuning.summary.folder / "tests.xml", str(min(len(os.sched_getaffinity(0)), 8))
    # The neighbours' tests need a GPU that the others have left.
    for name, selection in (("all", ["-n", workers, "-k", "not neighbour"]), ("neighbours", ["-k", "neighbour"])):
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu", f"--junitxml={report}", *selection]
        status = subprocess.run([*command, "tests/gpu", *_GPU_TESTS]).returncode
        cases = list(ElementTree.parse(report).iter("testcase"))
        others = {
            case.attrib["name"]: f"{mark.tag}: {mark.attrib.get('message', '')[-600:]}"
            for case in cases
            for mark in case
        }
        tuning.summary.note(name, {"passed": len(cases) - len(others), **others})
        report.unlink()
        tuning.has_failed |= bool(status)


def sgemm(tuning: Tuning) -> None:
    tuned = tuning.tune("sgemm_cuda", _ODD if tuning.is_small else None, 90)
    tuning.summary.note(tuned.name, tuned.figures | peers.versus_cublas(tuned, 0.9))


def do_bench(tuning: Tuning) -> None:
    cases: list[tuple[str, Shape | None]] = [("sgemm_cuda", dict.fromkeys("MNK", size)) for size in (1024, 4096)]
    cases += [("reduce_cuda", None), ("stencil_cuda", None)]
    for name, shape in [("stencil_cuda", _SMALL_STENCIL)] if tuning.is_small else cases:
        tuned = tuning.tune(name, shape, 8, measure={"cache": "cold"})
        # The first trial starts the driver and uploads the data.
        held = [each["conditions"] for each in tuned.trials[1:] if "same_code_as" not in each["conditions"]]
        trial_s = statistics.median(each["held_s"] for each in held or [tuned.trials[0]["conditions"]])
        tuning.summary.note(tuned.name, tuned.figures | {"trial_s": trial_s} | peers.versus_do_bench(tuned, trial_s))


def _half_gemms(tuning: Tuning, dtype: str) -> None:
    target = 0.95 if CudaRunner.devices(None)[0].arch == "sm_90" else 0.9
    for shape in [_ALIGNED] if tuning.is_small else [dict.fromkeys("MNK", side) for side in (4096, 8192)]:
        tuned = tuning.tune("generated/matmul_fp16_cuda", shape, 60, dtype=dtype)
        tuning.summary.note(tuned.name, tuned.figures | peers.versus_cublas(tuned, target, with_triton=True))


def float16(tuning: Tuning) -> None:
    _half_gemms(tuning, "float16")


def bfloat16(tuning: Tuning) -> None:
    _half_gemms(tuning, "bfloat16")


def gelu(tuning: Tuning) -> None:
    tuned = tuning.tune("generated/dense_gelu_cuda", _ALIGNED if tuning.is_small else None, 90)
    tuning.summary.note(tuned.name, tuned.figures | peers.versus_torch_gelu(tuned))


def gemms(tuning: Tuning) -> None:
    tuned = tuning.tune("generated/matmul_cuda", _ODD if tuning.is_small else None, 60)
    tuning.summary.note(tuned.name, tuned.figures | peers.versus_cublas(tuned, 0.9))


def transforms(tuning: Tuning) -> None:
    """Each kernel has one config, so its speed-up is the gain over `ptxas -O3`."""
    sizes = [(4, 6, 8), (2, 2, 2), (4, 4, 4), (6, 6, 6), (8, 2, 8), (8, 8, 8)]
    tiles: list[tuple[str, Shape | None]] = [("gemm", dict(zip("MNK", each, strict=True))) for each in sizes]
    tiles += [(name, None) for name in ("gemv", "transpose", "filter")]
    for name, shape in tiles[: 1 if tuning.is_small else None]:
        tuned = tuning.tune(f"tiles/{name}_tile", shape, 4)
        tuning.summary.note(tuned.name, tuned.figures)
    size = _SMALL_STENCIL if tuning.is_small else None
    best = tuning.tune("stencil_cuda", size, 8, transforms=False).winner["config"]
    tuned = tuning.tune("stencil_cuda", size, 8, params={name: [value] for name, value in best.items()})
    tuning.summary.note(f"{tuned.name}, at its best config", tuned.figures)


def int6(tuning: Tuning) -> None:
    device, shape = CudaRunner.devices(None)[0], _ODD if tuning.is_small else None
    if device.limits["capability"] < 80:
        tuning.summary.note("int6", "skipped: needs sparse tensor cores")
        return
    brief = "--passes 2 --duration 0.02s --blocks 1 --threads 32 --iterations 2".split() * tuning.is_small
    for name in ["int6_int4_cuda", "int6_int8_cuda"][: 2 - tuning.is_small]:
        tuned = tuning.tune(f"generated/{name}", shape, 25)
        evidence = tuning.farm(tuned.spec, "evidence", name, "--to", "evidence", *brief)
        tuning.summary.note(tuned.name, tuned.figures | {"evidence": _without_samples(evidence)})
    if device.measures_energy:
        frugal = tuning.tune("generated/int6_int4_cuda", shape, 15, measure={"objective": "energy"})
        tuning.summary.note(f"{frugal.name}, for energy", frugal.figures | {"energy_j": frugal.winner["energy_j"]})


def _without_samples(record: object) -> object:
    if not isinstance(record, dict):
        return record
    return {key: _without_samples(value) for key, value in record.items() if key != "samples"}


def ray(tuning: Tuning) -> None:
    """Two nodes, which take turns on this machine's first GPU."""
    if reason := lone_cluster.lacking() if importlib.util.find_spec("ray") else "needs Ray":
        tuning.summary.note("two workers", f"skipped: {reason}")
        return
    with lone_cluster.LoneCluster(["--num-cpus 2 --num-gpus 1"] * 2) as cluster:
        tuning.prefix, tuning.environment = cluster.enter, tuning.environment | cluster.environment
        shape = _SMALL_STENCIL if tuning.is_small else None
        tuned = tuning.tune("stencil_cuda", shape, 10, "--address", lone_cluster.ADDRESS)
        findings = tuning.farm(tuned.spec, "doctor", "--address", lone_cluster.ADDRESS)
    (pool,) = (each["detail"].splitlines()[0] for each in findings if each["subject"] == "cuda")
    tuning.summary.note(tuned.name, tuned.figures | {"workers": pool})
    tuning.has_failed |= not pool.startswith("2 x ")


def main(part: str, results: str, *options: str) -> None:
    status = 1
    try:
        with tempfile.TemporaryDirectory() as folder:
            globals()[part](tuning := Tuning(Summary(Path(results), part), Path(folder), "--small" in options))
        status = int(tuning.has_failed)
    except Exception:
        Summary(Path(results), part).note("error", traceback.format_exc())
    finally:
        sys.stdout.flush()
        os._exit(status)  # pycuda aborts an ordinary exit while a context is current


if __name__ == "__main__":
    main(*sys.argv[1:])
