"""Calls of a loaded C kernel from NumPy, torch and C."""

import concurrent.futures
import itertools
import subprocess

import numpy as np
import pytest
import torch

import farm
from farm.runtime import kernel as loaded
from farm.targets.c.alignment import may_need_alignment
from farm.targets.c.loader import CpuLoader

# Its vector accesses fault on memory that is less aligned than in tuning, on a CPU with AVX.
SOURCE = """
typedef float wide __attribute__((vector_size(64)));
void step(float *y, const float *x, float *state, double *total, int n, float gain) {
    for (int i = 0; i < n / 16; i++) ((wide *)y)[i] = gain * ((const wide *)x)[i], ((wide *)state)[i] += 1;
    for (int i = 0; i < n; i++) *total += x[i];
}"""
ARGS = [
    {"name": "y", "dtype": "float32", "shape": ["N"], "role": "out"},
    {"name": "x", "dtype": "float32", "shape": ["N"]},
    {"name": "state", "dtype": "float32", "shape": ["N"], "role": "inout"},
    {"name": "total", "dtype": "float64", "shape": [1], "role": "out", "fill": 0.5},
    {"name": "n", "dtype": "int32", "value": "N"},
    {"name": "gain", "dtype": "float32", "value": 2},
]
# It gives where it found its input, and reads on to a multiple of 64 bytes, as the checks allow.
PLAIN = """
void twice(float *y, const float *x) {
    for (int i = 0; i < N; i++) y[i] = 2 * x[i];
    if (x[0] == -77) y[0] = (unsigned long)x % 64 + 0 * ((volatile const float *)x)[(N + 15) / 16 * 16 - 1];
}"""
X = np.arange(32, dtype=np.float32)


@pytest.fixture(scope="module")
def exports(module_project):
    project = module_project
    project.write("step.c", '#define OWN "dispatch.h"\n#include OWN' + SOURCE)
    project.write("plain.c", PLAIN)
    project.write("dispatch.h", "/* the user's own */")
    keys = {"name": "step", "entry": "step", "args": ARGS, "shapes": [{"N": 32}, {"N": 64}], "reference": None}
    specs = project.spec("step.c", "step.toml", **keys), project.spec("plain.c", shapes=[{"N": 20}])
    for name, spec in zip(("step", "twice"), specs, strict=True):
        project.farm("tune", spec)
        project.farm("export", name, "--to", name)
    return project.folder


@pytest.fixture
def step(exports):
    return farm.load(exports / "step")


def at(offset, values):
    """A copy that starts so many bytes past a page's start."""
    memory = np.zeros(values.nbytes + 8192, np.uint8)
    array = memory[-memory.ctypes.data % 4096 + offset :][: values.nbytes].view(values.dtype)
    array[:] = values
    return array


def listed(outputs):
    return [each.tolist() for each in outputs]


def expected(x, state, gain=2):
    return [(gain * x).tolist(), (state + 1).tolist(), [0.5 + float(x.sum())]]


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_every_placing_of_the_arrays_gives_the_same(step, wrap):
    for first, second, third, has_out in itertools.product((0, 16), (0, 4), (0, 48), (False, True)):
        x, state, y = wrap(at(first, X)), wrap(at(second, -X)), wrap(at(third, X))
        found = step(x, state, 32, 3.0, out=(y, None, None) if has_out else None)
        assert listed(found) == expected(X, -X, 3)
        assert ({type(each) for each in found}, found[0] is y) == ({type(x)}, has_out)
        assert state.tolist() == (-X).tolist()
        total = wrap(at(third, np.ones(1)))
        assert step(x, state, out=[None, state, total])[1] is state
        assert listed([state, total]) == expected(X, -X)[1:]
    spread = wrap(np.repeat(X, 2))
    assert listed(step(spread[::2], spread[1::2])) == expected(X, X)


