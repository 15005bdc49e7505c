"""CUDA kernels from spec to export, on the emulator and on the stand-in driver, and `farm ptx`."""

import csv
import json
import sys

import pytest

from benchmarks import corpus
from ptxopt import actions
from tests.support import chronos, standin
from tests.support.project import DOUBLE_ARGS, KERNELS, ROOT, toml
from tests.workers.test_gpu_runners import gpu_spec, mixed_spec, own_spec
from workers.toolchains.ptxas import machine_code

GEMM_TILE = ROOT / "configs/tiles/gemm_tile.toml"


def test_joint_search_on_the_emulator(project, farm_here):
    tune = ["tune", GEMM_TILE, "--shape", "M=4,N=6,K=8", "--device", "emulator:sm_89", "--seed", 1]
    done = project.farm(*tune, "--trials", 20)
    assert "(estimated" in done.stdout
    assert "measured" not in done.stdout + done.stderr
    (result,) = project.json("best")
    assert (result["evidence"], "vec_ld" in result["transforms"], result["speedup"] > 1) == ("estimated", True, True)
    chronos.save(project.folder / "c.pt", 0, ["prefetch_L2", "split_ld", "st_cache_wb", "cache_cv"])
    project.farm(*tune, "--trials", 4, "--strategy", "rl", "--policy", "c.pt")
    trials = project.searched()
    assert [(trial["strategy"], (trial["policy"] or "")[:5]) for trial in trials[19:21]] == [
        ("auto", ""),
        ("rl", "c.pt@"),
    ]
    assert {"prefetch_L2", "st_cache_wb", "cache_cv"} in [set(trial["transforms"]) for trial in trials[20:]]
    assert "--estimates" in farm_here("train", "--to", "p.pt", status=2)
    assert farm_here("train", "--to", "p.pt", "--estimates", "--time", "1s")["trained_on"][0]["evidence"] == "estimated"
    assert len({tuple(trial["transforms"]) for trial in trials}) == 24
    assert trials[0]["transforms"] == []
    for trial in trials:
        assert (trial["status"], trial["evidence"], trial["features"]["n_ld_global"]) == ("ok", "estimated", 80)
        assert trial["resources"]["registers"] > 0
        assert "split_ld" not in actions.checked(trial["transforms"])  # it has no vector load to split
    manifest = project.json("export", "gemm_tile", "--to", "out")
    ptx = (project.folder / "out/kernel.ptx").read_text()
    assert (".v4.f32" in ptx, manifest["assumes"]["aligned"], manifest["assumes"]["no_alias"]) == (True, 16, True)

    assert corpus.assemble(ptx, "sm_89") == machine_code((project.folder / "out/kernel.cubin").read_bytes())


def test_a_small_joint_space_runs_out_and_equal_code_is_estimated_once(project):
    project.write(
        "own.cu",
        "__global__ void twice(float *y, float *x) {"
        " atomicExch(y + threadIdx.x, 2 * *(volatile float *)(x + threadIdx.x)); }",
    )
    spec = project.spec("own.cu", target="cuda", shapes=[{"N": 1024}], launch={"grid": 1, "block": 1024})
    project.farm("tune", spec, "--device", "emulator:sm_80", "--strategy", "grid")
    trials = project.searched()
    budgets = {name for trial in trials for name in trial["transforms"] if name.startswith("maxnreg")}
    assert budgets == {"maxnreg_32", "maxnreg_64"}  # more would not leave room for 1,024 threads
    assert sum("same_code_as" not in trial["conditions"] for trial in trials) < len(trials) / 2


LOAD = """
import ctypes, farm, numpy as np
from farm.loader import libcuda
from records.kernel import Arg
kernel, taps = farm.load("out"), np.array([2, 4, 6, 8], np.float32)
assert kernel(np.zeros(4), taps).tolist() == [305, 306, 307, 308]
with libcuda.on_device(0):
    y = libcuda.DeviceArray(Arg("y", "float64", shape=(4,)), 0, stream=77)
    libcuda.call("cuMemcpyHtoD_v2", ctypes.c_void_p(y.address), np.ones(4).ctypes, ctypes.c_size_t(32))
    assert kernel(y, taps) is y
    libcuda.call("cuMemcpyDtoH_v2", (back := np.empty(4)).ctypes, ctypes.c_void_p(y.address), ctypes.c_size_t(32))
assert back.tolist() == [306, 307, 308, 309]
y.address += 8
try:
    kernel(y, taps)
except ValueError as error:
    print(error)
"""


