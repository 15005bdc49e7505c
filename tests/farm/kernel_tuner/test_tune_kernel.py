"""Scripts written for Kernel Tuner, with the import changed."""

import inspect
import json
import subprocess
import sys

import numpy as np
import pytest

import farm
from farm.kernel_tuner import run_kernel, tune_kernel

N = 256
X = np.random.default_rng(1).uniform(-1, 1, N).astype(np.float32)

# It returns a time that no clock would give, so both tuners must report just that.
SCALE = """
extern "C" float scale(float *y, float *x, int n) {
    for (int i = 0; i < n; i++) y[i] = FACTOR * x[i];
    return 100.0f / (block_size_x * tile) + grid_size_x + kernel_tuner;
}
"""
DOUBLE = """
__global__ void twice(float *y, float *x, int n) {
    int i = blockIdx.x * block_size_x + threadIdx.x;
    if (i < n) y[i] = 2 * x[i];
}
"""


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FARM_DEVICE", raising=False)


@pytest.fixture
def emulator(monkeypatch):
    monkeypatch.setenv("FARM_DEVICE", "emulator:sm_80")


def arguments(x=X):
    return [np.zeros_like(x), x.copy(), np.int32(x.size)]


def failed(results, name):
    return [each[name] for each in results if "__error__" in each]


def test_the_signatures_are_kernel_tuners():
    import kernel_tuner

    for ours, theirs in ((tune_kernel, kernel_tuner.tune_kernel), (run_kernel, kernel_tuner.run_kernel)):
        described = [[(p.name, p.default) for p in inspect.signature(f).parameters.values()] for f in (ours, theirs)]
        assert described[0] == described[1]


def test_c_gives_kernel_tuners_results_and_a_second_run_finds_them(tmp_path):
    import kernel_tuner

    def run(tune, given, **more):
        return tune(
            *("scale", SCALE, N, given, {"block_size_x": [32, 64], "tile": np.array([1, 4])}),
            grid_div_x=["block_size_x", lambda p: p["tile"]],
            restrictions=lambda p: p["block_size_x"] * p["tile"] != 64,
            answer=[3 * given[1], None, None],
            compiler_options=["-DFACTOR=3"],
            metrics={"rate": lambda p: N / p["time"], "cost": "time * tile * tile"},
            objective="cost",
            iterations=4,
            quiet=True,
            **more,
        )

    given = arguments()
    (ours, env), (theirs, their_env) = run(tune_kernel, given, cache="out"), run(kernel_tuner.tune_kernel, arguments())
    assert not given[0].any()
    theirs.sort(key=lambda each: (each["block_size_x"], each["tile"]))
    for own, other in zip([*ours, env["best_config"]], [*theirs, their_env["best_config"]], strict=True):
        assert own.keys() >= other.keys()
        for key in ("block_size_x", "tile", "time", "times", "rate", "cost"):
            assert own[key] == pytest.approx(other[key], rel=1e-5)
    assert env["best_config"]["time"] > min(each["time"] for each in ours)
    assert json.loads(json.dumps([ours, env]))[1]["evidence"] == "measured"
    assert kernel_tuner.util.read_cache(str(tmp_path / "out.json"), open_cache=False)["cache"]["64,4"]["tile"] == 4

    searched = [row for row in farm.trials() if row["purpose"] == "search"]
    again, _ = run(tune_kernel, arguments(X[::-1].copy()), cache="out", strategy_options={"max_fevals": 3})
    assert len(again) == len(searched) == 3
    assert [row for row in farm.trials() if row["purpose"] == "search"] == searched


