"""The shipped kernels and generated operators, cross-compiled for NEON and run under qemu."""

import random
import re
import runpy
import tomllib

import numpy as np
import pytest

from farm.models.cpus import LEVELS
from farm.workers.building.generated import machine_of
from kernelgen.compiler import source_of
from kernelgen.compute.tracing import trace
from kernelgen.generator import scheduled
from kernelgen.library import OPERATORS
from kernelgen.schedule.steps import replay
from tests.fuzz import running
from tests.fuzz.operators import random_operator
from tests.fuzz.schedules import derived_schedule
from tests.support import aarch64
from tests.support.project import ROOT

CONFIGS = ROOT / "configs"
FUNCTIONS = {**OPERATORS, **runpy.run_path(str(CONFIGS / "generated/operators.py"))}
REFERENCES = runpy.run_path(str(CONFIGS / "references.py"))


@pytest.fixture(autouse=True)
def _tools():
    aarch64.require()


def neon(threads=1):
    return machine_of("c", LEVELS["aarch64"].device.limits, threads)


def shipped(name, **macros):
    """Its text, and the flags of its default config with these changes."""
    spec = tomllib.loads((CONFIGS / f"{name}.toml").read_text())
    macros = {key: values[0] for key, values in spec["params"].items()} | macros
    flags = ["-O3", *spec.get("flags", ()), "-fopenmp", *(f"-D{key}={int(value)}" for key, value in macros.items())]
    return (CONFIGS / spec["source"]).read_text(), flags


def uniform(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


@pytest.mark.parametrize("config", [{}, {"MR": 6, "NV": 4, "AHEAD": 8, "PACK_A": 0, "FARM_THREADS": 2}])
def test_sgemm(config):
    a, b = uniform(45, 300), uniform(300, 67)
    *_, c = aarch64.call(*shipped("sgemm", M=45, N=67, K=300, **config), "sgemm", [a, b, uniform(45, 67)])
    np.testing.assert_allclose(c, REFERENCES["matmul"](a, b), atol=1e-4)


def test_stencil():
    source = uniform(11, 30)
    mean, _ = aarch64.call(*shipped("stencil", H=9, W=28, ROWS=2, STREAM=1), "stencil", [uniform(9, 28), source])
    np.testing.assert_allclose(mean, REFERENCES["stencil"](source), atol=1e-6)


def test_the_timing_loop_evicts_and_calls():
    text = (ROOT / "farm/targets/c/timer.c").read_text()
    text += """
        static void count(int *calls) { ++*calls; }
        void entry(int *calls) { time_each(count, (void *[]){&calls}, 3, &(buffer_t){(char *)calls, 4}, 1, 1); }
    """
    flags = ["-DSIGNATURE=int *", "-DARGUMENTS=*(int **)slots[0]"]
    assert aarch64.call(text, flags, "entry", [np.zeros(1, np.int32)])[0].tolist() == [3]


def check(operator, state):
    source, inputs = source_of(state, "kernel"), running.random_inputs(operator)
    arrays = running.arrays_for(operator, inputs)
    found = aarch64.call(source.text, [*source.flags, "-fopenmp"], source.entry, list(arrays.values()))
    running.require_agreement(operator, inputs, dict(zip(arrays, found, strict=True)))


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("softmax", (5, 197)),
        ("dense_gelu", (13, 35, 20)),
        ("matmul", (45, 67, 130)),
        ("matmul", (9, 21, 40, "int8")),
        ("matmul", (9, 21, 40, "float16")),
        ("matmul", (9, 21, 40, "float64")),
        ("conv2d", (1, 5, 13, 13, 9, 3, 3, 2, 1)),
        ("layer_norm", (7, 101)),
        ("distances", (11, 19, 12)),
        ("dilate", (20, 33, 3)),
        ("blurs", (20, 45)),
    ],
    ids=lambda each: each if isinstance(each, str) else "-".join(map(str, each)),
)
def test_generated_operators(name, sizes):
    operator = trace(FUNCTIONS[name](*sizes))
    check(operator, scheduled(operator, neon(), {}, None)[1])


@pytest.mark.parametrize("seed", range(20))
def test_random_operators(seed):
    operator, machine = random_operator(generator := random.Random(f"aarch64 {seed}")), neon(1 + seed % 2)
    check(operator, replay(operator, machine, derived_schedule(generator, operator, machine)))


def test_a_generated_matmuls_inner_loop_is_fused_multiply_adds_in_registers():
    source = source_of(scheduled(trace(OPERATORS["matmul"](96, 96, 256)), neon(), {}, None)[1], "kernel")
    assembly = aarch64.compiled(source.text, *source.flags, "-S").decode()
    loop = max(re.split(r"\n\.L\w+:|\n\tb\w*\t.*", assembly), key=lambda block: block.count("fmla"))
    assert len(re.findall(r"fmla\tv\d+\.4s", loop)) >= 20
    assert "\tstr\t" not in loop and "\tstp\t" not in loop
