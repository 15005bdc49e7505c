"""CUDA kernels from spec to export, on the emulator and on the stand-in driver, and `farm ptx`."""

import contextlib
import json
import sqlite3
import sys

import pytest

from farm.targets.cuda.ptxas import machine_code
from ptxopt import actions
from tests import corpus
from tests.support import chronos, standin
from tests.support.kernel_specs import gpu_spec, mixed_spec, own_spec
from tests.support.project import DOUBLE_ARGS, KERNELS, ROOT, toml
from tests.support.rig import Rig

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
import farm, numpy as np
from tests.support.device import to_device, to_host
kernel, taps = farm.load("out"), np.array([2, 4, 6, 8], np.float32)
assert kernel(np.zeros(4), taps).tolist() == [305, 306, 307, 308]
assert kernel(y := to_device(np.ones(4), stream=77), taps) is y
open("log", "a").write("0 returned\\n")
assert to_host(y).tolist() == [306, 307, 308, 309]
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
    assert " 77\n0 returned" in (project.folder / "log").read_text()  # on the caller's stream, with no wait


DISPATCH = """
import ctypes, farm, numpy as np
from tests.support.device import driver, pointer, to_device, to_host
dispatch = ctypes.CDLL("out/kernel.so").twice_dispatch
for gpu, size in ((0, 64), (1, 64), (1, 96), (0, 80), (2, 64)):
    y, x = (to_device(np.ones(96, np.float32), gpu) for _ in "yx")
    with driver().visiting(gpu):
        print(dispatch(ctypes.c_int64(size), pointer(y), pointer(x), TAPS.ctypes, None), int(to_host(y).sum()))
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


CHOSEN = """
import ctypes, farm, numpy as np
from tests.support.device import driver, pointer, to_device, to_host
y, x = (to_device(np.ones(1, np.float32), 0) for _ in "yx")
with driver().visiting(0):
    ctypes.CDLL("out/kernel.so").twice_dispatch(ctypes.c_int64(1), pointer(y), pointer(x), None)
print(to_host(y)[0] > 2, farm.load("out")(np.ones(1, np.float32))[0] > 2)
"""


def test_the_dispatcher_and_the_loader_choose_by_one_rank(project):
    """Only the second GPU's winner gives more than 2, within the tolerance."""
    source = "__global__ void twice(float *y, const float *x) { *y = *x * (2 + MARK * 1e-6f); }"
    keys = {"shapes": [{"N": 1}], "launch": {"grid": 1, "block": 1}, "transforms": False}
    for mark, name in enumerate(["First", "Second"]):
        spec = own_spec(project, source, "2 * a['x']", params={"MARK": [mark]}, **keys)
        project.farm("tune", spec, env=standin.environment(f"{name}:sm_86"))
    manifest = project.json("export", "twice", "--to", "out")
    assert [(each["device"], each["rank"]) for each in manifest["winners"]] == [("First", 1), ("Second", 2)]

    def chosen(name):
        return project.farm("-c", CHOSEN, program=[sys.executable], env=standin.environment(f"{name}:sm_86")).stdout

    assert (chosen("Second"), chosen("Third")) == ("True True\n", "False False\n")
    manifest["winners"][0]["rank"] = 3
    project.write("out/kernel.json", json.dumps(manifest))
    assert chosen("Third") == "False True\n"  # the loader goes by the manifest


def test_run_on_the_emulator_names_the_thread_and_the_line(project):
    spec = gpu_spec(project, ["none", "overrun"])
    assert "estimated at" in project.farm("run", spec, "--device", "emulator:sm_75", "--transforms", "cache_cg").stdout
    stderr = project.farm("run", spec, "--device", "emulator:sm_75", "--config", "FAULT=overrun", status=1).stderr
    assert "thread (104,0,0) of block (7,0,0)" in stderr
    assert "sm_90" in project.farm("run", spec, "--device", "emulator:sm_1", status=2).stderr


