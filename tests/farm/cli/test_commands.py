"""The commands that read a store, and `run` and `doctor`."""

import csv
import ctypes
import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import farm
from farm.text.options import parse_duration
from tests.support import tools
from tests.support.kernel_specs import faulty_spec
from tests.support.project import DOUBLE_ARGS, KERNELS, ROOT

RESULT_KEYS = "kernel shape device config transforms time_ms default_time_ms speedup evidence".split()
TRIAL_KEYS = "id run kernel shape device config transforms purpose status time_ms evidence error".split()
FORMULA = "=cmd|'/c calc'!A1"


@pytest.fixture(scope="module")
def tuned(module_project):
    """`twice` at two shapes, and a kernel with every kind of argument. Their sources are gone."""
    project = module_project
    project.write("inc/factor.h", "#define FACTOR 2\n")
    project.write("own.c", "#include <factor.h>\n" + (KERNELS / "paced.c").read_text().replace("2 * x", "FACTOR * x"))
    keys = {"params": {"MICROSECONDS": [900, 300]}, "flags": ["-Iinc", "-ffast-math"], "flops": "N", "bytes": "8 * N"}
    project.farm("tune", project.spec("own.c", shapes=[{"N": 64}, {"N": 128}], **keys))
    project.write(
        "mixed.c",
        "void mixed(double *sum, short *y, const short *x, int n, float scale) {"
        "  for (int i = 0; i < n; i++) *sum += scale * x[i], y[i] += x[i]; }",
    )
    project.write("mixed.py", "def f(y, x, n, scale):\n    return {'sum': scale * x.sum(), 'y': y + x}")
    args = [
        {"name": "sum", "dtype": "float64", "shape": [1], "role": "out", "fill": 0},
        {"name": "y", "dtype": "int16", "shape": [2, "N // 2"], "role": "inout"},
        {"name": "x", "dtype": "int16", "shape": [2, "N // 2"]},
        {"name": "n", "dtype": "int32", "value": "N"},
        {"name": "scale", "dtype": "float32", "value": 0.5},
    ]
    keys = {"name": FORMULA, "entry": "mixed", "reference": "mixed.py:f", "shapes": [{"N": 4}], "args": args}
    project.farm("tune", project.spec("mixed.c", **keys))
    shutil.rmtree(project.folder / "inc")
    for name in ("own.c", "mixed.c", "spec.toml"):
        (project.folder / name).unlink()
    return project


def test_best_has_the_contracts_keys_and_a_confirmed_time(tuned):
    (result,) = tuned.json("best", "twice", "--shape", "N=64", "--device", "cpu")
    assert list(result)[:9] == RESULT_KEYS
    assert (result["config"], result["transforms"], result["evidence"]) == ({"MICROSECONDS": 300}, [], "measured")
    assert (
        result["speedup"] == pytest.approx(result["default_time_ms"] / result["time_ms"]) == pytest.approx(3, rel=0.2)
    )
    assert result["gbytes_per_s"] == pytest.approx(8 * 64 / result["time_ms"] / 1e6)
    confirmed = [trial["time_ms"] for trial in tuned.json("trials", "twice") if trial["purpose"] == "confirm"]
    assert {result["time_ms"], result["default_time_ms"]} <= set(confirmed)
    assert farm.best("twice", shape={"N": 64}, db=tuned.folder / "farm.db") == [result]
    assert "MICROSECONDS=300" in tuned.farm("best").stdout


def test_nearest_goes_by_ratio_and_says_so(tuned):
    assert "--nearest" in tuned.farm("best", "twice", "--shape", "N=92", status=1).stderr
    done = tuned.farm("best", "twice", "--shape", "N=92", "--nearest", "--json")
    assert [result["shape"] for result in json.loads(done.stdout)] == [{"N": 128}]
    assert "N=92 was not tuned" in done.stderr


def test_best_explains_an_empty_answer(tuned):
    assert "did you mean twice?" in tuned.farm("best", "twise", status=1).stderr
    assert "no result on 'H100'" in tuned.farm("best", "twice", "--device", "H100", status=1).stderr
    assert "has no results" in tuned.farm("best", "--db", "absent.db", status=1).stderr
    assert not (tuned.folder / "absent.db").exists()