def test_layouts_are_checked_once_and_the_plans_are_bounded(step, monkeypatch):
    planned, plan = [], CpuLoader.plan
    monkeypatch.setattr(CpuLoader, "plan", lambda self, call, _: planned.append(call) or plan(self, call, None))
    monkeypatch.setattr(loaded, "MOST_PLANS", 2)
    for size, gain in itertools.product((32, 64, 32), (1.5, np.float32(2.5), torch.tensor(4.0))):
        x = np.ones(size, np.float32)
        assert listed(step(x, x, np.int64(size), gain)) == expected(x, x, float(gain))
    assert [call.export.shape["N"] for call in planned] == [32, 64]
    step(X, X), step(X, X, 32, 1.0)
    assert len(planned) == 4


def test_a_wrong_call_is_refused_also_after_a_right_one(step):
    x, y, both = X.copy(), X.copy(), np.zeros(96, np.float32)
    frozen = np.frombuffer(X.tobytes(), np.float32)
    on_a_gpu = torch.ones(32).as_subclass(
        type("OnGpu", (torch.Tensor,), {"is_cpu": False, "device": torch.device("cuda:1")})
    )
    step(x, x, out=(y, None, None)), step(x, x, 32, 1.0), step(x, x, out=(torch.ones(32), None, None))
    for inputs, out, error, cause in (
        ((x.view(np.int32), x), y, TypeError, "x must have the dtype float32, not int32"),
        ((x.astype(">f4"), x), y, TypeError, "dtype float32, not >f4"),
        ((x.tolist(), x), y, TypeError, "dtype float32, not float64"),
        ((x[:16], x), y, ValueError, "not tuned for the inputs"),
        ((x, x, 64, 1.0), y, ValueError, "not tuned for the inputs"),
        ((x, x, 32.5, 1.0), y, ValueError, "n must be an integer"),
        ((x, x, 32, "1"), y, TypeError, "gain must be a number"),
        ((x, x, 32, 1j), y, TypeError, "gain must be a real number"),
        ((on_a_gpu, x), y, ValueError, "x lies on GPU 1, but step runs on the CPU"),
        ((torch.ones(32, device="meta"), x), y, ValueError, "not on meta"),
        ((x, x), y.astype(float), TypeError, "y in out= must have the dtype float32"),
        ((x, x), both[:64], ValueError, r"y in out= must have the shape \(32,\)"),
        ((x, x), both[::3], ValueError, "y in out= must be contiguous"),
        ((x, x), frozen, ValueError, "y in out= must be writable"),
        ((x, x), [0.0] * 32, TypeError, "y in out= must be an array"),
        ((x, x), torch.ones(32, requires_grad=True), ValueError, "must not require grad"),
        ((y, x), y, ValueError, "y in out= and x must not overlap"),
        ((x, both[31:63]), both[:32], ValueError, "y in out= and state must not overlap"),
        ((both[:32], x), torch.from_numpy(both[31:63]), ValueError, "must not overlap"),
        ((both[::3], x), both[:32], ValueError, "must not overlap"),
    ):
        with pytest.raises(error, match=cause):
            step(*inputs, out=(out, None, None))
    with pytest.raises(ValueError, match="must not overlap"):
        step(x, x, out=(y, y, None))
    with pytest.raises(TypeError, match=r"each output of step \(y, state, total\), not 1"):
        step(x, x, out=y)
    assert not both.any()
    step(both[:32], both[64:], out=(both[32:64], None, None))  # neighbours do not overlap


def test_threads_call_at_once(step):
    def calls(number):
        x = at(16, np.full(32 << number % 2, number, np.float32))
        return all(listed(step(x, x, len(x), float(gain))) == expected(x, x, gain) for gain in range(150))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(calls, range(8)))


