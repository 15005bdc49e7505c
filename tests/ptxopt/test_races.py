"""Races in global memory: the usual patterns, right and wrong, and random programs against vector clocks."""

import functools
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ptxopt.emulator.errors import KernelFaultError
from tests import corpus
from tests.support.project import ROOT
from tests.support.ptx import launcher
from tests.support.rig import Rig

SOURCE = ROOT / "tests/kernels/races.cu"
BLOCKS, THREADS = 1029, 64
SAMPLED = pytest.mark.parametrize("budget", [None, 1], ids=["all", "sampled"])


@functools.cache
def compiled():
    return corpus.nvcc(SOURCE)


def run(name, budget=None, outputs=2 * BLOCKS * THREADS):
    y, work = np.zeros(outputs, np.int32), np.zeros(BLOCKS * THREADS, np.int32)
    launcher(compiled(), name, y, work, np.arange(1, work.size + 1, dtype=np.int32))(BLOCKS, THREADS, budget)
    return y


@pytest.mark.parametrize("name", ["atomic_sum", "swapped_sum"])
def test_sums_by_atomics(name):
    assert run(name)[0] == sum(range(BLOCKS + 1))


@SAMPLED
@pytest.mark.parametrize("name", ["last_block_sum", "chained_sum", "volatile_chained_sum", "locked_sum"])
def test_blocks_that_signal_are_all_run(name, budget):
    assert run(name, budget)[0] == sum(range(BLOCKS + 1))


@SAMPLED
@pytest.mark.parametrize("name", ["same_value", "peeked_maximum", "interleaved_bytes", "after_a_barrier"])
def test_other_sound_sharing(name, budget):
    assert run(name, budget).any()


@SAMPLED
@pytest.mark.parametrize(
    "name",
    "plain_sum plain_minimum volatile_sum block_scoped_sum relaxed_chain overlapping_tiles shift_in_place split_sum "
    "zeroed_by_the_first_block sum_read_too_early one_scratch_for_all".split(),
)
def test_a_race_names_both_blocks_and_both_lines(name, budget):
    with pytest.raises(KernelFaultError, match="global-memory race") as fault:
        run(name, budget, outputs=343 * THREADS if name == "split_sum" else BLOCKS * THREADS)
    assert fault.value.silent_on_a_gpu
    assert len(set(re.findall(r"block \(\d+,0,0\)", str(fault.value)))) == 2
    lines = [compiled().splitlines()[int(line) - 1] for line in re.findall(r"line (\d+)", str(fault.value))]
    assert [bool(re.search(r"\b(ld|st|atom)\.", line)) for line in lines] == [True, True]


@pytest.mark.parametrize("name", ["last_block_unfenced", "last_block_narrowly_fenced"])
def test_the_last_block_needs_the_others_fences(name):
    with pytest.raises(KernelFaultError, match=rf"block \({BLOCKS - 1},0,0\): global-memory race: it reads"):
        run(name)


def test_threads_of_one_block_race_too():
    with pytest.raises(KernelFaultError, match=r"\(1,0,0\) of block \(0,0,0\).*race.*\(0,0,0\) of block \(0,0,0\)"):
        run("sum_in_a_block")


def test_a_wait_in_vain_ends_even_with_no_deadline():
    with pytest.raises(KernelFaultError, match=r"block \(5,0,0\): deadlocked loop"):
        run("waits_in_vain", budget=1)


def test_launches_do_not_race_with_each_other():
    y, x = np.zeros(1, np.int32), np.ones(1, np.int32)
    launch = launcher(compiled(), "plain_sum", y, y.copy(), x)
    for _ in range(3):
        launch(1, THREADS, None)
    assert y[0] == 3


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("plain_sum", "wrong_result", "block (1,0,0): global-memory race"),
        ("plain_minimum", "wrong_result", "block (1,0,0): global-memory race"),
        ("last_block_unfenced", "wrong_result", "global-memory race"),
        ("unwritten_maximum", "wrong_result", "never written"),
        ("last_block_sum", "ok", ""),
        ("clamped", "ok", "global-memory race"),
    ],
)
def test_a_trial(project, name, status, words):
    project.write("k.ptx", compiled())
    arrays = ", ".join(
        f'{{ name = "{array}", dtype = "int32", shape = [256], {rest} }}'
        for array, rest in (
            ("y", 'role = "inout", fill = 0'),
            ("work", 'role = "inout", fill = 0'),
            ("x", "range = [1, 999]"),
        )
    )
    spec = f'name = "k"\ntarget = "ptx"\nsource = "k.ptx"\nentry = "{name}"\nargs = [{arrays}]\n'
    with Rig(project.write("k.toml", spec + "launch = { grid = [4], block = [64] }"), emulate="sm_80") as rig:
        measurement = rig.trial()
    assert measurement.status == status
    assert words in (measurement.error or measurement.conditions.get("harmless_read", ""))


