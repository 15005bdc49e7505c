"""Specs with an `op`, from the file to the export."""

import json
import sys
import tomllib

import numpy as np
import pytest
import scipy.special

import farm
from farm.spec.loading import load_kernel
from farm.spec.problem import Problem
from tests.support import standin
from tests.support.project import ROOT, toml
from tests.support.rig import Rig

OPS = """import kernelgen as kg
print("what a module prints stays out of the JSON")

def roots(R, C, power=2):
    x = kg.placeholder((R, C), name="my x")
    c = kg.reduce_axis(C)
    return [x, kg.compute((R,), lambda r: kg.sum(kg.log(x[r, c]) ** power, axis=c), name="y")]

def shifted(R, C):
    x = kg.placeholder((R, C))
    def element(r, c):
        return x[r, c + 1]
    return [x, kg.compute((R, C), element)]

def branching(R, C):
    x = kg.placeholder((R, C))
    return [x, kg.compute((R, C), lambda r, c: x[r, c] if r else 0)]

def cancelling(R, C):
    x, k = kg.placeholder((R, C)), kg.reduce_axis(C)
    return [x, kg.compute((R,), lambda r: kg.sum(x[r, k] - kg.sum(x[r, k], k) / C, k))]

def ending(R, C):
    import os; os._exit(3)

def likeliest(R, C):
    x = kg.placeholder((R, C), name="x")
    return [x, kg.top_k(kg.compute((R, C), lambda r, c: kg.exp(x[r, c] / 100)), 200)[1]]
"""


def spec(project, **keys):
    project.write("ops.py", OPS)
    return project.write(
        "op.toml", toml({"name": "op", "target": "c", "op": "ops.py:roots", "shapes": [{"R": 5, "C": 37}]} | keys)
    )


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"op": "ops.py:shifted"}, "op: ops.py, line 12: index 1 of the tensor 'input' can go out of its bounds"),
        ({"op": "ops.py:branching"}, "op: ops.py, line 17: an expression has no value yet"),
        ({"shapes": [{"R": 0, "C": 3}]}, "op: ops.py, line 5: the tensor 'my x' has the empty shape (0, 3)"),
        ({"op": "ops.py:ending"}, "op: ops.py:ending "),
        ({"op": "ops.py:absent"}, "defines no function 'absent'"),
        ({"op": "matmull"}, "did you mean matmul?"),
        ({"op": "matmul"}, "the shape variables of matmul are M, N, K, but the shape has R, C"),
        ({"op": "softmax", "dtype": "int8"}, "it is for floats"),
        ({"op": "softmax", "options": {"axis": 0}}, "has no option 'axis'"),
        ({"dtype": "float64"}, "the tensors of roots are float32"),
        ({"source": "x.c"}, "source: the compiler works that out"),
        ({"params": {"A": [1]}}, "params: the compiler derives those"),
        ({"target": "ptx"}, "cannot be generated as ptx"),
        ({"op": "softmax", "schedule": "ops.py"}, "schedule: ops.py: line"),
        ({"op": "softmax", "measure": {"objective": "energy"}}, "only cuda, ptx and python kernels take it"),
    ],
)
def test_bad_input_is_refused_before_any_search(project, farm_here, keys, cause):
    assert cause in farm_here("tune", spec(project, **keys), status=2)
    assert not (project.folder / "farm.db").exists()


def test_show(project, farm_here):
    shown = farm_here("show", spec(project, op="SoftMax"), "--config", "VECTORS=2", "--ir", "lower")
    assert (shown["config"]["VECTORS"], "block top:" in shown["ir"], "void op(" in shown["source"]) == (2, True, True)
    project.write("mine.schedule", b"\xef\xbb\xbf" + shown["schedule"].replace("\n", "\r\n").encode())
    assert farm_here("show", spec(project, op="softmax", schedule="mine.schedule"))["source"] == shown["source"]
    assert "did you mean vectorize_loops?" in farm_here("show", "op.toml", "--ir", "vectorize", status=2)
    assert "is not a parameter" in farm_here("show", "op.toml", "--config", "VECTORS=2", status=2)
    assert "ROOWS" in farm_here("show", spec(project, op="softmax", constraints=["ROOWS > 1"]), status=2)
    assert "#define MR 4" in farm_here("show", ROOT / "configs/sgemm.toml", "--config", "MR=4,NV=2")["source"]


def test_a_schedule_by_hand_has_parameters_and_is_checked_against_the_reference(project):
    project.write("mine.schedule", 'split("y", "k", LANES)\nvectorize("y", "k.i")')
    project.write("wrong.py", "import numpy as np\ndef sums(my_x): return (np.log(my_x) ** 2).sum(1)")
    keys = {"schedule": "mine.schedule", "params": {"LANES": [4, 128]}, "options": {"power": 3}}
    with Rig(spec(project, **keys)) as rig:
        assert (rig.trial().status, "may have 64" in rig.trial(LANES=128).error) == ("ok", True)
    with Rig(spec(project, **keys, reference="wrong.py:sums")) as rig:
        assert rig.trial().status == "wrong_result"


