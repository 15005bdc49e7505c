"""Python functions as kernels, on the CPU."""

import functools
import os
import subprocess
import sys
import time

import numpy as np
import pytest

import farm
from farm.spec.loading import load_kernel
from tests.support.project import DOUBLE_ARGS, ROOT, toml
from tests.support.rig import Rig

KEYS = {"name": "twice", "target": "python", "shapes": [{"N": 1000}], "args": DOUBLE_ARGS}
X = np.linspace(-1, 1, 1000, dtype=np.float32)


def spec(function, **keys):
    return {**KEYS, "function": function, "reference": lambda x: 2 * x, **keys}


def faulty(y, x, FAULT):
    np.multiply(x, 2, out=y[: 999 if FAULT == "shapes" else None])
    match FAULT:
        case "past the end":
            np.lib.stride_tricks.as_strided(y, (1001,))[-1] = 0
        case "input":
            x[3] = 0
        case "large values":
            np.clip(y, -4, 4, out=y)
        case "aborts":
            os.abort()
        case "exits":
            sys.exit(3)
        case "hangs":
            faulty.calls = getattr(faulty, "calls", 0) + 1
            time.sleep(100 * (faulty.calls > 1))
        case "dtype":
            return 2.0 * x.astype("float64")
    return y


def test_a_function_is_checked_like_any_candidate(project):
    faults = ["none", "shapes", "past the end", "input", "aborts", "exits", "hangs", "dtype"]
    keys = spec(faulty, params={"FAULT": faults}, measure={"timeout_s": 1})
    (result,) = farm.tune(keys, db=project.folder / "farm.db")
    assert (result.config, result.evidence) == ({"FAULT": "none"}, "measured")
    assert {"fresh", "large", "fence_after"} <= set(result.checked_on)
    found = {each["config"]["FAULT"]: f"{each['status']}: {each['error']}" for each in project.searched()}
    for fault, words in {
        "shapes": f"crash: test_python.py, line {faulty.__code__.co_firstlineno + 1}: ValueError: operands could not",
        "past the end": "wrong_result: wrote out of bounds, past the end of the buffer y",
        "input": "wrong_result: altered the input x[3]",
        "aborts": "crash: died of SIGABRT",
        "exits": "SystemExit: 3",
        "hangs": "timeout: ",
        "dtype": "wrong_result: it returned y as float64, but the spec has float32",
    }.items():
        assert words in found[fault]

    # The faster config is right on the usual data alone.
    paced = spec(lambda y, x, FAULT: (faulty(y, x, FAULT), time.sleep(0.002 * (FAULT == "none")))[0])
    (second,) = farm.tune({**paced, "params": {"FAULT": ["none", "large values"]}}, db=project.folder / "b.db")
    assert second.config == {"FAULT": "none"}


def test_compiling_is_neither_a_timeout_nor_timed():
    cache = {}

    def compiles(y, x, HOW):
        if not cache:  # each config has its own copy
            cache["gain"] = 2 if HOW != "wrong" else 3
            time.sleep(1.2 * (HOW == "itself"))
            subprocess.run(["sleep", str(2.5 * (HOW == "by a program"))])
        y[:] = cache["gain"] * x

    measure = {"timeout_s": 0.5, "build_timeout_s": 1.5}
    with Rig(spec(compiles, params={"HOW": ["itself", "by a program", "wrong"]}, measure=measure)) as rig:
        first, wrong = rig.measure(rig.build(HOW="itself"), rig.build(HOW="wrong"))
        second = rig.check(rig.build(HOW="by a program"))
    assert (first.status, second.status, wrong.status) == ("ok", "ok", "wrong_result")
    assert max(*first.samples_ms, *second.samples_ms) < 400


def test_returned_arrays_are_the_outputs():
    def step(state, x, work, gain, scale=1, *, HOW):
        assert (work.shape, work[0], gain) == ((len(HOW),), 7, 0.5)
        work[0] = 0
        new, total = state + gain * x * scale, float(x.sum())
        return {"tuple": (new, total), "dict": {"total": total, "state": new}, "short": new}[HOW]

    args = [
        {"name": "state", "data": X + 2, "role": "inout"},
        {"name": "x", "data": abs(X)},
        {"name": "total", "dtype": "float32", "shape": [1], "role": "out"},
        {"name": "work", "dtype": "int32", "shape": "5 if HOW != 'dict' else 4", "role": "scratch", "fill": 7},
        {"name": "gain", "dtype": "float32", "value": 0.5},
    ]
    reference = lambda state, x: {"state": state + x / 2, "total": x.sum(keepdims=True)}  # noqa: E731
    with Rig(spec(step, args=args, reference=reference, params={"HOW": ["tuple", "dict", "short"]})) as rig:
        assert [rig.trial(HOW=how).error for how in ("tuple", "dict")] == [None, None]
        assert "returned total in the shape (1000,)" in rig.trial(HOW="short").error


