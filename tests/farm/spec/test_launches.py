"""Several launches, scratch arrays, structs and null pointers, and what a device cannot launch."""

import json
import sys

import numpy as np
import pytest

import farm
from farm.records.errors import FarmError
from farm.spec.loading import load_kernel
from farm.spec.problem import Problem
from tests.support import standin
from tests.support.kernel_specs import own_kernel, own_spec, split_k_spec
from tests.support.project import DOUBLE_ARGS
from tests.support.rig import Rig

EMULATOR = "emulator:sm_80"


@pytest.mark.parametrize("device", ["emulator", "ctypes", "pycuda"])
def test_each_config_has_its_own_launches_and_guarded_workspace(project, device):
    place = {"emulate": "sm_80"} if device == "emulator" else {"environment": standin.environment(binding=device)}
    with Rig(split_k_spec(project), **place) as rig:
        builds = [rig.build(SPLIT=1), rig.build(SPLIT=2, FAULT=1), rig.build(SPLIT=8), rig.build(SPLIT=2)]
        assert [len(build.launches) for build in builds] == [1, 2, 2, 2]
        # The second overruns its own workspace, and stays within the room that is made for the third.
        whole, overrun, *split = rig.measure(*builds)
    assert [each.status for each in (whole, *split)] == ["ok"] * 3
    assert overrun.status != "ok"
    assert "parts" in overrun.error


def test_a_workspace_without_a_fill_is_poisoned(project):
    with Rig(split_k_spec(project, fill=None), emulate="sm_80") as rig:
        assert "y[0] is nan" in rig.trial(SPLIT=2).error


CALLS = """
import ctypes, farm, numpy as np
from tests.support.device import driver, pointer, to_device, to_host
for rows in 32, 64:
    a, x = np.arange(rows * 64, dtype=np.float32).reshape(rows, 64) % 7, np.arange(64, dtype=np.float32)
    assert np.array_equal(farm.load("out")(a, x), 1.5 * a @ x)
    y, *inputs = (to_device(each, 0) for each in (np.zeros(rows, np.float32), a, x))
    shape = ctypes.c_int64(rows), ctypes.c_int64(64)
    with driver().visiting(0):
        for _ in range(2):
            dispatch = ctypes.CDLL("out/kernel.so").twice_dispatch
            assert dispatch(*shape, pointer(y), pointer(inputs[0]), ctypes.c_float(2), pointer(inputs[1]), None) == 0
    print(np.array_equal(to_host(y), 2 * a @ x))
"""


def test_exports_allocate_and_fill_the_workspace(project, gpu):
    keys = {"shapes": [{"M": 32, "K": 64}, {"M": 64, "K": 64}], "params": {"SPLIT": [4], "FAULT": [0]}}
    project.farm("tune", split_k_spec(project, **keys), env=gpu)
    assert project.json("export", "twice", "--to", "out")["format_version"] == 3
    assert project.farm("-c", CALLS, program=[sys.executable], env=gpu).stdout == "True\nTrue\n"
    part = json.loads((project.folder / "out/0/kernel.json").read_text())
    assert [(each["size"], each["align"]) for each in part["launches"][0]["arguments"][1:2]] == [(32, 8)]


def test_a_winner_of_the_emulator_loads_with_its_transforms(project):
    spec = split_k_spec(project, transforms=True, params={"SPLIT": [8, 2], "FAULT": [0]})
    (result,) = farm.tune(spec, device=EMULATOR, trials=6, seed=1, db=project.folder / "farm.db")
    assert {trial["status"] for trial in project.searched()} == {"ok"}
    a, x = np.ones((32, 64), np.float32), np.arange(64, dtype=np.float32)
    np.testing.assert_array_equal(farm.load(result)(a, x), 1.5 * a @ x)


def test_a_buffer_that_is_passed_twice_stops_transforms_that_need_separate_buffers(project):
    source = "__global__ void twice(float *y, const float *x) { for (int i = 0; i < 4; i++) y[i] = 2 * x[i]; }"

    def offered(*passed):
        launches = [{"args": each, "grid": 1, "block": 1} for each in passed]
        with Rig(own_spec(project, source, launch=None, launches=launches), emulate="sm_80") as rig:
            return rig.build().offered

    assert "vec_ld" in offered(["y", "x"])
    assert "vec_ld" not in offered(["y", "x"], ["y", "y"])