def test_an_output_that_is_all_rounding_error_passes(project, farm_here):
    assert farm_here("run", spec(project, op="ops.py:cancelling", shapes=[{"R": 50, "C": 300}]))["status"] == "ok"


def test_a_top_k_may_order_near_ties_either_way_but_no_others(project):
    keys = {"op": "ops.py:likeliest", "shapes": [{"R": 20, "C": 200}]}
    order = "import numpy as np\ndef order(x): return np.argsort(-np.round(x * {}), kind='stable')"
    for steps, status in ((1e4, "ok"), (10, "wrong_result")):
        reference = project.write(f"{status}.py", order.format(steps))
        with Rig(spec(project, **keys, reference=f"{reference}:order")) as rig:
            assert rig.trial().status == status


def test_the_version_follows_the_operator_and_the_generator(project, monkeypatch):
    versions = [
        load_kernel(spec(project, **keys)).version
        for keys in ({}, {"shapes": []}, {"options": {"power": 3}}, {"dtype": "float32"})
    ]
    project.write("ops.py", OPS.replace("kg.log", "kg.exp"))
    versions.append(load_kernel(project.folder / "op.toml").version)
    monkeypatch.setattr("farm.spec.generator.generator_version", lambda: "later")
    versions.append(load_kernel(spec(project)).version)
    assert (versions[0], len(set(versions))) == (versions[1], 5)


def test_every_shipped_spec_is_in_the_nightly_sweep_and_defines_its_operator():
    patterns = tomllib.loads((ROOT / "configs/nightly.toml").read_text())["specs"]
    swept = {path for pattern in patterns for path in (ROOT / "configs").glob(pattern)}
    for path in (ROOT / "configs/generated").glob("*.toml"):
        kernel = load_kernel(path)
        arrays = [arg for arg in Problem(kernel, kernel.shapes(None)[0]).args if arg.is_buffer]
        assert path in swept and arrays[-1].role == "out"


def test_tune_export_load_and_evidence(project, farm_here):
    shipped = ROOT / "configs/generated/dense_gelu.toml"
    (result,) = project.json("tune", shipped, "--shape", "M=13,N=37,K=29", "--trials", 4, "--seed", 0)
    assert result["gflops"] > 0
    assert [trial["status"] for trial in farm_here("trials") if trial["purpose"] == "search"] == ["ok"] * 4
    assert farm_here("export", "dense_gelu", "--to", "out")["entry"] == "dense_gelu"
    x, w, bias = (np.random.default_rng(0).normal(size=shape).astype(np.float32) for shape in ((13, 29), (29, 37), 37))
    z = x @ w + bias
    np.testing.assert_allclose(farm.load("out")(x, w, bias), z * scipy.special.ndtr(z), atol=2e-5)

    record = farm_here("evidence", "dense_gelu", "--to", "out", "--passes", 3, "--duration", "0.2s")
    assert record == json.loads((project.folder / "out/evidence.json").read_text())
    assert [name for name, holds in record["gates"].items() if holds] == ["measured", "real_data"]
    passes = record["run"]["passes"]
    assert (len(passes), len({each["checksum"] for each in passes}), record["throughput"]["gflops"] > 0) == (3, 1, True)
    assert (record["power"]["watts"], record["resources"]["registers"]) == (None, None)
    assert "--passes 0 is not" in farm_here("evidence", "dense_gelu", "--to", "out", "--passes", 0, status=2)


CALL = """
import ctypes, farm, numpy as np
from tests.support.device import new_stream, pointer, to_device, to_host
x = np.random.default_rng(0).uniform(0.5, 2, (2, 20000)).astype(np.float32)
np.testing.assert_allclose(farm.load("out")(x), (np.log(x) ** 2).sum(1), 1e-4)
given, y = to_device(x), to_device(np.zeros(2, np.float32))
arguments = [ctypes.c_int64(2), ctypes.c_int64(20000), pointer(given), pointer(y), ctypes.c_void_p(new_stream())]
assert ctypes.CDLL("out/kernel.so").op_dispatch(*arguments) == 0
np.testing.assert_allclose(to_host(y), (np.log(x) ** 2).sum(1), 1e-4)
"""


def test_several_kernels_with_scratch_memory(project, farm_here):
    path = spec(project, target="cuda", shapes=[{"R": 2, "C": 20000}, {"R": 3, "C": 5}])
    project.farm("tune", path, "--device", "emulator:sm_86", "--trials", 1)
    manifest = farm_here("export", "op", "--shape", "R=2", "--to", "one")
    assert (len(manifest["launches"]), len(manifest["scratch"]), len(manifest["resources"]["kernels"])) == (2, 1, 2)
    farm_here("export", "op", "--to", "out")
    project.farm("-c", CALL, program=[sys.executable], env=standin.environment())