def test_a_file_with_modules_beside_it_is_tuned_exported_and_loaded(project, farm_here):
    project.write("steps/__init__.py", "")
    project.write("steps/gain.py", "GAIN = 2")
    project.write("reference.py", "def twice(x):\n    return 2 * x")
    source = """import time
def twice(y, x, *, PAUSE):
    from steps.gain import GAIN
    time.sleep(PAUSE)
    y[:] = GAIN * x
"""
    project.write("twice.py", source)
    keys = {"source": "twice.py", "entry": "twice", "reference": "reference.py:twice", "params": {"PAUSE": [0.003, 0]}}
    path = project.write("spec.toml", toml({**KEYS, **keys, "shapes": [{"N": 1000}, {"N": 8}]}))
    results = farm_here("tune", path)
    assert [each["config"] for each in results] == [{"PAUSE": 0}] * 2
    manifest = farm_here("export", "twice", "--to", "out")
    assert "0/source/steps/gain.py" in manifest["files"]

    project.write("steps/gain.py", "GAIN = 3")
    assert load_kernel(path).version[:12] != results[0]["version"]
    program = "import farm, numpy, steps.gain; print(farm.load('out')(numpy.ones(8, 'f4'))[0], steps.gain.GAIN)"
    assert project.farm("-c", program, program=[sys.executable]).stdout == "2.0 3\n"
    loaded, y = farm.load(project.folder / "out"), np.zeros_like(X)
    assert loaded(y, X) is y
    assert loaded(-X, out=(z := np.zeros_like(X))) is z and np.array_equal(z, -2 * X)
    assert np.array_equal(y, 2 * X) and np.array_equal(loaded(X[::-1]), 2 * X[::-1])
    with pytest.raises(ValueError, match="was not tuned for"):
        loaded(X[:5])
    with pytest.raises(TypeError, match="y is written, so it must be a contiguous"):
        loaded(np.zeros(2000, "f4")[::2], X)


def test_torch_is_imported_once_and_is_in_the_key(project):
    torch = pytest.importorskip("torch")
    x, weight, log = torch.rand(64, 32).bfloat16(), torch.rand(32, requires_grad=True), project.folder / "log"

    def weigh(x, ROWS):
        with open(log, "a") as file:  # a module that a child had imported itself would lie at a new address
            print(os.getpid(), id(sys.modules["torch"].Tensor), torch.get_num_threads(), file=file)
        return torch.cat([(rows * weight).to(x.dtype) for rows in x.split(ROWS)])

    args = [{"name": "x", "data": x}, {"name": "y", "data": x, "role": "out"}]
    keys = {"name": "weigh", "target": "python", "function": weigh, "args": args, "params": {"ROWS": [1, 64]}}
    (result,) = farm.tune(keys, db=project.folder / "farm.db")
    pids, addresses, threads = map(set, zip(*map(str.split, log.read_text().splitlines()), strict=True))
    assert (len(pids) > 2, len(addresses), threads) == (True, 1, {"1"})
    assert f"torch {torch.__version__}" in project.json("export", "weigh", "--to", "out")["toolchain"]
    assert torch.equal(farm.load(result)(x), (x * weight).bfloat16())


def test_the_kind_of_array_and_the_version(project):
    torch = pytest.importorskip("torch")

    def kind(function, **keys):
        kernel = load_kernel(spec(function, **keys))
        return kernel.target.device_kind, kernel.target.fallback_kind, kernel.target.libraries

    on_numpy, on_torch = ("cpu", None, ("numpy",)), ("cuda", "cpu", ("numpy", "torch"))
    with_data = [DOUBLE_ARGS[0], {"name": "x", "data": X}]
    assert kind(lambda x: np.add(x, x)) == on_numpy
    assert kind(lambda x: torch.add(x, x)) == on_torch
    assert kind(lambda x: x + x, args=[DOUBLE_ARGS[0], {"name": "x", "data": torch.tensor(X)}]) == on_torch
    assert kind(lambda x: 2 * torch.from_numpy(x), args=with_data) == ("cpu", None, ("numpy", "torch"))
    assert kind(lambda x: x + x, arrays="CuPy") == ("cuda", None, ("cupy", "numpy"))
    assert load_kernel(ROOT / "configs/python/attention.toml").target.libraries == ("numpy", "torch")

    def version(gain):
        return load_kernel(spec(functools.partial(lambda x, bias: gain * x + bias, bias=0))).version

    assert version(2) == version(2) != version(3)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"params": {"BLOCK": [1]}}, r"it takes \(y, x\), and cannot be called with \(y, x, BLOCK=...\)"),
        ({"function": None}, "function: give it, or name"),
        ({"function": "f.py:f"}, "it takes the function itself"),
        ({"entry": "f"}, "takes the place of `source`"),
        ({"function": None, "code": "def f(y, x): ...", "entry": "g"}, "does not mention 'g'"),
        ({"function": None, "code": "def f(x, y, z): ...", "entry": "f"}, "missing a required argument: 'z'"),
        ({"function": None, "code": "def f(:", "entry": "f"}, "cannot read code.py"),
        ({"flags": "-O2"}, "flags: a Python function takes none"),
        ({"target": "c"}, "function: only python kernels take it"),
        ({"measure": {"timer": "cycles"}}, "a Python function is timed by"),
    ],
)
def test_a_bad_spec_is_refused(keys, words):
    with pytest.raises(farm.FarmError, match=words):
        load_kernel({**spec(lambda y, x: None), **keys})
