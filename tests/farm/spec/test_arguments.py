"""Structs, 8-bit floats, float parameters and ranges."""

import ctypes

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from farm.records.errors import FarmError
from farm.records.kernel import Arg, Method
from farm.spec.arguments import Arguments
from farm.spec.loading import load_kernel
from farm.spec.problem import Problem
from farm.spec.schema import ArgSpec
from farm.workers.arrays import as_bytes
from farm.workers.compare import Expectation
from tests.support import standin
from tests.support.kernel_specs import own_kernel, own_spec
from tests.support.project import DOUBLE_ARGS
from tests.support.rig import Rig

C_TYPES = {name: np.ctypeslib.as_ctypes_type(name) for name in "bool int8 int16 uint32 int64 float32 float64".split()}
STRUCTS = st.lists(
    st.recursive(st.sampled_from([*C_TYPES, "pointer"]), lambda fields: st.lists(fields, min_size=1, max_size=4)),
    min_size=1,
    max_size=6,
)


def described(name, kind):
    if isinstance(kind, list):
        return {"name": name, "fields": [described(f"f{at}", each) for at, each in enumerate(kind)]}
    return (
        {"name": name, "dtype": "int8", "shape": 1} if kind == "pointer" else {"name": name, "dtype": kind, "value": 1}
    )


def c_layout(kind):
    """The type, and the offset of each leaf in it."""
    if not isinstance(kind, list):
        return C_TYPES.get(kind, ctypes.c_void_p), [0]
    parts = {f"f{at}": c_layout(each) for at, each in enumerate(kind)}
    struct = type("S", (ctypes.Structure,), {"_fields_": [(name, its[0]) for name, its in parts.items()]})
    return struct, [getattr(struct, name).offset + offset for name, its in parts.items() for offset in its[1]]


@given(STRUCTS)
def test_a_struct_is_laid_out_as_c_does(kind):
    (ours,) = Arguments([ArgSpec(**described("s", kind))], {}).in_order
    theirs, offsets = c_layout(kind)
    assert (ours.size, ours.align) == (ctypes.sizeof(theirs), ctypes.alignment(theirs))
    assert [offset for offset, _ in ours.fields] == offsets


COUNT, GAIN = {"name": "count", "dtype": "int32", "value": "N"}, {"name": "gain", "dtype": "float32", "value": 2}
POINTER = {"dtype": "float32", "shape": [2], "fill": 2}


@pytest.mark.parametrize(
    ("declared", "passed", "error"),
    [
        ("{ int count; float gain; }", {"fields": [COUNT, GAIN]}, None),
        ("{ alignas(32) int count; float gain; }", {"fields": [COUNT, GAIN]}, None),
        ("{ int count; alignas(16) float gain; }", {"fields": [COUNT, GAIN | {"align": 16}]}, None),
        ("{ int count; float gain; }", POINTER, "a struct of 8 bytes, by value; `args` passes a pointer"),
        ("{ double gain; }", POINTER, "describe the struct with `fields`"),
        ("{ int count, more; float gain; }", {"fields": [COUNT, GAIN]}, "`args` passes a struct of 8 bytes"),
    ],
)
def test_a_struct_must_be_what_the_kernel_takes(project, declared, passed, error):
    source = f"""struct Job {declared};
    __global__ void twice(float *y, const float *x, char odd, Job job) {{
        y[threadIdx.x] = job.gain * x[threadIdx.x];
    }}"""
    args = [*DOUBLE_ARGS, {"name": "odd", "dtype": "int8", "value": 1}, {"name": "job", **passed}]
    with Rig(
        own_spec(project, source, "2 * a['x']", args=args, launch={"grid": 1, "block": "N"}), emulate="sm_80"
    ) as rig:
        trial = rig.trial()
    assert trial.status == ("launch_error" if error else "ok")
    assert (error or "") in (trial.error or "")


def test_a_struct_that_wraps_a_pointer_takes_an_array(project):
    source = """struct View { const float *at; };
    __global__ void twice(float *y, View x) { y[threadIdx.x] = 2 * x.at[threadIdx.x]; }"""
    with Rig(own_spec(project, source, "2 * a['x']", launch={"grid": 1, "block": "N"}), emulate="sm_80") as rig:
        assert rig.trial().status == "ok"


FP8 = """#include <cuda_fp8.h>
__global__ void twice(TYPE *y, const TYPE *x, TYPE gain) {
    if (threadIdx.x < N - (FAULT == 2))
        y[threadIdx.x] = TYPE((FAULT == 1 ? 2 : 1) * float(gain) * float(x[threadIdx.x]));
}"""


