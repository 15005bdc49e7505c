"""Specs with clusters, cooperative grids and several launches, on the emulator and through the driver."""

import ctypes
import shutil
import time

import numpy as np
import pytest

import farm
from tests.kernels import clusters as answers
from tests.support import standin
from tests.support.device import call_in, driver, new_stream, pointer, to_device, to_host
from tests.support.kernel_specs import own_spec
from tests.support.project import KERNELS
from tests.support.rig import Rig

HOPPER = "Stand-in H100:sm_90"
ARGS = [
    {"name": "y", "dtype": "int32", "shape": ["N", 64], "role": "out"},
    {"name": "work", "dtype": "int32", "shape": ["N", 64], "role": "scratch"},
    {"name": "x", "dtype": "int32", "shape": ["N", 64], "range": [1, 1000]},
    {"name": "middle", "dtype": "int32", "shape": ["N", 64], "role": "scratch"},
]
GRID = {"entry": "grid_sync", "args": ["y", "work", "middle"], "grid": "N", "block": 64, "cooperative": True}


def spec_of(project, launches, reference="both", **keys):
    for name in ("clusters.cu", "clusters.py"):
        shutil.copy(KERNELS / name, project.folder)
    usual = {"target": "cuda", "entry": None, "args": ARGS, "shapes": [{"N": 8}], "transforms": False}
    return project.spec("clusters.cu", reference=f"clusters.py:{reference}", launches=launches, **usual | keys)


def passing_on(entry, **keys):
    return {"entry": entry, "args": ["middle", "work", "x"], "grid": "N", "block": 64, **keys}


def call_the_export(folder, reference):
    """By `farm.load` and by the dispatcher, each within a graph."""
    stream, x = new_stream(), np.arange(8 * 64, dtype=np.int32).reshape(8, 64)
    kernel, dispatch = farm.load(folder), ctypes.CDLL(str(folder / "kernel.so")).twice_dispatch
    there, results = to_device(x, stream=stream), [to_device(0 * x)]

    def both():
        results.append(kernel(there))
        assert dispatch(ctypes.c_int64(8), pointer(results[0]), pointer(there), ctypes.c_void_p(stream)) == 0

    driver().launch_graph(driver().capture(stream, both), stream)
    driver().synchronize(stream)
    assert [(to_host(y) == getattr(answers, reference)(x)).all() for y in results] == [True, True]


def capability():
    return driver().capability(0)


def test_from_spec_to_export(project, gpu):
    gpu = gpu and standin.environment(HOPPER)
    has_clusters = call_in(gpu, capability) >= 90
    launches = [passing_on("pass_on", cluster=[4]), GRID] if has_clusters else [GRID | {"args": ["y", "work", "x"]}]
    reference = "both" if has_clusters else "rotated"
    spec = spec_of(project, launches, reference, shapes=[{"N": 8}, {"N": 4}], measure={"timer": "graph"})
    project.farm("tune", spec, env=gpu)
    project.farm("export", "twice", "--to", "out")
    call_in(gpu, call_the_export, project.folder / "out", reference)


def test_an_estimated_winner_loads_on_the_emulator(project):
    (best,) = farm.tune(
        spec_of(project, [passing_on("in_fours"), GRID]), device="emulator:sm_90", db=project.folder / "farm.db"
    )
    x = np.arange(8 * 64, dtype=np.int32).reshape(8, 64)
    assert (farm.load(best)(x) == answers.both(x)).all()


SIZED = """
#define KERNEL(name, ...) extern "C" __global__ void __VA_ARGS__ name(float *y, const float *x) { \\
    y[blockIdx.x] = __clusterSizeInBlocks() / 2 * x[blockIdx.x]; }
KERNEL(any_size)
KERNEL(in_fours, __cluster_dims__(4, 1, 1))
KERNEL(at_most_two, __launch_bounds__(64, 1, 2))
"""