def test_best_imports_nothing_heavy(tuned):
    log = tuned.farm("best", program=[sys.executable, "-X", "importtime", "-m", "farm"]).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "sqlalchemy" in imported
    assert not imported & {"ray", "optuna", "torch", "numpy", "pydantic", "alembic", "rich"}


def test_trials_in_each_form(tuned):
    trials = tuned.json("trials")
    assert all(list(trial)[:12] == TRIAL_KEYS for trial in trials)
    assert {trial["kernel"] for trial in tuned.json("trials", "--run", 2)} == {FORMULA}
    assert tuned.json("trials", "--status", "crash") == []
    rows = list(csv.DictReader(io.StringIO(tuned.farm("trials", "--csv").stdout)))
    assert [(int(row["id"]), json.loads(row["config"])) for row in rows] == [(t["id"], t["config"]) for t in trials]
    assert rows[-1]["kernel"] == f"'{FORMULA}"
    assert tuned.farm("trials", "twice").stdout.count("search") == 4


def test_an_export_stands_alone(tuned, tmp_path):
    tuned.farm("export", "twice", "--shape", "N=64", "--to", tmp_path)
    manifest, measured = json.loads((tmp_path / "kernel.json").read_text()), (tmp_path / "kernel.so").read_bytes()
    assert manifest["args"] == [DOUBLE_ARGS[0] | {"shape": [64]}, DOUBLE_ARGS[1] | {"shape": [64], "role": "in"}]
    assert (manifest["entry"], manifest["config"], manifest["format_version"]) == ("twice", {"MICROSECONDS": 300}, 1)
    (tmp_path / "kernel.so").unlink()
    subprocess.run(manifest["build_command"], shell=True, cwd=tmp_path, check=True)
    assert (tmp_path / "kernel.so").read_bytes() == measured
    subprocess.run("cc -shared -fPIC kernel.c -o plain.so", shell=True, cwd=tmp_path, check=True)
    x, y = np.arange(64, dtype=np.float32), np.zeros(64, np.float32)
    ctypes.CDLL(str(tmp_path / "plain.so")).twice(y.ctypes, x.ctypes)
    np.testing.assert_array_equal(y, 2 * x)


CALLER = """
#include "out/dispatch.h"
int main(void) {
    static _Alignas(64) float x[129], y[128];
    x[63] = 3, x[127] = 5;
    if (twice_dispatch(96, y, x) != FARM_NO_SHAPE || y[63]) return 1;
    if (twice_dispatch(64, y, x) || y[63] != 6 || y[127]) return 2;
    return twice_dispatch(128, y, x) || y[127] != 10;
}
"""


def test_several_winners_are_exported_with_a_dispatcher(tuned, tmp_path):
    manifest = tuned.json("export", "twice", "--to", out := tmp_path / "out")
    assert [winner["shape"] for winner in manifest["winners"]] == [{"N": 64}, {"N": 128}]
    (tmp_path / "main.c").write_text(CALLER)
    for linked in ("out/dispatch.c -pthread -ldl -lm", "out/kernel.so"):
        subprocess.run(f"cc -Wall -Wextra -Werror main.c {linked} && ./a.out", shell=True, cwd=tmp_path, check=True)
    script = "import sys; old = {*sys.modules}; import farm; farm.load('out'); print(*sys.modules.keys() - old)"
    new = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split()
    assert {name.partition(".")[0] for name in new} - sys.stdlib_module_names == {"farm", "numpy", "ptxopt"}
    kernel = farm.load(out)
    for size in (128, 64):
        np.testing.assert_array_equal(kernel(x := np.arange(size, dtype=np.float32)), 2 * x)
    with pytest.raises(ValueError, match=r"not tuned for the inputs \(96,\), only for N=64; N=128"):
        kernel(np.zeros(96, np.float32))
    tuned.farm("export", "twice", "--shape", "N=64", "--to", out, "--force")
    assert sorted(path.name for path in out.iterdir()) == [
        *("_factor.h", "binaries.inc", "dispatch.c", "dispatch.h", "kernel.c", "kernel.json", "kernel.so")
    ]


