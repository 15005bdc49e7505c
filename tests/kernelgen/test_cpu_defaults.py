"""What the speed of a CPU's default schedules rests on, where it shows without a clock."""

import dataclasses
import platform
import re
import subprocess

import pytest

import kernelgen as kg
from kernelgen import library
from kernelgen.compiler import source_of
from kernelgen.compute.tensor import size
from kernelgen.compute.tracing import trace
from kernelgen.generator import scheduled
from kernelgen.machine import Cpu
from tests.fuzz import running, sizes
from tests.fuzz.cases import Case
from tests.support import tools

AVX2 = Cpu(32, 16)


def default_source(operator):
    return source_of(scheduled(operator, AVX2, {}, None)[1], "kernel")


def inner_loop(operator):
    """As gcc compiles it for AVX2."""
    if platform.machine() != "x86_64":
        pytest.skip("it reads x86 assembly")
    tools.require("gcc")
    source = default_source(operator)
    command = ["gcc", *source.flags, "-march=haswell", "-S", "-xc", "-", "-o-"]
    assembly = subprocess.run(command, input=source.text, capture_output=True, text=True, check=True).stdout
    return max(re.split(r"\n\.L\w+:|\n\tj\w+\t.*", assembly), key=lambda block: block.count("vfmadd"))


def test_run_time_divisions_stay_out_of_a_loop_that_prefetches():
    rows, width, k = size("M", 1, 60), size("W", 1, 8), kg.reduce_axis(1024)
    x, w = kg.placeholder((60, 8, 1024), name="x"), kg.placeholder((4, 1024, 16), name="w")
    y = kg.compute((rows, 64), lambda m, n: kg.sum(x[m // width, m % width, k] * w[n // 16, k, n % 16], k), name="y")
    loop = inner_loop(trace([x, w, y], [rows, width]))
    assert "prefetch" in loop and "div" not in loop


@pytest.mark.parametrize(
    "tensors", [library.matmul(96, 48, 600), library.conv2d(1, 20, 12, 12, 96, 3, 3, 1, 1)], ids=["matmul", "conv2d"]
)
def test_gcc_keeps_a_tile_in_avx2s_registers(tensors):
    loop = inner_loop(trace(tensors))
    assert loop.count("vfmadd") >= 12
    assert not re.search(r"%ymm\d+, [-\d]*\(", loop), "it stores a vector"


@pytest.mark.parametrize("rows", [1, 8, 40])
def test_weights_are_prefetched_a_block_ahead_at_any_number_of_rows(rows):
    depth, panels = 1024, 6
    x, w = kg.placeholder((m := size("M", 1, 2048), depth), name="x"), kg.placeholder((panels, depth, 16), name="w")
    k = kg.reduce_axis(depth)
    y = kg.compute((m, 16 * panels), lambda i, n: kg.sum(x[i, k] * w[n // 16, k, n % 16], k), name="y")
    source = default_source(operator := trace([x, w, y], [m]))
    counting = (
        "static int kg_fetched[1 << 14];\n#define __builtin_prefetch(at, ...) kg_fetched[((float *)(at) - w) / 16]++\n"
    )
    # The first block is needed at once. Every line of the other two is fetched, and little beyond a fourth.
    judging = f"""
        void judged(float *x, float *w, float *y, int rows) {{
            enum {{ D = {depth} }};
            kernel(x, w, y, rows);
            for (int line = 0; line < 1 << 14; line++)
                if (kg_fetched[line] ? line < 2 * D || line >= 9 * D : line >= 2 * D && line < 6 * D)
                    __builtin_abort();
        }}"""
    source = dataclasses.replace(source, text=counting + source.text + judging, entry="judged", flags=("-O0", "-w"))
    inputs = running.random_inputs(fixed := sizes.operator_at(operator, {"M": rows}))
    running.require_agreement(fixed, inputs, running.run_c(source, fixed, inputs, sizes={"M": rows}))


@pytest.mark.parametrize(("rows", "depth", "columns"), [(50, 24, 32), (3, 64, 320), (None, 16, 32), (None, 256, 320)])
def test_threads_share_out_a_product_with_weights(rows, depth, columns):
    """By rows and by columns, with a fixed number of rows and with one that is given at run time."""
    given, k = [] if rows else [size("M", 1, 2048)], kg.reduce_axis(depth)
    x, w = kg.placeholder((rows or given[0], depth), name="x"), kg.placeholder((columns // 16, depth, 16), name="w")
    y = kg.compute((x.shape[0], columns), lambda i, n: kg.sum(x[i, k] * w[n // 16, k, n % 16], k), name="y")
    operator = trace([x, w, kg.compute(y.shape, lambda i, n: y[i, n] + 1, name="z")], given)
    machine = dataclasses.replace(AVX2, threads=3)
    steps, _ = scheduled(operator, machine, {"PARALLEL": True}, None)
    assert "parallel" in [step.action for step in steps]
    Case(operator, machine, steps, sizes=({"M": 5}, {"M": 1100}) if given else ({},)).check()