@pytest.mark.parametrize("target", ["opencl", "wasm", "c"])
def test_scratch_is_filled_before_every_call_on_each_target(project, target):
    memory = "__global " * (target == "opencl")
    source = f"""{"__kernel" * bool(memory)} void twice({memory}float *y, {memory}const float *x, {memory}int *work) {{
        for (int i = 0; i < N; i++) y[i] = work[PARTS - 1] * x[i];
        work[PARTS - 1 + OVER] = 5;
    }}"""
    args = [*DOUBLE_ARGS, {"name": "work", "dtype": "int32", "shape": ["PARTS"], "role": "scratch", "fill": 2}]
    keys = {"params": {"PARTS": [1, 9], "OVER": [0, 1]}, "launch": {"grid": 1, "block": 1} if memory else None}
    with Rig(own_kernel(project, source, "2 * a['x']", target=target, args=args, **keys)) as rig:
        small, over, large = rig.measure(rig.build(), rig.build(OVER=1), rig.build(PARTS=9))
        assert (small.status, large.status, rig.trial(PARTS=9).status) == ("ok", "ok", "ok")
    assert "past the end of the buffer work" in over.error


SHARING = """__global__ void twice(float *y, const float *x) {
    __shared__ float tile[STATIC];
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    tile[threadIdx.x] = x[i];
    __syncthreads();
    y[i] = 2 * ((volatile float *)tile)[threadIdx.x];
}"""


def test_what_the_device_cannot_launch_costs_no_trial(project):
    params = {"BLOCK": [2048, 128, 256], "DYNAMIC": [0, 300_000, 150_000], "STATIC": [256, 20_000, 8000]}
    launch = {"grid": "N // BLOCK", "block": "BLOCK", "shared_bytes": "DYNAMIC"}
    spec = own_spec(project, SHARING, params=params, launch=launch, shapes=[{"N": 2048}], transforms=False)
    done = project.farm("tune", spec, "--device", EMULATOR, "--trials", 6, "--strategy", "grid")
    assert "left out" in done.stderr
    tried = {tuple(trial["config"][name] for name in params): trial["status"] for trial in project.searched()}
    fitting = [(0, 256), (0, 8000), (150_000, 256)]  # an A100 gives a block 163 KiB, of which 48 may be static
    assert tried == {(block, *memory): "ok" for block in (128, 256) for memory in fitting}


BAD = [
    ({"launch": {"grid": 1, "block": 1}}, "`launch` is the short form"),
    ({"launches": [{"entry": "whole", "args": ["z"], "grid": 1, "block": 1}]}, "launches[0].args: 'z' is not an arg"),
    ({"launches": [{"entry": "whole", "grid": 1}]}, "launches[0].block: this key is required"),
    ({"launches": [{"grid": 1, "block": 1}]}, "entry: this key is required"),
    ({"launches": [{"entry": "hole", "grid": 1, "block": 1}]}, "do not mention 'hole'"),
    ({"launches": [{"entry": "whole", "grid": 1, "block": 1, "when": "SPLAT"}]}, "launches[0].when: 'SPLAT' uses"),
    ({"launches": [{"entry": "whole", "grid": 1, "block": 1, "when": "SPLIT > 1"}]}, "the `when` of none holds"),
    ({"launches": [{"entry": "X", "grid": 1, "block": 1}], "params": {"X": ["a; b"]}}, "is not a function's name"),
    ({"measure": {"timer": "cycles"}}, "is for one launch"),
    ({"target": "wasm"}, "launches: only c, cuda, ptx, opencl and metal kernels take it"),
]


@pytest.mark.parametrize(("keys", "cause"), BAD, ids=[cause[:30] for _, cause in BAD])
def test_bad_launches_name_the_cause(project, keys, cause):
    with pytest.raises(FarmError) as error:
        kernel = load_kernel(split_k_spec(project, **keys))
        Problem(kernel, kernel.shapes(None)[0])
    assert cause in str(error.value)
