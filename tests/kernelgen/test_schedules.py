"""Schedules as text, what they refuse, and what bound inference makes of them."""

import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernelgen as kg
from kernelgen import library
from kernelgen.compiler import source_of
from kernelgen.compute.tracing import trace
from kernelgen.derive.space import derive_schedule, derive_space
from kernelgen.errors import ScheduleError
from kernelgen.expr.nodes import const
from kernelgen.expr.simplify import substitute
from kernelgen.ir.statements import Allocate, For
from kernelgen.ir.text import program_text
from kernelgen.schedule.steps import ACTIONS, Step, as_text, parse, replay
from tests.support.compiled import CPU, GPU, Compiled, calls, of_kind, stores_run

_values = st.integers(-9, 99) | st.sampled_from(["C", "m", "n", "k", "C.cache", "threadIdx.x", "shared", None, (0, 1)])


@given(
    st.lists(st.builds(Step, st.sampled_from(sorted(ACTIONS)), st.lists(_values, max_size=4).map(tuple)), max_size=3)
)
def test_any_steps_are_read_back_and_applied_or_refused_with_a_reason(steps):
    """Any other exception fails it."""
    with contextlib.suppress(ScheduleError):
        assert parse(as_text(tuple(steps))) == tuple(steps)
        assert "__global__" in source_of(replay(trace(library.matmul(4, 4, 4)), GPU, tuple(steps)), "kernel").text


def test_a_schedule_by_hand_may_have_comments_indents_and_names():
    text = '# tiles\n  SPLIT("C", "m", Factor=TILE)  # rows\n\nreorder("C",\n    "n", "m.o")'
    assert as_text(parse(text, {"TILE": 8})) == 'split("C", "m", factor=8)\nreorder("C", "n", "m.o")\n'


CACHED = 'cache_write("C"); compute_at("C.cache", "C", "n");'
FETCHED = 'cache_read("A", "C"); cache_read("B", "C"); compute_at("A.copy", "C", "k"); compute_at("B.copy", "C", "k");'


@pytest.mark.parametrize(
    ("machine", "text", "cause"),
    [
        (CPU, "import os", "line 1: import os is not a step"),
        (CPU, 'split("C", "m", len("x"))', "is not an integer, a string"),
        (CPU, 'split("C", "m", "8")', "`factor` must be int"),
        (CPU, 'split(C, "m", 8)', "name is quoted"),
        (CPU, '\nsplit("C", "q", 2)', r'line 2: split\("C", "q", 2\): C has no loop .q.; its loops are m, n, k'),
        (CPU, 'split("A", "m", 2)', "is an input"),
        (CPU, 'split("C", "m", 0)', "positive"),
        (CPU, 'fuse("C", "m", "k")', "not the loop just inside"),
        (CPU, 'fuse("C", "n", "k")', "only one of n and k is a reduction"),
        (CPU, 'reorder("C", "m", "m")', "named twice"),
        (CPU, 'parallel("C", "k")', "use rfactor first"),
        (CPU, 'parallel("C", "m"); parallel("C", "n")', "within another parallel loop"),
        (CPU, 'vectorize("C", "m")', "must be innermost"),
        (CPU, 'unroll("C", "m"); split("C", "m", 2)', "marked already"),
        (CPU, 'bind("C", "m", "threadIdx.x")', "a CPU has no"),
        (CPU, 'compute_inline("C")', "is an output"),
        (CPU, 'cache_write("C"); compute_inline("C.cache")', "is a reduction"),
        (CPU, 'rfactor("C", "m")', "not a reduction loop"),
        (CPU, 'cache_write("C", "shared")', "not a scope of this device"),
        (
            CPU,
            'cache_write("C"); cache_read("A", "C.cache"); compute_at("A.copy", "C", "m")',
            "reads it outside that loop",
        ),
        (CPU, 'cache_write("C"); rolling_buffer("C.cache")', "use compute_at first"),
        (CPU, CACHED + 'split("C", "n", 2)', "reshape loops before compute_at"),
        (CPU, FETCHED + 'pipeline("C", "k", (0, 1))', "an annotation is missing"),
        (CPU, FETCHED + 'pipeline("C", "k", (0, 0, 1), (0, 1))', "an annotation is missing"),
        (CPU, FETCHED + 'pipeline("C", "k", (0, 0, 1), (0, 1, 1))', "repeats a place"),
        (CPU, FETCHED + 'pipeline("C", "k", (0, 0, 0), (0, 2, 1))', "breaks a dependence on B.copy"),
        (CPU, FETCHED + 'pipeline("C", "k", (1, 0, 0))', "breaks a dependence on A.copy"),
        (CPU, 'prefetch("C", "k", "C", 0)', "only an input"),
        (CPU, 'vectorize("C", "k"); prefetch("C", "k", "B", 0)', "cannot prefetch"),
        (GPU, 'parallel("C", "m")', "use bind"),
        (GPU, 'bind("C", "k", "blockIdx.x")', "reduction loop"),
        (GPU, 'bind("C", "m", "threadIdx.x"); bind("C", "n", "threadIdx.y")', "1600 threads in a block"),
        (GPU, 'cache_write("C", "shared")', "use compute_at"),
        (GPU, CACHED + 'bind("C.cache", "m", "blockIdx.x")', "within another stage's block"),
        (
            GPU,
            FETCHED + 'bind("C", "m", "threadIdx.x"); bind("B.copy", "i1", "threadIdx.x")',
            "split both by one factor",
        ),
        (GPU, 'tensorize("C", "k")', "not a sum of products of two narrow tensors"),
    ],
)
def test_an_illegal_schedule(machine, text, cause):
    with pytest.raises(ScheduleError, match=cause):
        source_of(replay(trace(library.matmul(40, 40, 8)), machine, parse(text)), "kernel")


