"""No wrong candidate wins, and no sound one is rejected."""

import asyncio
import json
import sqlite3

import numpy as np
import pytest

import farm
from tests.mutants.mutations import MUTATIONS
from tests.mutants.tuning import verdict
from tests.support import sound_configs, standin
from tests.support.project import DOUBLE_ARGS, ROOT, stored, wait_until

Y, X = DOUBLE_ARGS
ONE = Y | {"shape": [1]}
SLOW = "for (volatile int spin = 0; spin < 100000 * ({}); spin++) {{}}"


def spec(project, body, expected, slow="!FAST", types=("float", "float"), **keys):
    """Of a kernel that is slowed where `slow` holds."""
    head = f"#include <math.h>\n#include <stdint.h>\nvoid twice({types[0]} *y, const {types[1]} *x)"
    project.write("own.c", f"{head} {{\n{SLOW.format(slow)}\n{body}\n}}")
    project.write("own.py", f"import numpy as np\ndef f(x):\n    return {expected}\n")
    usual = {"params": {"FAST": [0, 1]}, "reference": expected and "own.py:f"}
    return project.spec("own.c", **usual | keys)


def tune(path, **options):
    (result,) = farm.tune(path, strategy="grid", db=path.with_name("farm.db"), **options)
    return result


def errors(project):
    return [error for (error,) in stored(project, "SELECT error FROM farm_log WHERE status != 'ok' ORDER BY id")]


def mutation(name):
    return next(each for each in MUTATIONS if str(each) == name)


@pytest.mark.parametrize(
    ("name", "found_by"),
    [
        ("c largest: drops the tail", "last"),
        ("c largest: skips the first", "first"),
        ("c largest: reads one past the end", "guard_high"),
        ("c smallest: rounds the count up", "guard_low"),
        ("c largest: starts from zero", "negative"),
        ("c smallest: starts from zero", "positive"),
        ("c softmax: subtracts no maximum", "large"),
        ("c rms_norm: has another epsilon", "small"),
        ("c rms_norm: keeps its first scale", "usual"),
        ("c sign: gives zero a sign", "zero"),
        ("c shrink: loses the sign", "moderate"),
        ("c pixel_sum: sums in 16 bits", "int_whole"),
        ("c brightest: drops the tail", "int_last"),
        ("cuda sigmoid: overflows", "large"),
    ],
)
def test_a_planted_mistake_is_found(name, found_by):
    assert verdict(mutation(name)) == found_by


SOFTMAX = """float top = 0, sum = 0;
    if (!FAST) { top = x[0]; for (int i = 0; i < N; i++) top = fmaxf(top, x[i]); }
    for (int i = 0; i < N; i++) sum += y[i] = expf(x[i] - top);
    for (int i = 0; i < N; i++) y[i] /= sum;"""
STABLE = "np.exp(x - x.max()) / np.exp(x - x.max()).sum()"


def test_a_rejection_names_the_data_and_a_range_that_rules_it_out(project):
    assert tune(path := spec(project, SOFTMAX, STABLE)).config == {"FAST": 0}
    (error,) = errors(project)
    assert error.startswith("on large floats: y[") and error.endswith("range = [-1, 1] on x would rule out such data")
    assert project.json("run", path, "--config", "FAST=1", status=1)["error"] == error
    assert tune(spec(project, SOFTMAX, STABLE, args=[Y, X | {"range": [-1, 1]}])).config == {"FAST": 1}


def test_a_wrong_default_gives_way_to_a_slower_config_that_is_right(project):
    path = spec(project, SOFTMAX, STABLE, params={"FAST": [1, 0]})
    assert project.json("run", path, status=1)["status"] == "wrong_result"
    result = tune(path)
    assert (result.config, result.speedup, result.set_aside) == ({"FAST": 0}, None, {})
    # Without that config, nothing shows that the kernel is meant for such data.
    result = tune(spec(project, SOFTMAX, STABLE, params={"FAST": [1]}))
    assert (result.config, "large" in result.set_aside, "small" in result.checked_on) == ({"FAST": 1}, True, True)


def test_configs_that_each_fail_other_data_leave_a_winner(project):
    body = "for (int i = 0; i < N; i++) y[i] = (FAST ? x[i] > 500 : x[i] == 0) ? 1 : x[i];"
    assert tune(spec(project, body, "x")).config == {"FAST": 0}