def test_a_full_card_costs_no_result(project):
    spec, faults = gpu_spec(project, transforms=False), project.write("faults", "[]")
    gpu = standin.environment(STANDIN_FAULTS=faults)
    (winner,) = project.json("tune", spec, env=gpu)
    trials = project.json("trials")
    faults.write_text(json.dumps([["cuModuleLoadData", 2, 99]]))
    assert "out of memory" in project.farm("tune", spec, env=gpu, status=2).stderr
    assert (project.json("best"), project.json("trials")) == ([winner], trials)
    faults.write_text(json.dumps([["kernel", 214, 2]]))
    assert project.json("tune", spec, env=gpu)[0]["config"] == winner["config"]
    assert {trial["status"] for trial in project.json("trials")} == {"ok"}


def test_a_failure_that_an_earlier_release_blamed_on_the_candidate_is_tried_again(project):
    spec, gpu = gpu_spec(project, ["none", "half"], transforms=False), standin.environment()
    project.farm("tune", spec, env=gpu)
    for error, searched in (("cuLaunchKernel failed: invalid argument", 2), ("cuMemAlloc failed: out of memory", 3)):
        with contextlib.closing(sqlite3.connect(project.folder / "farm.db")) as store, store:
            store.execute("UPDATE farm_trials SET status = 'launch_error', error = ? WHERE status != 'ok'", [error])
        project.farm("tune", spec, env=gpu)
        assert len(project.searched()) == searched


def looping_spec(project):
    source = """__global__ void twice(float *y, const float *x) {
        for (int i = threadIdx.x; i < END; i += 32) y[i % N] = 2 * x[i % N];
    }"""
    keys = {"launch": {"grid": 1, "block": 32}, "params": {"END": [20_000, 17_000]}}
    return own_spec(project, source, transforms=False, **keys)


BUSY = {"others": 1, "working": True}


def test_a_disturbed_timing_displaces_no_clean_one_and_is_no_regression(project):
    project.write("all.toml", toml({"specs": [looping_spec(project).name], "time": "1m"}))
    quiet, shared = standin.environment(), standin.environment(STANDIN_NVML=json.dumps([BUSY]))
    nights = [project.json("sweep", "all.toml", env=each)[0] for each in (quiet, shared, quiet)]
    assert [night["verdict"] for night in nights] == ["new", "unchecked", "same"]
    assert [night["time_ms"] for night in nights] == pytest.approx([nights[0]["time_ms"]] * 3, rel=1e-3)
    assert any("disturbed" in trial["conditions"] for trial in project.json("trials"))


def test_a_candidate_that_was_disturbed_in_the_search_is_timed_again(project):
    """The neighbour works through all three attempts of the second trial, and makes the faster config look slower."""
    readings = json.dumps([{}, {}, *[BUSY] * 6, {}])
    (winner,) = project.json("tune", looping_spec(project), env=standin.environment(STANDIN_NVML=readings))
    default, disturbed = project.searched()
    assert ("disturbed" in disturbed["conditions"], disturbed["time_ms"] > 1.5 * default["time_ms"]) == (True, True)
    assert (winner["config"], winner["confirmed"]) == ({"END": 17_000}, True)


def test_a_driver_that_is_too_old_for_the_compiler_is_named_at_once(project):
    old = standin.environment(STANDIN_CUDA=12040)
    (finding,) = (each for each in project.json("doctor", env=old) if each["subject"] == "cuda")
    for text in (finding["detail"], project.farm("tune", gpu_spec(project), env=old, status=2).stderr):
        assert ("supports CUDA 12.4" in text, "pip install '.[cuda12]'" in text) == (True, True)
    assert not finding["ok"]


@pytest.mark.parametrize("binding", ["ctypes", "pycuda"])
def test_doctor_names_the_binding(project, binding):
    assert f"launches through {binding}" in project.farm("doctor", env=standin.environment(binding=binding)).stdout


def test_a_broken_pycuda_is_passed_over(project):
    project.write("broken/pycuda/__init__.py", "raise ImportError('built for another Python')")
    gpu = standin.environment()
    with Rig(gpu_spec(project), None, gpu | {"PYTHONPATH": f"{gpu['PYTHONPATH']}:{project.folder}/broken"}) as rig:
        assert (rig.trial().status, "built for another Python" in rig.model.device.binding) == ("ok", True)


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
