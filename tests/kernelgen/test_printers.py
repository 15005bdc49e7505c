"""The helpers in generated source against NumPy, and names that must stay names."""

import subprocess

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import kernelgen as kg
from farm.targets.cuda import toolkit
from farm.workers import host_cpu
from kernelgen import library
from kernelgen.compiler import source_of
from kernelgen.compute.evaluator import evaluate
from kernelgen.compute.tracing import trace
from kernelgen.compute.value import derived
from kernelgen.derive.space import derive_schedule
from kernelgen.expr.simplify import make
from kernelgen.machine import Cpu
from tests.fuzz import running
from tests.support import tools
from tests.support.compiled import CPU, GPU

HAS_AVX2 = not host_cpu.lacking("x86_64 avx2 fma")
FORMS = [(64, ("gcc", "-march=native")), (32, ("gcc", *["-march=haswell"] * HAS_AVX2)), (16, ("clang",))]


def results(tensors, values, width, compiler):
    tools.require(compiler[0])
    operator = trace(tensors)
    source = source_of(derive_schedule(operator, Cpu(width), {"VECTORS": 1}).state, "kernel")
    return list(running.run_c(source, operator, {"x": values}, compiler).values())[1:]


@pytest.mark.parametrize(("width", "compiler"), FORMS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_are_within_a_few_units_in_the_last_place(width, compiler, dtype):
    limits = np.finfo(dtype)
    sizes = np.concatenate(
        [
            np.geomspace(limits.smallest_subnormal, limits.max / 2, 3000),
            np.linspace(0, 6, 3000),
            np.linspace(6, 760, 3000),
        ]
    )
    values = np.concatenate([sizes, -sizes, np.arange(-9, 9, 0.5), [np.inf, -np.inf, np.nan]]).astype(dtype)
    x = kg.placeholder(values.size, dtype, name="x")
    pairs = {kg.exp: np.exp, kg.log: np.log, kg.tanh: np.tanh, kg.erf: scipy.special.erf, kg.sqrt: np.sqrt}
    pairs |= {kg.sin: np.sin, kg.cos: np.cos, kg.floor: np.floor, kg.ceil: np.ceil, kg.trunc: np.trunc}
    pairs |= {kg.round: np.rint, (lambda a: a**a): lambda a: a**a, (lambda a: (-3) ** a): lambda a: (-3) ** a}
    pairs[lambda a: kg.maximum(a, 1) + kg.minimum(2, a) * 0] = lambda a: np.maximum(a, 1) + np.minimum(2, a) * 0
    found = results([x, *(kg.compute(values.size, lambda i, f=f: f(x[i])) for f in pairs)], values, width, compiler)
    with np.errstate(all="ignore"):
        for ours, theirs in zip(found, pairs.values(), strict=True):
            np.testing.assert_allclose(
                ours, theirs(values.astype(np.float64)).astype(dtype), 4 * limits.eps, limits.smallest_subnormal
            )


@pytest.mark.parametrize(("width", "compiler"), FORMS)
def test_conversions_to_and_from_16_bits_are_exact(width, compiler):
    values = np.random.default_rng(0).integers(0, 2**32, 50_000, np.uint32)
    values[::2] &= 0xFFFFF000  # ties
    values = values.view(np.float32)
    x, kinds = kg.placeholder(values.size, name="x"), {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
    narrow = [kg.compute(values.size, lambda i, kind=kind: kg.cast(x[i], kind)) for kind in kinds]
    wide = [kg.compute(values.size, lambda i, each=each: kg.cast(each[i], "float32")) for each in narrow]
    with np.errstate(all="ignore"):
        for ours, kind in zip(
            results([x, *narrow, *wide], values, width, compiler), [*kinds.values()] * 2, strict=True
        ):
            np.testing.assert_array_equal(ours.astype(np.float32), values.astype(kind).astype(np.float32))


@pytest.mark.parametrize(
    ("machine", "dtype"),
    [(CPU, "uint8"), (CPU, "int64"), (GPU, "int8"), (GPU, "uint32")],
    ids=["c", "c", "cuda", "cuda"],
)
def test_integer_operators_agree_with_numpy(machine, dtype):
    generator, limits = np.random.default_rng(0), np.iinfo(dtype)
    a = generator.integers(limits.min, limits.max, 150, dtype, endpoint=True)
    b, at = np.arange(-75, 75).astype(dtype), np.arange(150)
    x, y = (kg.placeholder(150, dtype, name=name) for name in "xy")
    functions = [
        lambda a, b, i: (a << b) + (a >> b),
        lambda a, b, i: (a << 3) >> 5,
        lambda a, b, i: (a & b | 9) ^ ~a,
        lambda a, b, i: a ** (b & 31) + 3 ** (b & 7),
        lambda a, b, i: (i ^ 5) + (i >> 2) + (i & 7) + (i & 9 | 2) + (1 << i % 9) + ~i,
    ]
    operator = trace([x, y, *(kg.compute(150, lambda i, f=f: f(x[i], y[i], i)) for f in functions)])
    source, given = source_of(derive_schedule(operator, machine, {}).state, "kernel"), {"x": a, "y": b}
    found = (
        running.run_c(source, operator, given) if machine is CPU else running.run_cuda(source, operator, given, 86)[0]
    )
    running.require_agreement(operator, given, found)
    for ours, function in zip(list(found.values())[2:], functions, strict=True):
        np.testing.assert_array_equal(ours, function(a, b, at))


NAMES = [
    "int",
    "threadIdx",
    'a"; */ #error\n',
    "é",
    "",
    "1",
    "NULL",
    "v",
    "kg_scratch",
    "f32x8",
    "expf",
    "__asm__",
    "x",
    "x",
    "i",
    "linux",
]


@pytest.mark.parametrize(("machine", "entry"), [(CPU, "malloc"), (CPU, "3 */ kernels"), (GPU, "max")])
def test_any_name_stays_a_name(machine, entry):
    inputs = [kg.placeholder((3, 9), name=name) for name in NAMES]
    k = kg.reduce_axis(9, name="for")
    total = kg.compute(3, lambda double: kg.sum(kg.exp(sum(each[double, k] for each in inputs)), k), name="*/")
    operator = trace([*inputs, kg.compute((3, 9), lambda x, v: total[x] * inputs[0][x, v], name="return")])
    source, given = source_of(derive_schedule(operator, machine, {}).state, entry), running.random_inputs(operator)
    found = (
        running.run_c(source, operator, given) if machine is CPU else running.run_cuda(source, operator, given, 86)[0]
    )
    running.require_agreement(operator, given, found)


def test_the_host_code_compiles_with_nvcc(tmp_path):
    tools.require(*tools.NVCC)
    source = source_of(derive_schedule(trace(library.matmul(32, 32, 4096, "float16")), GPU, {}).state, "matmul")
    assert (len(source.launches), list(source.scratch)) == (2, ["sum.part"])
    (tmp_path / "kernel.cu").write_text(source.text)
    subprocess.run([toolkit.tool("nvcc"), "-arch=sm_86", "-c", "kernel.cu"], cwd=tmp_path, check=True)
    assert " T matmul_launch" in subprocess.run(["nm", "kernel.o"], cwd=tmp_path, capture_output=True, text=True).stdout


@pytest.mark.parametrize(("width", "compiler"), [*FORMS, (16, ("gcc", "-march=native")), (4, ("gcc",))])
def test_products_and_casts_of_narrow_integers(width, compiler):
    def applied(name, *words):
        return derived(make(name, *(word.node for word in words)), "int32", *words)

    edges = np.random.default_rng(0).choice(np.array([0, 1, 77, 127, 128, 200, 255], np.uint8), 4 * 999)
    x = kg.placeholder(999, "int32", name="x")
    functions = [
        lambda i: applied("dot4", x[i], x[i + 1]),
        lambda i: applied("dot2", x[i], kg.cast(x[i + 1], "int16")),
        lambda i: applied("sum_halves", applied("add_halves", applied("pairs", x[i], x[i + 1]), x[i + 2])),
        lambda i: kg.cast(x[i], "int8"),
        lambda i: kg.cast(kg.cast(x[i], "int8"), "float32") + kg.cast(kg.cast(x[i], "uint8"), "float32"),
        lambda i: kg.cast(kg.cast(x[i], "uint8"), "int16"),
    ]
    tensors, words = [x, *(kg.compute(997, each) for each in functions)], edges.view(np.int32)
    expected = evaluate(trace(tensors), {"x": words}).values()
    for found, wanted in zip(results(tensors, words, width, compiler), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)
