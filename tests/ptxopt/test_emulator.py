"""The emulator against NumPy and Python's integers, and its checks and counts against worked examples."""

import os
import subprocess
import sys

import numpy as np
import pytest

from farm.workers.arrays import dtype_of
from ptxopt.emulator.errors import KernelFaultError, UnsupportedError
from tests import corpus
from tests.support.ptx import launcher, run


@pytest.mark.parametrize("name", corpus.answers.ANSWERS)
def test_agrees_with_numpy(name):
    (case,) = (case for case in corpus.nvcc_cases() if case.name == name)
    assert case.agrees(case.emulate())
    assert not case.agrees(corpus.inputs()[0].view(case.view))


@pytest.mark.parametrize("name", ["calls", "halves", "warp_scan", "histogram", "local_array"])
def test_agrees_with_numpy_on_debug_builds(name):
    (case,) = (case for case in corpus.nvcc_cases("-G") if case.name == name)
    assert case.agrees(case.emulate())


def elementwise(instruction, result_dtype, *sources):
    """One instruction on one element of each source for each thread."""
    arrays = [np.zeros(len(sources[0]), dtype_of(result_dtype)), *sources]
    registers = [f"%{ {2: 'h', 4: 'r', 8: 'd'}[array.itemsize] }{at + 1}" for at, array in enumerate(arrays)]
    steps = [f"mad.wide.u32 %p{at}, %t, {array.itemsize}, %p{at};" for at, array in enumerate(arrays)]
    steps += [f"ld.global.b{8 * arrays[at].itemsize} {registers[at]}, [%p{at}];" for at in range(1, len(arrays))]
    steps += [f"{instruction} {', '.join(registers)}; st.global.b{8 * arrays[0].itemsize} [%p0], {registers[0]};"]
    run(" ".join(steps), *arrays, threads=len(sources[0]))
    return arrays[0]