def test_a_measurement_outranks_an_estimate_and_its_export_loads(project):
    spec, gpu = mixed_spec(project, transforms=False), standin.environment(STANDIN_LOG=str(project.folder / "log"))
    project.farm("tune", spec, env=gpu)
    project.farm("tune", spec, "--device", "emulator:sm_120")
    assert [(each["device"], each["evidence"]) for each in project.json("best")] == [("Stand-in 3090", "measured")]
    assert [each["evidence"] for each in project.json("best", "--device", "emulator")] == ["estimated"]
    project.farm("export", "twice", "--to", "out")
    assert "multiple of 16 bytes" in project.farm("-c", LOAD, program=[sys.executable], env=gpu).stdout
    assert (project.folder / "log").read_text().endswith(" 77\n")  # on the caller's stream, with no wait


DISPATCH = """
import ctypes, farm, numpy as np
from farm.loader import libcuda
from records.kernel import Arg
dispatch, Pointer = ctypes.CDLL("out/kernel.so").twice_dispatch, ctypes.c_void_p
for gpu, size in ((0, 64), (1, 64), (1, 96), (0, 80), (2, 64)):
    libcuda.call("cuInit", 0)
    with libcuda.on_device(gpu):
        y, x = (libcuda.DeviceArray(Arg(name, "float32", shape=(96,)), gpu, 0) for name in "yx")
        host = np.ones(96, np.float32)
        for array in (x, y):
            libcuda.call("cuMemcpyHtoD_v2", Pointer(array.address), host.ctypes, ctypes.c_size_t(384))
        status = dispatch(ctypes.c_int64(size), Pointer(y.address), Pointer(x.address), TAPS.ctypes, None)
        libcuda.call("cuMemcpyDtoH_v2", host.ctypes, Pointer(y.address), ctypes.c_size_t(384))
        print(status, int(host.sum()))
print(farm.load("out")(np.ones(96, np.float32), TAPS).sum())
""".replace("TAPS", "np.array([3], np.float32)")
SCALED = """
__constant__ float factor[1];
__global__ void twice(float *y, const float *x, int n) { if (threadIdx.x < n) y[threadIdx.x] = factor[0] * x[N - 1]; }
"""


def test_the_dispatcher_picks_by_shape_and_by_gpu(project):
    more = [
        {"name": "n", "dtype": "int32", "value": "N"},
        {"name": "factor", "dtype": "float32", "shape": [1], "symbol": True},
    ]
    keys = {"args": [*DOUBLE_ARGS, *more], "shapes": [{"N": 64}, {"N": 96}], "launch": {"grid": 1, "block": 96}}
    spec = own_spec(project, SCALED, "a['factor'] * a['x'][-1] + 0 * a['x']", transforms=False, **keys)
    project.write("all.toml", toml({"specs": [spec.name], "time": "2m"}))
    assert len(project.json("sweep", "all.toml", env=standin.environment("Ampere:sm_86,Turing:sm_75"))) == 4
    assert (
        "choose one with --device" in project.farm("export", "twice", "--shape", "N=64", "--to", "out", status=2).stderr
    )
    project.farm("export", "twice", "--to", "out")
    elsewhere = standin.environment("Turing:sm_75,Another Ampere:sm_86,Hopper:sm_90")
    lines = project.farm("-c", DISPATCH, program=[sys.executable], env=elsewhere).stdout.splitlines()
    assert lines == ["0 224", "0 224", "0 288", "1 96", "2 96", "288.0"]