@pytest.mark.parametrize("where", ["emulator", "ctypes", "pycuda"])
def test_what_cannot_be_resident_is_a_misfit(project, where):
    cases = [
        {"entry": "any_size", "cluster": [4]},
        {"entry": "in_fours"},
        {"entry": "in_fours", "cluster": [2]},
        {"entry": "in_fours", "grid": 6},
        {"entry": "at_most_two", "cluster": [4]},
        {"entry": "any_size", "grid": 133, "shared_bytes": 200_000, "cooperative": True},
    ]
    launches = [{"grid": "N", "block": 1, "when": f"CASE == {at}"} | case for at, case in enumerate(cases)]
    keys = {"entry": None, "launch": None, "params": {"CASE": range(6)}, "shapes": [{"N": 8}]}
    place = {"emulate": "sm_90"} if where == "emulator" else {"environment": standin.environment(HOPPER, where)}
    with Rig(own_spec(project, SIZED, launches=launches, **keys), **place) as rig:
        found = [rig.check(rig.build(CASE=case)) for case in range(6)]
    assert [each.status for each in found[:2]] == ["ok", "ok"], found
    assert [each.error for each in found[2:] if each.conditions.get("misfit")] == [
        "the cluster (2, 1, 1) is not the (4, 1, 1) that the kernel's __cluster_dims__ requires",
        "the grid (6, 1, 1) is not a multiple of the cluster (4, 1, 1)",
        "needs 4 blocks in a cluster; the limit for it is 2",
        "its cooperative grid needs 133 blocks resident at once; the limit for it on this GPU is 132",
    ]


def test_an_endless_loop_around_a_grids_barrier_times_out(project):
    launch = GRID | {"entry": "grid_endless", "args": ["y", "work", "x"]}
    with Rig(spec_of(project, [launch], "rotated", measure={"timeout_s": 0.5}), emulate="sm_80") as rig:
        assert rig.check(rig.build()).status == "timeout"


STAGES = """
extern "C" __global__ void first(float *parts, const float *x) {
    int at = blockIdx.x * blockDim.x + threadIdx.x;
    for (int step = 0; step < 400 || blockIdx.x == ENDLESS; step++) parts[at] = *(volatile float *)(x + at);
}
extern "C" __global__ void second(float *y, const float *parts) {
    int at = blockIdx.x * blockDim.x + threadIdx.x;
    y[at] = 2 * parts[at];
}"""


def test_the_deadline_of_an_earlier_launch_is_for_each_block(project):
    args = [
        {"name": name, "dtype": "float32", "shape": ["N"], "role": role}
        for name, role in (("y", "out"), ("x", "in"), ("parts", "scratch"))
    ]
    launches = [
        {"entry": entry, "args": names, "grid": "N // 64", "block": 64}
        for entry, names in (("first", ["parts", "x"]), ("second", ["y", "parts"]))
    ]
    keys = {"entry": None, "launch": None, "params": {"ENDLESS": [-1, 1023]}, "measure": {"timeout_s": 0.5}}
    spec = own_spec(project, STAGES, args=args, launches=launches, shapes=[{"N": 2**16}], **keys)
    with Rig(spec, emulate="sm_80") as rig:
        sound, endless = rig.build(), rig.build(ENDLESS=1023)
        assert rig.check(sound).status == "ok"
        start = time.monotonic()
        assert rig.check(endless).status == "timeout"
    assert time.monotonic() - start < 30


IN_PLACE = """
extern "C" __global__ void copy(float *y, const float *x) { y[blockIdx.x] = x[blockIdx.x]; }
extern "C" __global__ void twice(float *y, const float *x) {
    for (int step = 0; step < 20000; step++) asm volatile("nanosleep.u32 0;" ::: "memory");
    y[blockIdx.x] *= 2;
}"""


def test_what_a_sampled_launch_has_yet_to_update_is_not_compared(project):
    launches = [{"entry": entry, "grid": "N", "block": 1} for entry in ("copy", "twice")]
    spec = own_spec(project, IN_PLACE, entry=None, launch=None, launches=launches, shapes=[{"N": 2**15}])
    with Rig(spec, emulate="sm_80") as rig:
        found = rig.check(rig.build())
    assert (found.status, found.conditions["sampled"]) == ("ok", True)


def test_a_kernel_on_8_bit_floats(project):
    source = """#include <cuda_fp8.h>
        __global__ void twice(__nv_fp8_e5m2 *y, const __nv_fp8_e4m3 *x) {
            y[threadIdx.x] = __nv_fp8_e5m2(2 * float(x[threadIdx.x]));
        }"""
    args = [
        {"name": "y", "dtype": "float8_e5m2", "shape": ["N"], "role": "out"},
        {"name": "x", "dtype": "float8_e4m3fn", "shape": ["N"]},
    ]
    spec = own_spec(project, source, "2 * a['x'].astype(float)", args=args, launch={"grid": 1, "block": "N"})
    with Rig(spec, emulate="sm_89") as rig:
        assert b"e4m3x2" in (build := rig.build()).files["kernel.ptx"]
        assert rig.check(build).status == "ok"