@pytest.mark.parametrize(("dtype", "place"), [("float8_e4m3fn", "emulator"), ("float8_e5m2", "standin")])
def test_8_bit_floats(project, dtype, place):
    args = [*(arg | {"dtype": dtype} for arg in DOUBLE_ARGS), {"name": "gain", "dtype": dtype, "value": 1.5}]
    keys = {"params": {"FAULT": [0, 1, 2], "TYPE": [f"__nv_fp8_{dtype[7:11]}"]}, "launch": {"grid": 1, "block": "N"}}
    spec = own_spec(project, FP8, "1.5 * a['x'].astype('f4')", args=args, shapes=[{"N": 64}], transforms=False, **keys)
    where, env = (["--device", "emulator:sm_80"], {}) if place == "emulator" else ([], standin.environment())
    (result,) = project.json("tune", spec, *where, env=env)
    assert {"large", "small", "first"} <= set(result["checked_on"])
    assert {each["config"]["FAULT"]: each["status"] for each in project.searched()} == {
        0: "ok",
        1: "wrong_result",
        2: "wrong_result",
    }


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_an_8_bit_float_may_be_off_by_one_step_but_not_by_three(dtype):
    expected = np.arange(0x20, 0x60, dtype=np.uint8)
    expectation = Expectation(Arg("y", np.dtype(dtype).name, "out", expected.shape), expected, Method())
    assert [expectation.mismatch(as_bytes(expected + step)) is None for step in np.uint8([1, 255])] == [True, True]
    assert expectation.mismatch(expected + 3).wrong > expected.size // 2


def test_float_parameters(project, farm_here):
    source = """void twice(float *y, const float *x, float w) {
        for (int i = 0; i < N; i++) y[i] = w * x[i] + (2 - W) * x[i];
    }"""
    args = [*DOUBLE_ARGS, {"name": "w", "dtype": "float32", "value": "W"}]
    keys = {"params": {"W": [0.5, 1.25, 1e-3, 2, 7.5]}, "constraints": ["W < 2.5"]}
    spec = own_kernel(project, source, "2 * a['x']", args=args, **keys)
    farm_here("tune", spec)
    assert {(each["config"]["W"], each["status"]) for each in project.searched()} == {
        (w, "ok") for w in (0.5, 1.25, 1e-3, 2)
    }
    farm_here("tune", spec)
    assert len(project.searched()) == 4
    assert farm_here("run", spec, "--config", "W=0.75")["config"] == {"W": 0.75}


def test_a_range_follows_the_shape(project):
    args = [*DOUBLE_ARGS, {"name": "at", "dtype": "int32", "shape": ["N"], "range": [0, "N - 1"]}]
    kernel = load_kernel(project.spec(args=args))
    assert [Problem(kernel, {"N": n}).args[-1].range for n in (64, 4096)] == [(0, 63), (0, 4095)]


BAD = [
    ({"dtype": "int32", "shape": 4, "range": ["N", 0]}, "range [1000, 0] is empty"),
    ({"dtype": "int32", "shape": 4, "range": [0, "MICROSECONDS"]}, "args.z.range: 'MICROSECONDS' uses the parameter"),
    ({"dtype": "int32", "shape": "MICROSECONDS"}, 'the role "scratch"'),
    ({"dtype": "int32", "shape": 4, "role": "scratch", "range": [0, 1]}, "a scratch array takes no `range`"),
    ({"null": True, "shape": 4}, "a null pointer takes no `shape`"),
    ({"fields": [COUNT], "value": 4}, "a struct takes no `value`"),
    ({"fields": [COUNT, COUNT]}, "two are named z.count"),
    ({"fields": [{"name": "a", "value": 1}]}, "args.z.fields.a: dtype: this key is required"),
    ({"dtype": "float8_e4m3fn", "value": 500}, "500 is out of range for float8_e4m3fn"),
]


@pytest.mark.parametrize(("arg", "cause"), BAD, ids=[cause[:30] for _, cause in BAD])
def test_bad_args_name_the_cause(project, arg, cause):
    with pytest.raises(FarmError) as error:
        kernel = load_kernel(project.spec(args=[*DOUBLE_ARGS, {"name": "z", **arg}]))
        Problem(kernel, kernel.shapes(None)[0])
    assert cause in str(error.value)