def test_run_on_the_emulator_names_the_thread_and_the_line(project):
    spec = gpu_spec(project, ["none", "overrun"])
    assert "estimated at" in project.farm("run", spec, "--device", "emulator:sm_75", "--transforms", "cache_cg").stdout
    stderr = project.farm("run", spec, "--device", "emulator:sm_75", "--config", "FAULT=overrun", status=1).stderr
    assert "thread (104,0,0) of block (7,0,0)" in stderr
    assert "sm_90" in project.farm("run", spec, "--device", "emulator:sm_1", status=2).stderr


def test_gpu_check_on_a_bare_host(project):
    prepare = [sys.executable, "-m", "benchmarks.gpu_prepare"]
    project.farm("--arch", "sm_86", "--small", "--to", "bundle", program=prepare, env={"PYTHONPATH": str(ROOT)})
    for name in ("ray", "optuna", "sqlalchemy", "alembic", "pydantic", "ml_dtypes", "torch"):
        project.write(f"bare/{name}.py", "raise ImportError('a bare host does not have it')")
    gpu = standin.environment() | {"PYTHONPATH": f"{project.folder}/bare:{ROOT}/tests/standin"}
    project.farm(
        ROOT / "benchmarks/gpu_check.py",
        "--bundle",
        "bundle",
        "--to",
        "out",
        "--sustain",
        0.02,
        program=[sys.executable],
        env=gpu,
    )
    summary = json.loads((project.folder / "out/summary.json").read_text())
    assert summary["agreement with the emulator"]["candidates"] >= 10
    assert summary["hazards"]["fault, sound, hang, sound"] == ["crash", "ok", "timeout", "ok"]
    assert summary["transforms over ptxas -O3, gemm_tile M=4,N=6,K=8"]["speedup"] > 1
    assert (summary["sgemm_cuda"]["tried"], summary["matmul_fp16_cuda"]["cublas_ms"], summary["failures"]) == (
        2,
        None,
        [],
    )
    assert summary["int6_int4_cuda"]["the default's compute_peak"]["energy_j"] > 0
    assert summary["compiled model, float32"]["relative_error"] < 1e-5
    with (project.folder / "out/sgemm_cuda_M67_N130_K35.csv").open() as file:
        assert next(csv.reader(file))[-4:] == ["TN", "transforms", "time_ms", "status"]


class TestPtxCommands:
    FILE = KERNELS / "oddities.ptx"

    def test_features(self, project):
        assert "choose with --entry from first, second" in project.farm("ptx", "features", self.FILE, status=2).stderr
        assert project.json("ptx", "features", self.FILE, "--entry", "first")["n_ld_global"] == 4

    def test_apply_treats_every_kernel(self, project):
        done = project.farm("ptx", "apply", self.FILE, "VEC_LD", "maxnreg_64", "--aligned", 16)
        assert (done.stdout.count(".maxnreg 64"), "v2.f32 {%f2, %f1}" in done.stdout, done.stderr) == (2, True, "")
        assert corpus.assemble(done.stdout)

    def test_a_transform_that_cannot_apply_changes_nothing(self, project):
        done = project.farm("ptx", "apply", self.FILE, "vec_ld")
        assert (done.stdout, "vec_ld does not apply" in done.stderr) == (self.FILE.read_text(), True)

    @pytest.mark.parametrize(
        ("arguments", "cause"),
        [
            ("vec_lds", "did you mean vec_ld?"),
            ("cache_cs cache_cg", "one transform of each group"),
            ("vec_ld vec_st split_ld cache_cs st_cache_cs maxnreg_32 reorder_cp", "at most 6"),
            ("vec_ld --aligned 12", "not a power of two"),
        ],
    )
    def test_bad_sequences(self, project, arguments, cause):
        assert cause in project.farm("ptx", "apply", self.FILE, *arguments.split(), status=2).stderr

    @pytest.mark.parametrize(("content", "cause"), [(FILE.read_bytes()[:900], "cut short"), (b"\x7fELF\0\2", "binary")])
    def test_bad_files(self, project, content, cause):
        assert cause in project.farm("ptx", "apply", project.write("bad.ptx", content), "vec_ld", status=2).stderr