def test_an_export_replaces_an_export_and_nothing_else(tuned, tmp_path):
    for size in (64, 128):
        tuned.farm("export", "twice", "--shape", f"N={size}", "--to", tmp_path / "out", "--force")
        x = np.arange(2 * size, dtype=np.float32)[::2]
        np.testing.assert_array_equal(farm.load(tmp_path / "out")(x), 2 * x)
    assert np.float32(1e-39) * np.float32(2) > 0  # loading a -ffast-math library left our subnormals alone
    (tmp_path / "kernel.c").write_text("mine")
    assert "not from an exported kernel" in tuned.farm("export", FORMULA, "--to", tmp_path, status=2).stderr
    assert (tmp_path / "kernel.c").read_text() == "mine"


def test_load_takes_inputs_and_returns_outputs(tuned, tmp_path):
    tuned.farm("export", FORMULA, "--to", tmp_path)
    kernel, x = farm.load(tmp_path), np.array([[1, 2], [3, 4]], np.int16)
    y = np.ones_like(x)
    assert [output.tolist() for output in kernel(y, x)] == [[5.0], [[2, 3], [4, 5]]]
    assert kernel(y, x, 4, 2.0)[0].tolist() == [20.0]
    assert (y == 1).all()
    for inputs, error, cause in (
        ((y,), TypeError, "takes 2 arrays"),
        ((y, x.astype(int)), TypeError, "dtype int16"),
        ((y, x[:1]), ValueError, r"shape \(2, 2\)"),
        ((y, x, 400, 1.0), ValueError, "tuned for n = 4"),
    ):
        with pytest.raises(error, match=cause):
            kernel(*inputs)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 4}, "newer release"),
        ({"args": [{}]}, "damaged"),
        ({"assumes": {"arch": "x86_64 avx9000"}}, "avx9000, which this one lacks"),
    ],
)
def test_load_refuses(tuned, tmp_path, change, cause):
    manifest = tuned.json("export", FORMULA, "--to", tmp_path)
    (tmp_path / "kernel.json").write_text(json.dumps(manifest | change))
    with pytest.raises(farm.FarmError, match=cause):
        farm.load(tmp_path)


@pytest.mark.parametrize("debug", [[], ["--debug"]])
def test_run_calls_once_and_stores_nothing(project, debug):
    project.write("own.c", (KERNELS / "paced.c").read_text().replace("double end", 'puts("called"); double end'))
    spec = project.spec("own.c", params={"MICROSECONDS": [1, 2]}, flags=["-include", "stdio.h"])
    done = project.farm("run", spec, "--config", "MICROSECONDS=5000", "--shape", "N=7", "--json", *debug)
    trial = json.loads(done.stdout)
    assert (trial["status"], trial["shape"], done.stderr) == ("ok", {"N": 7}, "called\n")
    assert trial["time_ms"] >= 5
    assert not (project.folder / "farm.db").exists()


def test_run_reports_failures_and_bad_configs(project):
    spec = faulty_spec(project, reference=None, constraints=["FAULT != 'hangs'"])
    for config, status, cause in (
        ("FAULT=half", 1, "wrong_result"),
        ("FAULT=segfault", 1, "SIGSEGV"),
        ("FAULT=hangs", 2, "breaks the constraint"),
        ("FAULT=novel", 2, "it takes none, floods"),
        ("FALT=half", 2, "not a parameter"),
    ):
        assert cause in project.farm("run", spec, "--config", config, status=status).stderr


def test_doctor(project):
    findings = project.json("doctor", env={"CUDA_VISIBLE_DEVICES": ""})
    working = {finding["subject"] for finding in findings if finding["ok"]}
    assert {"c", "workers", "cluster", "postgres", "store", "cuda compiler", "metal"} <= working
    assert ("opencl" in working) == tools.has_opencl()
    assert ("wasm" in working) == tools.has(*tools.WASM)
    hidden = project.write("hidden/pyopencl.py", "raise ImportError('it is not installed')").parent
    lacking = {
        "CC": "no-such-cc",
        "WASM_CC": "no-such-cc",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": f"{hidden}:{ROOT}",
    }
    broken = project.farm("doctor", status=2, env=lacking).stdout
    assert "no-such-cc" in broken
    assert "no GPU" in broken


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("1h 30M", 5400), ("2", 2), (".5m", 30), ("250ms", 0.25)])
def test_durations(text, seconds):
    assert parse_duration(text) == seconds
