"""A spec's `inputs` and `verify` functions, and an arg's `expected` values."""

import numpy as np
import pytest

import farm
from tests.support.kernel_specs import own_spec

SPMV = """void twice(float *y, const int *starts, const int *columns, const float *values, const float *x) {
    for (int row = 0; row < ROWS; row++) {
        if (FAULT == 1 && starts[row] == starts[row + 1]) continue;
        y[row] = 0;
        for (int at = starts[row]; at < starts[row + 1]; at++) y[row] += values[at] * x[columns[at]];
    }
}"""
CSR = """import os, numpy as np
def is_first():
    return not os.path.exists("drawn") and not os.mkdir("drawn")
def matrix(ROWS, COUNT, rng):
    rows = np.sort(np.concatenate([np.arange(ROWS), rng.integers(0, ROWS, COUNT - ROWS)]))
    rows[rows == 3] = 3 if is_first() else 4
    columns, values = rng.integers(0, ROWS, COUNT), rng.random(COUNT)
    return {"starts": np.searchsorted(rows, np.arange(ROWS + 1)), "columns": columns, "values": values}
def product(starts, columns, values, x):
    assert 0 <= values.min() and values.max() <= 1
    return np.array([values[a:b] @ x[columns[a:b]] for a, b in zip(starts, starts[1:])])
"""


def test_inputs_are_drawn_again_for_the_winner(project, farm_here):
    """Only the first draw has no empty row."""
    project.write("csr.py", CSR)
    arrays = [("y", "float32", "ROWS"), ("starts", "int32", "ROWS + 1"), ("columns", "int32", "COUNT")]
    arrays += [("values", "float32", "COUNT"), ("x", "float32", "ROWS")]
    args = [
        {"name": name, "dtype": dtype, "shape": size, "role": "out" if name == "y" else "in"}
        for name, dtype, size in arrays
    ]
    project.write("own.c", SPMV)
    keys = {"inputs": "csr.py:matrix", "reference": "csr.py:product", "shapes": [{"ROWS": 50, "COUNT": 400}]}
    (result,) = farm_here("tune", project.spec("own.c", args=args, params={"FAULT": [1, 0]}, **keys))
    assert result["config"] == {"FAULT": 0}
    assert {"fresh", "large", "inputs_4"} <= set(result["checked_on"])
    assert not result["set_aside"]
    assert [each["status"] for each in project.json("trials") if each["config"]["FAULT"]][:2] == ["ok", "wrong_result"]


PARTS = """void twice(float *y, const float *x) {
    for (int i = 0; i < 8; i++) y[i] = 0;
    for (int i = PARTS == 3; i < N; i++) y[i % PARTS] += PARTS == 5 && x[i] > 50 ? 50 : x[i];
}"""
PARTS_ARGS = [
    {"name": "y", "dtype": "float32", "shape": 8, "role": "out"},
    {"name": "x", "dtype": "float32", "shape": "N"},
]
SAME_SUM = """from beside import TOLERANCE
def same(got, expected):
    return abs(got["y"].sum() - expected["y"].sum()) < TOLERANCE
"""


@pytest.mark.parametrize("reference", [None, "a['x'].sum(dtype='f8')"])
def test_verify_compares_sums_at_every_scale(project, farm_here, reference):
    project.write("check.py", SAME_SUM)
    project.write("beside.py", "TOLERANCE = 1e-3")
    project.write("own.c", PARTS)
    project.write("own.py", f"def f(**a):\n    return {reference}\n")
    spec = project.spec(
        "own.c",
        reference=reference and "own.py:f",
        args=PARTS_ARGS,
        params={"PARTS": [1, 8, 3, 5]},
        verify="check.py:same",
    )
    (result,) = farm_here("tune", spec)
    assert result["config"]["PARTS"] in (1, 8)
    assert "large" in farm_here("run", spec, "--config", "PARTS=8")["checked_on"]
    assert "same finds that the outputs disagree" in farm_here("run", spec, "--config", "PARTS=3", status=1)["error"]
    assert "on large floats" in farm_here("run", spec, "--config", "PARTS=5", status=1)["error"]


def test_verify_sees_every_block_of_a_large_launch(project):
    source = """__global__ void twice(float *y, const float *x) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        float sum = 0;
        for (int k = 0; k < 100; k++) sum += ((volatile float *)x)[i];
        y[i] = blockIdx.x == 1234 ? 0 : sum / 50;
    }"""
    project.write("check.py", "import numpy\ndef close(a, b):\n    return numpy.allclose(a['y'], b['y'], atol=1e-3)\n")
    keys = {"launch": {"grid": "N // 256", "block": 256}, "shapes": [{"N": 1 << 20}], "verify": "check.py:close"}
    failed = project.json(
        "run", own_spec(project, source, "2 * a['x']", **keys), "--device", "emulator:sm_80", status=1
    )
    assert failed["status"] == "wrong_result"


def spec_of(**keys):
    code = "void twice(float *y, const float *x) { for (int i = 0; i < 4; i++) y[i] = GAIN * x[i]; }"
    x = np.arange(4, dtype=np.float32)
    args = [
        {"name": "y", "data": x, "role": "out", **keys.pop("y", {})},
        {"name": "x", "dtype": x.dtype, "shape": 4, **keys.pop("x", {})},
    ]
    return {"name": "k", "target": "c", "code": code, "entry": "twice", "params": {"GAIN": [2, 3]}, "args": args} | keys


def test_expected_values_hold_for_the_given_data_and_the_default_for_the_rest(project):
    x, db = np.arange(4, dtype=np.float32), project.folder / "farm.db"
    (result,) = farm.tune(spec_of(x={"data": x}, y={"expected": 2 * x}), db=db)
    assert (result.config, "large" in result.checked_on) == ({"GAIN": 2}, True)
    with pytest.raises(farm.NoResultError, match=r"y\[1\] is 2.0, expected 5.0"):
        farm.tune(spec_of(x={"data": x}, y={"expected": 5 * x}), db=db)


BAD = [
    ({"inputs": lambda rng: rng.random(4)}, "must be a dict of arrays by name, not ndarray"),
    ({"inputs": lambda: {"z": [1]}}, "has 'z', but the input arrays with no other data are \\['x'\\]"),
    ({"inputs": lambda: {"x": [1, 2]}}, "for x has the shape \\[2\\], but x has \\[4\\]"),
    ({"inputs": lambda M: {}}, "inputs: .*TypeError.*it is called with the keywords rng"),
    ({"verify": lambda got, expected: None, "reference": lambda x: 2 * x}, "returns None"),
    ({"verify": lambda got, expected: got["z"], "reference": lambda x: 2 * x}, "verify: .* line \\d+: KeyError: 'z'"),
]


@pytest.mark.parametrize(("keys", "cause"), BAD, ids=[cause[:20] for _, cause in BAD])
def test_a_broken_function_is_an_error_before_any_trial(project, keys, cause):
    with pytest.raises(farm.FarmError, match=cause):
        farm.tune(spec_of(**keys), db=project.folder / "farm.db")
    assert project.json("trials") == []