def test_wrong_configs_never_win_even_if_first_or_right_for_the_given_data(emulator, capsys):
    source = """
    __global__ void magnitude(float *y, float *work, float *x, const int *one) {
        int i = threadIdx.x;
        float v = x[i];
        if (way == 3) work[i] = v;
        if (way >= 2) for (int k = 0; k < 50; k++) v = fabsf(v * one[k % 2]);
        y[i] = way == 0 ? -v : v;
    }"""
    x = abs(X)
    given = [np.zeros(N, np.float32), np.zeros(N, np.float32), x]
    results, env = tune_kernel(
        *("magnitude", source, N, [*given, np.ones(2, np.int32)], {"way": [0, 2, 1, 3]}),
        answer=[x, None, None, None],
    )
    assert failed(results, "way") == [0, 1]
    assert env["best_config"]["way"] in (2, 3)
    assert env["evidence"] == results[1]["evidence"] == "estimated"
    printed = capsys.readouterr()
    assert "(estimated)" in printed.out
    assert "2 configs gave wrong results" in printed.err


PARTIAL_SUMS = """
__global__ void total(float *sums, float *x, int n) {
    float sum = 0;
    for (int i = blockIdx.x; i < n - lazy * n / 2; i += gridDim.x) sum += x[i];
    sums[blockIdx.x] = sum;
}
"""


@pytest.mark.parametrize(
    "check",
    [{}, {"answer": [X.sum(), None, None], "verify": lambda want, got, atol: abs(want[0] - got[0].sum()) < 1e-3}],
    ids=["alone", "verify"],
)
def test_partial_sums_may_differ_but_not_their_total(emulator, check):
    space = {"blocks": [2, 8], "lazy": [0, 1], "block_size_x": [1]}
    given = [np.zeros(8, np.float32), X, np.int32(N)]
    results, env = tune_kernel("total", PARTIAL_SUMS, "blocks", given, space, grid_div_x=[], quiet=True, **check)
    assert failed(results, "lazy") == [1, 1]
    assert env["best_config"]["blocks"] == 8


def test_a_workspace_may_differ_but_a_second_output_may_not(emulator):
    source = """
    __global__ void both(float *y, float *z, float *work, float *x) {
        for (int i = 0; i < 256; i++) {
            work[i % tile] = x[i];
            y[i] = 2 * work[i % tile];
            if (i < 256 - 100 * lazy) z[i] = x[i] + 1;
        }
    }"""
    given = [*(np.zeros(N, np.float32) for _ in range(3)), X]
    results, _ = tune_kernel("both", source, 1, given, {"tile": [4, 16], "lazy": [0, 1], "block_size_x": [1]})
    assert failed(results, "lazy") == [1, 1]


def test_a_generator_with_a_template_shared_and_constant_memory_and_defines(emulator):
    def generator(params):
        return """
        __constant__ float weights[4];
        template <typename T, int width> __global__ void weigh(T *y, const T *x) {
            extern __shared__ float staged[];
            int i = blockIdx.x * width + threadIdx.x;
            staged[threadIdx.x] = 0;
            #pragma unroll loop_unroll_factor_k
            for (int k = 0; k < 2; k++) staged[threadIdx.x] += x[i] * weights[k];
            y[i] = staged[threadIdx.x] * SPAN / SIZE;
        }""".replace("SIZE", str(2 * params["width"]))

    results, _ = tune_kernel(
        *("weigh<float, width>", generator, lambda p: (N, 1), arguments()[:2]),
        {"width": [32, 128, 2048], "unroll": [0, 2], "room": [4, 1 << 20]},
        restrictions=["width == 32 or unroll == 0", (lambda a, b: a == 4 or b == 2, ["room", "unroll"])],
        block_size_names=["width"],
        defines={"SPAN": "(2 * width)", "loop_unroll_factor_k": lambda p: p["unroll"]},
        smem_args={"size": "room * width"},
        cmem_args={"weights": np.array([1, 2], np.float32)},
        answer=[3 * X, None],
    )
    assert [(each["width"], each["unroll"], "time" in each) for each in results] == [
        (32, 0, True),
        (32, 2, True),
        (32, 2, False),
        (128, 0, True),
    ]