@pytest.mark.parametrize(
    ("body", "expected", "keys"),
    [
        ("for (int i = 0; i < N; i++) y[i] = logf(fabsf(x[i]));", "np.log(abs(x))", {}),
        ("for (int i = 0; i < N; i++) y[i] = logf(fabsf(x[i]));", None, {}),
        (
            "for (int i = 0; i < N; i++) y[i] = ((const float[256]){ [7] = 1 })[x[i]];",
            "np.eye(256)[7][x]",
            {"types": ("float", "uint32_t"), "args": [Y, X | {"dtype": "uint32"}]},
        ),
        (
            "for (int i = 0; i < N; i++) for (volatile int j = y[i] = 0; j < x[i]; j++) y[i] = 1;",
            "x > 0",
            {"types": ("float", "int32_t"), "args": [Y, X | {"dtype": "int32"}]},
        ),
    ],
    ids=["infinite", "infinite by default", "an index", "a count"],
)
def test_data_that_a_kernel_is_not_meant_for_is_set_aside(project, body, expected, keys):
    result = tune(spec(project, body, expected, **keys))
    assert (result.config, bool(result.set_aside), errors(project)) == ({"FAST": 1}, True, [])


@pytest.mark.parametrize("size", [1000, 1 << 21])
@pytest.mark.parametrize(
    ("term", "expected"), [("x[i]", "x.sum(dtype=float)"), ("x[i] * x[N - 1 - i]", "x.astype(float) @ x[::-1]")]
)
def test_a_sum_in_any_order_passes(project, size, term, expected):
    body = f"""float part[LANES] = {{0}}; double sum = 0;
        for (int i = 0; i < N; i++) part[i % LANES] += {term};
        for (int i = 0; i < LANES; i++) sum += part[i];
        *y = sum;"""
    keys = {"args": [ONE, X], "shapes": [{"N": size}], "params": {"LANES": [1024, 1]}}
    result = tune(spec(project, body, expected, slow="(LANES > 1) * 50", **keys))
    assert (result.config, result.set_aside, errors(project)) == ({"LANES": 1}, {}, [])


def test_a_value_on_a_step_may_round_either_way(project):
    body = "for (int i = 0; i < N; i++) y[i] = floorf(FAST ? x[i] * (1 / 0.3f) : x[i] / 0.3f);"
    result = tune(spec(project, body, "np.floor(x / np.float32(0.3))", shapes=[{"N": 50_000}]))
    assert (result.config, errors(project)) == ({"FAST": 1}, [])


def test_a_files_floats_are_varied_and_stay_sorted(project):
    np.save(project.folder / "x.npy", np.linspace(0.1, 3, 1000, dtype=np.float32))
    body = """static float kept; kept = kept ? kept : x[N - 1];
        *y = MODE == 2 ? kept : x[N - 1];
        for (int i = 0; i < N && !MODE; i++) *y = fmaxf(*y, x[i]);"""
    keys = {"args": [ONE, X | {"file": "x.npy"}], "params": {"MODE": [0, 1, 2]}}
    assert tune(spec(project, body, "x.max()", slow="2 - MODE", **keys)).config == {"MODE": 1}
    assert len(errors(project)) == 1
    # Where every config keeps the user's data, that may be what is meant.
    keys["params"] = {"MODE": [2]}
    assert "large" in tune(spec(project, body, "x.max()", slow="2 - MODE", **keys)).set_aside


def test_a_read_past_the_end_that_changes_nothing_is_found(project):
    body = "for (int i = 0; i < N; i++) y[i] = x[i]; if (FAST) (void)((volatile const float *)x)[N + 16];"
    assert tune(spec(project, body, "x")).config == {"FAST": 0}
    assert "reads outside a buffer" in errors(project)[0]


def test_data_is_sought_for_an_output_of_zeros(project, capsys):
    body = "for (int i = 0; i < N; i++) y[i] = x[i] > 1e6 && !FAST;"
    assert tune(spec(project, body, "x > 1e6")).config == {"FAST": 0}
    assert tune(spec(project, "for (int i = 0; i < N; i++) y[i] = 0;", "0 * x")).config == {"FAST": 1}
    assert "y is expected to be all zeros" in capsys.readouterr().err