def _sizes(compiled):
    return {each.buffer.name: each.buffer.shape for each in of_kind(compiled.after["lower"].body, Allocate)}


def test_bound_inference_sees_through_conditions():
    x = kg.placeholder(100, name="x")
    twice = kg.compute(100, lambda i: 2 * x[i], name="twice")
    y = kg.compute(100, lambda i: kg.where(kg.all(i >= 10, i < 30), twice[i + 5], x[i]), name="y")
    whole = Compiled([x, y], "")
    assert _sizes(whole) == {"twice": (20,)}
    tiled = Compiled([x, y], 'split("y", "i", 7); compute_at("twice", "y", "i.o")')
    assert (_sizes(tiled), stores_run(tiled.after["tidy"].body)) == ({"twice": (7,)}, {"twice": 20, "y": 100})
    whole.run(), tiled.run()


def test_a_prefetch_of_reads_runs_ahead_of_each_line():
    compiled = Compiled(library.matmul(3, 40, 10), 'reorder("C", "k", "n"); prefetch("C", "k", "B", 64, True)')
    fetched = [each.args[0].args[0].indices for each in calls(compiled.after["lower"].body, "prefetch")]
    assert [(row.name, column.value) for row, column in fetched] == [("C:k", 64), ("C:k", 80), ("C:k", 96)]
    compiled.run()


def test_prefetches_cover_their_tensor_in_order_and_may_run_past_its_end():
    compiled = Compiled(library.matmul(3, 64, 10), 'prefetch("C", "m", "B", 500); check_bounds()')
    compiled.run()
    loop = of_kind(compiled.after["lower"].body, For)[0]
    offsets = [each.args[0].args[0].indices[-1] for each in calls(loop, "prefetch")]
    found = [substitute(each, {loop.var: const(m)}).value for m in range(3) for each in offsets]
    assert found[0] == 500 and 0 < min(np.diff(found)) <= max(np.diff(found)) <= 16 and found[-1] + 16 >= 500 + 640


def test_a_tile_over_three_fused_axes_stays_a_tile():
    x, w, k = kg.placeholder((5, 12, 14), name="x"), kg.placeholder((3, 6), name="w"), kg.reduce_axis(3)
    total = kg.compute((5, 12, 12, 6), lambda n, h, i, f: kg.sum(x[n, h, i + k] * w[k, f], axis=k), name="total")
    y = kg.compute(total.shape, lambda *at: kg.tanh(total[at]), name="y")
    compiled = Compiled([x, w, y], as_text(derive_schedule(trace([x, w, y]), CPU, {"ALONG": "rows"}).steps))
    assert np.prod(_sizes(compiled)["total.cache"]) <= 8 * CPU.vector_registers
    compiled.run()


def test_a_producer_whose_window_cannot_be_followed_is_computed_once():
    def enlarged(x, name):
        def element(h, w, c):
            return x[kg.maximum(0, (h + 1) // 2 - 1), w, c] + x[kg.minimum(x.shape[0] - 1, (h + 1) // 2), w, c]

        return kg.compute((2 * x.shape[0], *x.shape[1:]), element, name=name)

    x, k = kg.placeholder((12, 12, 16), name="x"), kg.reduce_axis(6)
    large = enlarged(enlarged(kg.compute(x.shape, lambda *at: kg.exp(x[at]), name="first"), "second"), "third")
    y = kg.compute((66, 12, 16), lambda a, w, c: kg.sum(large[a // 6 * 4 + k, w, c], axis=k), name="y")
    compiled = Compiled([x, y], as_text(derive_schedule(trace([x, y]), CPU, {}).steps))
    assert stores_run(compiled.after["tidy"].body)["first"] <= 5 * 12 * 12 * 16
    compiled.run()


def test_nested_compute_at_rfactor_and_the_print_of_the_ir():
    schedule = """
        split("C", "m", parts=2); split("C", "k", 5); rfactor("C", "k.o"); cache_read("B", "C.part")
        compute_at("C.part", "C", "m.o"); compute_at("B.copy", "C.part", "k.o")
    """
    compiled = Compiled(library.matmul(7, 3, 13), schedule)
    assert _sizes(compiled) == {"C.part": (4, 3, 3), "B.copy": (5, 1)}
    text = program_text(compiled.after["tidy"])
    assert text.startswith(
        "kernel(A: float32[7, 13], B: float32[13, 3], C: float32[7, 3]):\n  block C:\n    for C:m.o in range(2):"
    )
    assert "for C.part:k.i in range(min(" in text
    compiled.run()


@pytest.mark.parametrize("machine", [CPU, GPU])
def test_the_rules_read_structure_and_not_names(machine):
    a, b, depth = (
        kg.placeholder((96, 200), name="softmax"),
        kg.placeholder((200, 72), name="x"),
        kg.reduce_axis(200, "q"),
    )
    mine = trace([a, b, kg.compute((96, 72), lambda u, v: kg.sum(a[u, depth] * b[depth, v], depth), name="conv2d")])
    theirs = trace(library.matmul(96, 72, 200))
    assert derive_space(mine, machine) == derive_space(theirs, machine)
    assert (
        len({tuple(step.action for step in derive_schedule(each, machine, {}).steps) for each in (mine, theirs)}) == 1
    )
