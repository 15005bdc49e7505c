"""Tensor maps as a spec's arguments: their errors, and one kernel from its spec to its export."""

import ctypes
import shutil

import numpy as np
import pytest

import farm
from tests.support import standin
from tests.support.device import call_in, driver, new_stream, pointer, to_device, to_host
from tests.support.project import KERNELS

HOPPER = "Stand-in H100:sm_90"


def spec_of(project, tiles=None, **keys):
    shutil.copy(KERNELS / "pipeline.cu", project.folder)
    project.write("answer.py", "def product(a, b, **rest):\n    return a.astype('f4') @ b.astype('f4').T\n")
    steps = {"name": "steps", "dtype": "int32", "value": "ceil_div(K, 64)"}
    args = [
        {"name": "a", "dtype": "float16", "shape": [100, "K"]},
        {"name": "b", "dtype": "float16", "shape": [16, "K"]},
        {"name": "c", "dtype": "float32", "shape": [100, 16], "role": "out"},
        {"name": "a_tiles", "tensor_map": {"of": "a", "box": [64, "DEPTH"], "swizzle": 128} | (tiles or {})},
        {"name": "b_tiles", "tensor_map": {"of": "b", "box": [8, 64], "swizzle": 128}},
        {"name": "output", "fields": [steps, {"name": "c", "align": 64, "tensor_map": {"of": "c", "box": [64, 16]}}]},
        *({"name": name, "dtype": "int32", "value": 0} for name in ("surplus", "flip")),
    ]
    usual = {"target": "cuda", "entry": "pipeline", "args": args, "shapes": [{"K": 200}], "transforms": False}
    usual |= {"params": {"DEPTH": [128, 64]}, "launch": {"grid": 2, "block": 256}, "reference": "answer.py:product"}
    return project.spec("pipeline.cu", **usual | keys)


def operands():
    a, b = (np.random.default_rng(0).integers(-3, 4, (rows, 200)).astype(np.float16) for rows in (100, 16))
    return a, b, a.astype(np.float32) @ b.astype(np.float32).T


def capability():
    return driver().capability(0)


def call_the_export(folder):
    (a, b, expected), stream = operands(), new_stream()
    a, b, c = (to_device(each, stream=stream) for each in (a, b, 0 * expected))
    dispatch = ctypes.CDLL(str(folder / "kernel.so")).twice_dispatch
    assert dispatch(ctypes.c_int64(200), *map(pointer, (a, b, c)), ctypes.c_void_p(stream)) == 0
    loaded = farm.load(folder)(a, b)
    driver().synchronize(stream)
    assert [(to_host(each) == expected).all() for each in (c, loaded)] == [True, True]


def test_from_spec_to_export(project, gpu):
    gpu = gpu and standin.environment(HOPPER, "pycuda")  # whose own launches would misplace a map
    if call_in(gpu, capability) != 90:
        pytest.skip("needs sm_90")
    project.farm("tune", spec_of(project, shapes=[{"K": 200}, {"K": 64}]), env=gpu)
    project.farm("export", "twice", "--to", "out")
    call_in(gpu, call_the_export, project.folder / "out")


def test_on_the_emulator_a_box_that_cannot_be_is_left_out(project):
    (best,) = farm.tune(spec_of(project), device="emulator:sm_90", db=project.folder / "farm.db")
    assert [trial["config"] for trial in project.searched()] == [{"DEPTH": 64}]
    a, b, expected = operands()
    np.testing.assert_array_equal(farm.load(best)(a, b), expected)


@pytest.mark.parametrize(
    ("tiles", "words"),
    [
        ({"of": "z"}, "of: 'z' is not an array"),
        ({"box": [64]}, "box: it has 1 entries, but the shape has 2"),
        ({"box": [64, 4]}, "a row of the box is 8 bytes, and must be a multiple of 16"),
        ({"box": [64, 128]}, "more than the swizzle's 128"),
        ({"swizzle": 16}, "swizzle: 16 is none of 0, 32, 64, 128"),
        ({"shape": [100, 100]}, "a stride is 200 bytes"),
        ({"strides": ["K", 2]}, "the last one is 2"),
        ({"offset": 8}, "it ends at byte 40016 of a, which has 40000"),
        ({"dtype": "int16", "padding": "NaN"}, "only floats"),
        ({"dtype": "complex64"}, "cannot hold complex64"),
    ],
)
def test_a_bad_map_is_refused_by_name(project, farm_here, tiles, words):
    printed = farm_here("tune", spec_of(project, tiles), "--device", "emulator:sm_90", status=2)
    assert "args.a_tiles.tensor_map" in printed and words in printed


def test_check_points_at_the_source_of_a_missing_fence(project, farm_here):
    spec, source = spec_of(project), project.folder / "pipeline.cu"
    source.write_text(text := source.read_text().replace("fence.proxy.async; ", ""))
    (check,) = farm_here("check", spec, "--device", "emulator:sm_90", "--json", status=1)["checks"]
    store, write = (text.partition(each)[0].count("\n") + 1 for each in (".global.shared::cta.bulk", "= d[i]"))
    assert (check["kind"], check["line"]) == ("race", store)
    assert f"pipeline.cu:{write}, with no fence.proxy.async" in check["reason"]