def test_a_default_that_ignores_its_inputs_is_outvoted(project):
    body = "for (int i = 0; i < N; i++) y[i] = FORM ? x[i] / 4 + 1e-9f * FORM : x[i] * (1 / 4);"
    path = spec(project, body, None, slow="0", params={"FORM": [0, 1, 2]})
    for _ in range(2):
        with pytest.raises(farm.NoResultError, match=r"FORM=0 is the reference.*only zeros.*agree with each other"):
            tune(path)
        assert project.json("best", status=1) == []
    assert all(error.endswith("the default config is the reference") for error in errors(project))


def test_run_rejects_a_default_that_leaves_an_element_unwritten(project):
    path = spec(project, "for (int i = 1; i < N; i++) y[i] = x[i];", None)
    assert project.json("run", path, status=1)["error"].startswith("y[0] was not written; if")


def test_after_kill_9_the_export_has_passed_the_checks(project):
    body = """static float kept[N], done;
        for (int i = 0; i < N; i++) y[i] = done && FAST ? kept[i] : (kept[i] = x[i]);
        done = 1 + PAD;"""
    process = project.start(
        "tune", spec(project, body, "x", params={"PAD": range(999), "FAST": [0, 1]}), "--strategy", "grid"
    )
    wait_until(lambda: stored(project, "SELECT count(*) FROM farm_log WHERE config ->> 'FAST'")[0][0] > 3)
    wait_until(lambda: stored(project, "SELECT count(*) FROM farm_winners")[0][0])
    process.kill()
    manifest = project.json("export", "twice", "--to", "out")
    assert (manifest["config"]["FAST"], manifest["confirmed"], "fresh" in manifest["checked_on"]) == (0, False, True)


def test_a_winner_from_before_the_data_sets_says_so_and_is_checked_by_the_next_run(project, farm_here):
    tune(path := spec(project, SOFTMAX, STABLE, params={"FAST": [0]}))
    with sqlite3.connect(project.folder / "farm.db") as connection:
        connection.execute("UPDATE farm_winners SET coverage = NULL, origin = NULL")
    assert "checked on one data set alone" in project.farm("best").stdout
    assert farm_here("export", "twice", "--to", "out")["checked_on"] == ["usual"]
    assert "large" in tune(path).checked_on


def test_with_little_room_the_data_sets_take_turns(project, monkeypatch):
    monkeypatch.setattr("farm.tuning.workloads._SHARE_OF_DISK", 1e-15)
    result = tune(spec(project, SOFTMAX, STABLE))
    assert (result.config, "last" in result.checked_on) == ({"FAST": 0}, True)


CUDA = """__constant__ float gain[4];
__global__ void twice(float *y, const float *x) {
    int i = blockIdx.x * 256 + threadIdx.x;
    float value = x[i];
    for (int spin = 0; spin < 50 * !FAST; spin++) value = __shfl_sync(~0u, value, threadIdx.x % 32);
    y[i] = (FAST ? fminf(gain[i % 4], 1) : gain[i % 4]) * value;
}"""


def cuda_spec(project, size):
    project.write("own.cu", CUDA)
    project.write("own.py", "import numpy as np\ndef f(x, gain):\n    return x * np.resize(gain, x.size)\n")
    args = [Y, X, {"name": "gain", "dtype": "float32", "shape": [4], "symbol": True}]
    keys = {"target": "cuda", "launch": {"grid": "N // 256", "block": 256}, "params": {"FAST": [0, 1]}}
    return project.spec("own.cu", reference="own.py:f", shapes=[{"N": size}], args=args, transforms=False, **keys)


def test_on_a_gpu_a_modules_variables_are_varied_too(project):
    path = cuda_spec(project, 1024)
    (result,) = project.json("tune", path, "--strategy", "grid", env=standin.environment())
    assert (result["config"], result["set_aside"], "guard_high" in result["checked_on"]) == ({"FAST": 0}, {}, True)


def test_a_winner_of_sampled_blocks_says_so(project):
    result = tune(cuda_spec(project, 1 << 22), device="emulator:sm_80", trials=1)
    assert (result.sampled, result.set_aside) == (True, {})
    assert "checked on sampled blocks alone" in project.farm("best").stdout
    done = project.farm("export", "twice", "--to", "out", "--json")
    assert ("sampled blocks alone" in done.stderr, json.loads(done.stdout)["sampled"]) == (True, True)


@pytest.mark.parametrize("name", ["sgemm.toml", "reduce_cuda.toml", "generated/softmax.toml"])
def test_shipped_configs_pass_every_data_set(name):
    checked, found = asyncio.run(sound_configs.failures(ROOT / "configs" / name, 1))
    assert (checked, found) == (2, [])