def _quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.mark.parametrize(
    ("instruction", "result", "sources", "answer"),
    [
        ("add.sat.s32", "int32", "int32 int32", lambda a, b: min(max(a + b, -(2**31)), 2**31 - 1)),
        ("mul.hi.s64", "int64", "int64 int64", lambda a, b: a * b >> 64),
        ("mul.hi.u16", "uint16", "uint16 uint16", lambda a, b: a * b >> 16),
        ("mad.wide.s32", "int64", "int32 int32 int64", lambda a, b, c: a * b + c),
        ("mul24.lo.u32", "uint32", "uint32 uint32", lambda a, b: a % 2**24 * (b % 2**24)),
        ("div.s64", "int64", "int64 int64", lambda a, b: _quotient(a, b) if b else -1),
        ("rem.s32", "int32", "int32 int32", lambda a, b: a - b * _quotient(a, b) if b else -1),
        ("shr.s16", "int16", "int16 uint32", lambda a, b: a >> min(b, 99)),
        ("shl.b64", "uint64", "uint64 uint32", lambda a, b: a << min(b, 99)),
        ("shf.r.clamp.b32", "uint32", "uint32 uint32 uint32", lambda a, b, c: (b << 32 | a) >> min(c, 32)),
        ("bfind.u64", "int32", "uint64", lambda a: a.bit_length() - 1),
        ("bfe.u32", "uint32", "uint32 uint32 uint32", lambda a, b, c: a >> b % 256 & (1 << c % 256) - 1),
        ("min.u32", "uint32", "uint32 uint32", min),
        ("sad.s32", "int32", "int32 int32 int32", lambda a, b, c: c + abs(a - b)),
        ("cvt.sat.u16.s32", "uint16", "int32", lambda a: min(max(a, 0), 65535)),
        ("cvt.s64.s16", "int64", "int16", lambda a: a),
        ("set.le.u32.s32", "int32", "int32 int32", lambda a, b: -(a <= b)),
        (
            "dp4a.u32.s32",
            "int32",
            "uint32 int32 int32",
            lambda a, b, c: c + sum((a >> at & 255) * (((b >> at & 255) ^ 128) - 128) for at in (0, 8, 16, 24)),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value else "",
)
def test_integers(instruction, result, sources, answer):
    generator, arrays = np.random.default_rng(0), []
    for dtype in sources.split():
        limits = np.iinfo(dtype)
        edges = np.array([0, 1, 5, 16, 31, 32, 33, 64, limits.max, limits.min, limits.min and -1], dtype)
        arrays.append(
            np.concatenate([generator.choice(edges, 400), generator.integers(limits.min, limits.max, 200, dtype)])
        )
    expected = [
        answer(*values) % 2 ** np.iinfo(result).bits for values in zip(*(a.tolist() for a in arrays), strict=True)
    ]
    assert elementwise(instruction, result, *arrays).view(f"u{np.dtype(result).itemsize}").tolist() == expected


def _directed(exact, toward):
    nearest = exact.astype(np.float32)
    overshot = nearest < exact if toward > 0 else nearest > exact
    return np.where(overshot, np.nextafter(nearest, np.float32(toward)), nearest)


@pytest.mark.parametrize(
    ("instruction", "result", "sources", "answer"),
    [
        ("mul.rp.f32", "float32", "float32 float32", lambda a, b: _directed(a * b, np.inf)),
        ("mul.rm.f32", "float32", "float32 float32", lambda a, b: _directed(a * b, -np.inf)),
        ("div.rn.f64", "float64", "float64 float64", np.divide),
        ("sqrt.rn.f32", "float32", "float32", np.sqrt),
        ("add.sat.f32", "float32", "float32 float32", lambda a, b: np.nan_to_num(np.clip(a + b, 0, 1))),
        ("neg.ftz.f32", "float32", "float32", lambda a: -np.where(abs(a) < 2.0**-126, 0, a)),
        ("max.f32", "float32", "float32 float32", np.fmax),
        ("min.NaN.f32", "float32", "float32 float32", np.minimum),
        ("fma.rn.f16", "float16", "float16 float16 float16", lambda a, b, c: a * b + c),
        ("sub.f16", "float16", "float16 float16", np.subtract),
        ("mul.bf16", "bfloat16", "bfloat16 bfloat16", np.multiply),
        ("cvt.rn.f16.f64", "float16", "float64", lambda a: a),
        ("cvt.rn.bf16.f32", "bfloat16", "float32", lambda a: a),
        ("cvt.rm.f32.f64", "float32", "float64", lambda a: _directed(a, -np.inf)),
        ("cvt.f32.f16", "float32", "float16", lambda a: a),
        ("cvt.rni.s32.f32", "int32", "float32", lambda a: np.clip(np.nan_to_num(np.rint(a)), -(2**31), 2**31 - 1)),
        ("set.ltu.f32.f32", "float32", "float32 float32", lambda a, b: ~(a >= b)),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value else "",
)
def test_floats(instruction, result, sources, answer):
    generator = np.random.default_rng(0)
    edges = [0, 1, 2.5, -3.5, 65520, 3e-8, 6e-5, 1e-40, 3e38, np.inf, -np.inf, np.nan]

    def drawn():
        return np.concatenate(
            [generator.choice(edges, 300), generator.normal(size=700) * 10.0 ** generator.integers(-8, 6, 700)]
        )

    with np.errstate(all="ignore"):
        arrays = [drawn().astype(dtype_of(dtype)) for dtype in sources.split()]
        expected = answer(*(array.astype(np.float64) for array in arrays)).astype(dtype_of(result))
        np.testing.assert_array_equal(elementwise(instruction, result, *arrays).astype(float), expected.astype(float))


def test_carries():
    words = np.array([2**32 - 1, 5, 1, 7, 0, 0], np.uint32)
    body = """ld.global.v4.u32 {%r1, %r2, %r3, %r4}, [%p0]; add.cc.u32 %r0, %r1, %r3; addc.u32 %r5, %r2, %r4;
        st.global.v2.u32 [%p0+16], {%r0, %r5}; sub.cc.u32 %r0, %r3, %r1; subc.u32 %r5, %r4, %r2;
        st.global.v2.u32 [%p0], {%r0, %r5};"""
    a, b, _ = words.view(np.uint64).tolist()
    run(body, words, threads=1)
    assert words.view(np.uint64).tolist() == [b - a, b, a + b]


OWN = "mov.u32 %r0, s; mad.lo.u32 %r1, %t, 4, %r0; xor.b32 %r2, %t, DISTANCE; mad.lo.u32 %r2, %r2, 4, %r0;"
LOCKED = """st.shared.u32 [s], 0; bar.sync 0; lock: atom.shared.cas.b32 %r3, [s], 0, 1; setp.ne.u32 %q0, %r3, 0;
    @%q0 bra lock; membar.cta; st.shared.u32 [s+4], %t; membar.cta; atom.shared.exch.b32 %r3, [s], 0;"""
WRITE, READ = "st.shared.u32 [%r1], %t;\n", "ld.shared.u32 %r3, [%r2];\n"


@pytest.mark.parametrize(
    ("distance", "body", "fault"),
    [
        (32, WRITE + "bar.sync 0;" + READ, None),
        (1, WRITE + "bar.warp.sync -1;" + READ, None),
        (32, WRITE + "bar.sync 1, 64;" + READ, None),
        (0, WRITE + READ + WRITE, None),
        (0, "st.shared.u32 [s], 7;" + "ld.shared.u32 %r3, [s];", None),
        (0, "add.u32 %r1, %r0, %t; st.shared.u8 [%r1], %t; ld.shared.u8 %r3, [%r1];", None),
        (0, WRITE + "setp.ge.u32 %q0, %t, 40; @%q0 ret; bar.sync 0;" + READ, None),
        (
            0,
            "st.shared.u32 [s], %t;",
            r"line 2, thread \(1,0,0\).*race: it writes byte \d+, which thread \(0,0,0\) wrote",
        ),
        (
            32,
            WRITE + "bar.warp.sync -1;" + READ,
            r"line 3, thread \(0,0,0\).*race: it reads.*\(32,0,0\) wrote on line 2",
        ),
        (32, WRITE + "bar.sync 0;" + READ + "st.shared.u32 [%r1], 99;", "race"),
        (
            0,
            WRITE + "bar.sync 0; ld.shared.u32 %r3, [s]; setp.eq.u32 %q0, %t, 63; @%q0 st.shared.u32 [s], 9;",
            "read on line 3",
        ),
        (0, WRITE + "bar.sync 0; red.shared.add.u32 [s], 1; ld.shared.u32 %r3, [s];", "race"),
        (64, WRITE + "bar.sync 0;" + READ, "line 3.*never written"),
        (0, "st.shared.u16 [%r1], 1; ld.shared.u32 %r3, [%r1];", "never written"),
        (0, 'st.shared.u32 [s], 1; .pragma "used_bytes_mask 15"; ld.shared.v2.u32 {%r3, %r4}, [s];', None),
        (0, 'st.shared.u32 [s], 1; .pragma "used_bytes_mask 240"; ld.shared.v2.u32 {%r3, %r4}, [s];', "never written"),
        (0, WRITE + "bar.sync 0; ld.shared.u32 %r3, [s]; atom.shared.cas.b32 %r4, [s], %r3, %t;", None),
        (0, LOCKED, None),
        (0, LOCKED.replace("membar.cta;", ""), "race"),
        (0, "st.shared.u32 [s+8192], 1;", "out of bounds"),
        (0, "ld.global.u32 %r3, [%p0+-4];", "out of bounds, at offset -4 of y"),
        (0, "ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%p0+8];", "16 bytes at a misaligned address"),
        (0, "mov.u64 %d0, 0; st.u32 [%d0], 1;", "in no allocation"),
        (0, "shr.u32 %r3, %t, 5; bar.sync %r3;", r"deadlocked barrier.*thread"),
        (0, "bar.sync 0, 128;", "deadlocked barrier"),
        (0, "setp.lt.u32 %q0, %t, 8; @%q0 bar.warp.sync -1;\nbar.sync 0;", "line 2.*deadlocked.*waits on line 3"),
        (0, "setp.lt.u32 %q0, %t, 8; @%q0 bar.sync 0;\n@!%q0 bar.sync 0;", "deadlocked barrier: other threads"),
        (0, "bar.warp.sync 0xffff;", r"thread \(16,0,0\).*not in the member mask"),
    ],
)
def test_checks(distance, body, fault):
    arguments = (OWN.replace("DISTANCE", str(distance)) + body, np.zeros(16, np.uint32))
    if fault is None:
        assert run(*arguments).blocks_run == 1
    else:
        with pytest.raises(KernelFaultError, match=fault):
            run(*arguments)


def test_a_thread_that_spins_lets_the_others_run():
    flag = np.zeros(1, np.uint32)
    body = """setp.eq.u32 %q0, %t, 63; @%q0 st.volatile.global.u32 [%p0], 1;
        wait: ld.volatile.global.u32 %r0, [%p0]; setp.eq.u32 %q1, %r0, 0; @%q1 bra wait; red.global.add.u32 [%p0], 1;"""
    run(body, flag)
    assert flag[0] == 65


@pytest.mark.parametrize(
    "instruction", ["tex.1d.v4.f32.s32 {a, b, c, d}, [t, {x}];", "add.novel.s32 %r0, %r0, 1;", "mov.u32 %r0, %pm0;"]
)
def test_what_it_lacks_is_an_error_only_where_it_is_reached(instruction):
    launch = launcher(
        f""".version 8.0 .target sm_80 .address_size 64 .entry k() {{ .reg .b32 %r0; .reg .pred %q;
        mov.u32 %r0, %tid.x; setp.eq.u32 %q, %r0, 40;
        @%q {instruction} }}""",
        "k",
    )
    assert launch(1, 40).blocks_run == 1
    with pytest.raises(UnsupportedError, match=r"PTX line 3: .*the emulator lacks"):
        launch(1, 41)


@pytest.mark.parametrize(
    ("stride", "form", "sectors", "conflicts"),
    [(4, "u32 %r3", 4, 0), (0, "u32 %r3", 1, 0), (8, "u32 %r3", 8, 1), (128, "u32 %r3", 32, 31),
     (132, "u32 %r3", 32, 0), (16, "v4.u32 {%r2, %r3, %r4, %r5}", 16, 0),
     (32, "v4.u32 {%r2, %r3, %r4, %r5}", 32, 4)],
)  # fmt: skip
def test_counts_sectors_and_bank_conflicts(stride, form, sectors, conflicts):
    kind, values = form.split(" ", 1)
    body = f"mad.wide.u32 %p0, %t, {stride}, %p0; ld.global.{form}, [%p0]; mov.u32 %r0, s;"
    body += f"mad.lo.u32 %r0, %t, {stride}, %r0; st.shared.{kind} [%r0], {values};"
    totals = run(body, np.zeros(2048, np.uint32), threads=32, blocks=3).totals
    assert (totals["load_sectors"], totals.get("bank_conflicts", 0)) == (3 * sectors, 3 * conflicts)
    assert totals["memory_instructions"] == 3 * 2


def test_sampled_counts_are_scaled_to_the_whole_launch():
    body = "mov.u32 %r0, %ctaid.x; setp.eq.u32 %q0, %r0, 99; @%q0 ret; ld.global.u32 %r1, [%p0];"
    whole, sampled = (run(body, np.zeros(1, np.uint32), blocks=100, budget=budget) for budget in (None, 1))
    assert (whole.blocks_run, sampled.blocks_run) == (100, 3)
    assert sampled.totals == whole.totals


def test_the_runtime_is_built_once_and_again_if_its_copy_is_damaged(tmp_path):
    def load():
        command = [sys.executable, "-c", "from ptxopt.emulator import native; native.runtime()"]
        subprocess.run(command, env=os.environ | {"FARM_CACHE": str(tmp_path)}, check=True)
        (kept,) = (tmp_path / "builds").iterdir()
        return kept, kept.stat()

    kept, first = load()
    assert load()[1].st_ino == first.st_ino
    kept.write_bytes(kept.read_bytes()[:5000])
    assert load()[1].st_size == first.st_size
