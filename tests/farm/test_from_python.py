"""`farm.tune` with a dict or a `farm.Spec`, and `farm.load` with its result."""

import json
import pickle
import sys
import threading

import numpy as np
import pytest

import farm
from farm.spec.loading import load_kernel
from tests.support.rig import Rig

SOURCE = """void scale(float *y, const float *x) {
    for (int i = 0; i < 64; i += UNROLL) y[i] = 2 * x[i], y[i + 1] = 2 * x[i + 1];
}"""
LOCK = threading.Lock()
X = np.linspace(-1, 1, 64, dtype=np.float32)


def spec_of(x=X, **keys):
    args = [{"name": "y", "data": X, "role": "out"}, {"name": "x", "data": x}]
    usual = {
        "name": "scale",
        "target": "c",
        "code": SOURCE,
        "entry": "scale",
        "params": {"UNROLL": (2, 4)},
        "args": args,
    }
    return usual | {"reference": lambda x: 2 * x} | keys


def test_tune_and_load_with_no_file_but_the_store(project, monkeypatch, capsys):
    monkeypatch.chdir(project.folder)
    (best,) = farm.tune(spec_of())
    assert best.config == {"UNROLL": 2}
    monkeypatch.chdir("/")
    db = project.folder / "farm.db"
    for function in (farm.load(best), farm.load(pickle.loads(pickle.dumps(best))), farm.load(farm.best(db=db)[0])):
        np.testing.assert_array_equal(function(X), 2 * X)
    as_json = json.loads(json.dumps(best))
    np.testing.assert_array_equal(farm.load(as_json, db=db)(X), 2 * X)
    np.testing.assert_array_equal(farm.load(as_json | {"config": {"UNROLL": 4}}, db=db)(X), 2 * X)
    assert "has a newer winner than this result, so that one is loaded: UNROLL=2" in capsys.readouterr().err


def test_torch_tensors_give_dtypes_and_shapes(project):
    torch = pytest.importorskip("torch")
    x = torch.linspace(-1, 1, 64, requires_grad=True).to(torch.bfloat16).reshape(8, 8).T
    code = "void scale(unsigned short *y, const unsigned short *x, int n) { while (n--) y[n] = x[n] ^ 0x8000; }"
    args = [{"name": "y", "data": x, "role": "out"}, {"name": "x", "data": x}, {"name": "n", "data": np.int32(64)}]
    spec = farm.Spec(**spec_of(code=code, args=args, params={}, reference=lambda x: -x))
    assert [(arg.dtype, arg.shape) for arg in spec.args] == [("bfloat16", ["8", "8"])] * 2 + [("int32", None)]
    (best,) = farm.tune(spec, db=project.folder / "farm.db")
    assert torch.equal(farm.load(best)(x), -x.detach())


@pytest.mark.parametrize(
    "constraint",
    [
        lambda A, B: A * B == 6,
        lambda p: p["A"] * p["B"] == 6,
        lambda **p: p["A"] * p["B"] == 6,
        lambda B, A, device_l1_bytes: 6 / (A * B) == 1,
    ],
)
def test_a_constraint_may_be_a_function(project, constraint):
    with Rig(spec_of(params={"A": np.arange(7), "B": range(4)}, constraints=[constraint, "A > 2"])) as rig:
        assert list(rig.space) == [{"A": 3, "B": 2}, {"A": 6, "B": 1}]


NOTEBOOK = """
import numpy as np
from farm.spec.loading import load_kernel
class Gain:
    names = {"a", "b", "c"}
    def of(self, x):
        return GAIN * x
def inner(x):
    return Gain().of(x) + OFFSETS[0]
GAIN, OFFSETS = 2, np.zeros(3)
args = [dict(name="y", dtype="int8", shape=1, role="out")]
print(load_kernel(dict(name="k", target="c", code="k", entry="k", args=args, reference=lambda x: inner(x))).version)
"""


def test_a_function_is_keyed_by_what_it_does_and_not_by_where_it_stands(project):
    def version(text):
        return project.farm("-c", text, program=[sys.executable]).stdout

    same = {version(NOTEBOOK), version("# moved down\n\n" + NOTEBOOK)}
    edits = [("GAIN * x", "x * GAIN"), ("= 2,", "= 3,"), ("np.zeros", "np.ones")]
    assert len(same) == 1
    assert len(same | {version(NOTEBOOK.replace(*edit)) for edit in edits}) == 4


def test_each_object_is_part_of_the_version():
    changes = [{}, {"code": SOURCE + " "}, {"x": X + 1}, {"reference": lambda x: x + x}, {"verify": np.allclose}]
    changes += [{"inputs": lambda rng, step=step: {}} for step in (1, 2)]
    assert len({load_kernel(spec_of(**each)).version for each in changes}) == len(changes)
    assert load_kernel(spec_of(x=X.copy(), constraints=[lambda UNROLL: True])).version == load_kernel(spec_of()).version


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"parms": {}}, "unknown key 'parms'; did you mean params?"),
        ({"x": [1, 2]}, "args.x: data: a list has no dtype"),
        ({"x": X[:0]}, "args.x: data: it has no elements"),
        ({"x": np.array(["a"])}, "args.x.dtype"),
        ({"reference": 5}, "reference: 5 is neither a string nor a function"),
        ({"constraints": [lambda A, B: True]}, "takes A, but the names are UNROLL"),
        ({"constraints": [lambda p: p["A"]]}, "raises KeyError: 'A'"),
        ({"reference": lambda x, lock=LOCK: x}, "cannot be sent"),
    ],
)
def test_bad_keys_name_the_cause(project, keys, cause):
    with pytest.raises(farm.FarmError, match=cause):
        farm.tune(spec_of(**keys), db=project.folder / "farm.db")