def test_autograd_notices_a_write_to_out(step):
    weight, y = torch.ones(32, requires_grad=True), torch.ones(32)
    loss = (weight * y).sum()
    step(weight, weight, out=(y, None, None))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_operator_is_traced_whole_and_a_plain_call_breaks_the_graph(step):
    operator, graphs = step.torch_op("farm_tests::step"), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    whole = torch.compile(lambda x: operator(x + 1, x.flip(0), 3.0), fullgraph=True, backend=backend)
    broken = torch.compile(lambda x: step(x + 1, x.flip(0), len(x), 3.0), backend="eager")
    for size, function in itertools.product((32, 64), (whole, broken)):
        x = torch.arange(float(size))
        assert listed(function(x)) == expected(x + 1, x.flip(0), 3)
    assert graphs
    assert all("farm_tests.step" in graph.code for graph in graphs)
    torch.library.opcheck(operator, (x, -x), test_utils=("test_schema", "test_faketensor"))
    assert listed(torch.ops.farm_tests.step(x, x)) == expected(x, x)
    with pytest.raises(ValueError, match="namespace::name"):
        step.torch_op("step")


def test_plain_c_is_passed_the_callers_memory_unless_it_might_read_into_another_page(exports):
    twice, x = farm.load(exports / "twice"), np.full(20, -77, np.float32)
    assert [twice(at(offset, x))[0] for offset in (0, 4, 16, 4096 - 144, 4096 - 80)] == [0, 4, 16, 48, 0]


@pytest.mark.parametrize(
    ("source", "flags", "verdict"),
    [
        ('#include <math.h>\n#include "sub/own.h"', "-lm -fopenmp", False),
        ("#include <immintrin.h>", "", True),
        ('#include "elsewhere.h"', "", True),
        ("#include HEADER", "", True),
        ("x = __builtin_assume_aligned(x, 64);", "", True),
        ("#pragma omp simd aligned(x)", "", True),
        ("typedef float v __attribute__((ext_vector_type(16)));", "", True),
        ('__asm__("");', "", True),
        ("", "-lfftw3", True),
        ("", "extra.o", True),
        ("", "-DV=vector_size", True),
    ],
)
def test_what_may_need_alignment(source, flags, verdict):
    files = {"kernel.c": source.encode(), "sub/own.h": b"", "kernel.so": b"align"}
    assert may_need_alignment(files, f"cc -O3 kernel.c -o kernel.so {flags}") is verdict


CALLER = """
#include <stdio.h>
#include <stdlib.h>
#include "step/dispatch.h"
#include "twice/dispatch.h"
int main(void) {
    float *memory = (float *)aligned_alloc(4096, 8192);
    for (int shift = 0; shift < 16; shift += 3) {
        float *x = memory + shift, *y = x + 68, *state = y + 68;
        double total = 0.5;
        for (int i = 0; i < 64; i++) x[i] = state[i] = i;
        y[64] = 7;
        if (step_dispatch(64, y, x, state, &total, 3) || y[63] != 189 || y[64] != 7) return 1;
        if (state[9] != 10 || total != 2016.5) return 2;
    }
    for (int shift = 4; shift < 1024; shift += 1000) {
        memory[shift] = -77;
        printf("%d ", twice_dispatch(20, memory + 1100, memory + shift));
        printf("%g ", memory[1100]);
    }
    return twice_dispatch(21, memory, memory + 64) != FARM_NO_SHAPE;
}"""


def test_c_callers_pass_any_memory_to_one_winner_or_several(exports):
    (exports / "main.c").write_text(CALLER)
    command = "cc -Wall -Wextra -Werror main.c twice/dispatch.c step/kernel.so -pthread -ldl -lm && ./a.out"
    assert subprocess.check_output(command, shell=True, cwd=exports, text=True) == "0 16 0 0 "


def test_the_header_leaves_the_kernels_own_files_alone(exports, farm_here, project):
    farm_here("export", "step", "--shape", "N=32", "--to", "one", "--db", exports / "farm.db")
    assert "step_dispatch" not in (project.folder / "one/dispatch.h").read_text()
    subprocess.run("cc -Wall -Werror -fsyntax-only one/farm_dispatch.c", shell=True, check=True)