# One thread of each block carries out its list of (operation, cell). Every write stores a new value.
READ, WRITE, FENCE, WAIT, SIGNAL, ADD = range(6)
_STEPS = 6
_INTERPRETER = f""".version 8.0 .target sm_80 .address_size 64
.entry k(.param .u64 pcells, .param .u64 pcode) {{ .reg .b64 %cells, %code, %at; .reg .b32 %r<5>; .reg .pred %p;
    ld.param.u64 %cells, [pcells]; ld.param.u64 %code, [pcode]; mov.u32 %r0, %ctaid.x; mul.lo.u32 %r0, %r0, {_STEPS};
    next: mad.wide.u32 %at, %r0, 8, %code; ld.global.v2.u32 {{%r1, %r2}}, [%at]; mad.wide.u32 %at, %r2, 4, %cells;
    add.u32 %r0, %r0, 1;
    setp.eq.u32 %p, %r1, {READ}; @%p ld.global.u32 %r3, [%at];
    setp.eq.u32 %p, %r1, {WRITE}; @%p st.global.u32 [%at], %r0;
    setp.eq.u32 %p, %r1, {FENCE}; @%p fence.acq_rel.gpu;
    setp.eq.u32 %p, %r1, {WAIT}; @%p ld.relaxed.gpu.global.u32 %r3, [%at+8];
    setp.eq.u32 %p, %r1, {SIGNAL}; @%p st.relaxed.gpu.global.u32 [%at+8], %r0;
    setp.eq.u32 %p, %r1, {ADD}; @%p atom.global.add.u32 %r3, [%at+8], 1;
    rem.u32 %r4, %r0, {_STEPS}; setp.ne.u32 %p, %r4, 0; @%p bra next;
}}"""


@functools.cache
def interpreter():
    code = np.zeros((8, _STEPS, 2), np.uint32)
    cells = np.zeros(4, np.uint32)
    return cells, code, launcher(_INTERPRETER, "k", cells, code)


def races_by_vector_clocks(program):
    """For each pair of accesses that races, the later one's block."""
    accesses, flags = [], {0: set(), 1: set()}
    for block, steps in enumerate(program):
        own, learned, released = set(), set(), None
        for operation, cell in steps:
            if operation in (READ, WRITE):
                for at, (its_cell, its_operation) in enumerate(accesses):
                    if its_cell == cell and WRITE in (operation, its_operation) and at not in own | learned:
                        yield block
                own.add(len(accesses))
                accesses.append((cell, operation))
            released = set(own) if operation == FENCE else released
            learned |= flags[cell] if operation in (WAIT, ADD) else set()
            if operation in (SIGNAL, ADD):
                kept = flags[cell] if operation == ADD else set()
                flags[cell] = kept if released is None else released | learned


_STEP = st.tuples(st.integers(READ, ADD), st.integers(0, 1))
_LOCKED = st.builds(
    lambda flag, a, b, c, send: [(WAIT, flag), a, b, (FENCE, 0), (send, flag), c],
    *(st.sampled_from([0, 0, 0, 1]), _STEP, _STEP, st.sampled_from([(FENCE, 0), (WAIT, 1), (READ, 0)])),
    st.sampled_from([SIGNAL, ADD]),
)


@settings(max_examples=400)
@given(st.lists(_LOCKED | st.lists(_STEP, min_size=_STEPS, max_size=_STEPS), min_size=2, max_size=8))
def test_random_programs_race_only_where_vector_clocks_say(program):
    cells, code, launch = interpreter()
    cells[:], code[: len(program)] = 0, program
    expected = set(races_by_vector_clocks(program))
    try:
        launch(len(program), 1, None)
    except KernelFaultError as fault:
        assert int(re.search(r"block \((\d+)", str(fault))[1]) in expected
    else:
        # It remembers one reader of a word, so it may miss a race that takes three blocks.
        readers = max(sum((READ, cell) in steps for steps in program) for cell in (0, 1))
        assert not expected or (min(expected) > 1 and readers > 1)