def test_run_kernel_takes_files_structs_and_tensors(emulator, tmp_path):
    import torch

    (tmp_path / "job.cuh").write_text("struct Job { char step; double gain[2]; }; struct Pair { int at; float v; };")
    (tmp_path / "fill.cu").write_text("""#include "job.cuh"
    __global__ void fill(Pair *pairs, float *y, const float *x, Job job) {
        int i = threadIdx.x;
        pairs[i] = {i * job.step, x[i]};
        y[i] = x[i] * job.gain[1];
    }""")
    job = np.array((3, (0, 5)), np.dtype([("step", "i1"), ("gain", "f8", 2)], align=True))[()]
    x, y = np.asfortranarray(X.reshape(8, 32)), torch.zeros(N)
    given = [np.zeros(N, [("at", "i4"), ("v", "f4")]), y, x, job]
    pairs, scaled, same, _ = run_kernel("fill", ["fill.cu", "job.cuh"], N, given, {})
    assert pairs["at"].tolist() == list(range(0, 3 * N, 3))
    assert np.array_equal(pairs["v"], x.ravel("F"))
    assert torch.allclose(scaled, torch.from_numpy(5 * x.ravel("F")))
    assert np.array_equal(same, x)
    assert not y.any()


def test_a_script_needs_no_kernel_tuner_and_samples_an_opencl_space(tmp_path):
    (tmp_path / "script.py").write_text("""
import sys
sys.modules["kernel_tuner"] = None
import numpy as np
from farm.kernel_tuner import tune_kernel
code = "__kernel void inc(__global int *y) { y[get_global_id(0)] += 1; }"
y = np.arange(64, dtype=np.int32)
results, env = tune_kernel("inc", code, 64, [y], {"block_size_x": [8, 16, 32, 64]}, answer=[y + 1],
                           strategy="random_sample", strategy_options={"fraction": 0.25}, quiet=True)
print(len(results), env["best_config"]["time"] > 0, "OpenCL" in env["device_name"])
""")
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.stdout == "1 True True\n", done.stderr


def test_an_answer_that_no_config_gives_raises_as_in_kernel_tuner(emulator):
    with pytest.raises(RuntimeError, match=r"verification failed: y differs from answer\[0\]"):
        tune_kernel("twice", DOUBLE, N, arguments(), {"block_size_x": [64]}, answer=[2 * X + 1e-4, None, None])


@pytest.mark.parametrize(
    "keywords",
    [
        {"observers": [object()]},
        {"texmem_args": {"t": X}},
        {"simulation_mode": True},
        {"lang": "HIP"},
        {"compiler": "nvfortran"},
        {"platform": 1},
        {"strategy": "nsga2"},
        {"strategy_options": {"popsize": 5}},
        {"objectives": {"time": False, "energy": False}},
        {"objective": "energy"},
        {"iterations": 0},
        {"answer": [X]},
        {"answer": [X[:5], None, None]},
        {"restrictions": ["block_size_x > 999"]},
        {"restrictions": ["blok > 1"]},
        {"grid_div_x": ["tile"]},
        {"problem_size": (1, 2, 3, 4)},
        {"arguments": [X, X, 5]},
        {"kernel_source": "missing.cu"},
        {"tune_params": {"nvml_gr_clock": [1000]}},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_what_cannot_be_honoured_raises_and_names_the_argument(keywords):
    usual = {"kernel_name": "twice", "kernel_source": DOUBLE, "problem_size": N, "arguments": arguments()}
    with pytest.raises(farm.FarmError, match=f"^{next(iter(keywords))}"):
        tune_kernel(**{**usual, "tune_params": {"block_size_x": [64]}, **keywords})


def test_kernel_tuners_own_cache_is_left_alone(emulator, tmp_path):
    (cache := tmp_path / "old.json").write_text('{"cache": {}}')
    with pytest.raises(ValueError, match=r"^cache: the farm did not write"):
        tune_kernel("twice", DOUBLE, N, arguments(), {"block_size_x": [64]}, cache=cache)
    assert cache.read_text() == '{"cache": {}}'
