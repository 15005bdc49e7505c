"""8-bit floats, packed and video integer instructions, and vector atomics, against ml_dtypes and NumPy."""

import ml_dtypes
import numpy as np
import pytest

from tests.support.ptx import run

FLOAT8 = pytest.mark.parametrize(("pair", "dtype"), [("e4m3x2", "float8_e4m3fn"), ("e5m2x2", "float8_e5m2")])
EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16)


def computed(instructions, *columns):
    """A row for each instruction, of what it leaves in %r0 or %h0. %r1, %r2 and %r3 have the columns' bits."""
    given = np.zeros((len(columns[0]), 4), np.uint32)
    for at, column in enumerate(columns):
        given[:, at] = column.view(np.uint32)
    found = np.zeros((len(instructions), len(given)), np.uint32)
    body = """mov.u32 %r0, %ctaid.x; mad.lo.u32 %t, %r0, 64, %t; mad.wide.u32 %d0, %t, 16, %p0;
        mad.wide.u32 %d1, %t, 4, %p1; ld.global.v4.u32 {%r1, %r2, %r3, %r4}, [%d0]; cvt.u16.u32 %h1, %r1;"""
    for at, each in enumerate(instructions):
        body += f"{each}; {'cvt.u32.u16 %r0, %h0;' * ('%h0' in each)} st.global.u32 [%d1+{4 * at * len(given)}], %r0;"
    run(body, given, found, blocks=len(given) // 64)
    return found


def same(found, expected):
    """Bit for bit, but any NaN stands for any other."""
    is_nan, bits = np.isnan(expected.astype(np.float32)), f"u{expected.itemsize}"
    return (np.isnan(found.astype(np.float32)) == is_nan).all() and (found.view(bits) == expected.view(bits))[
        ~is_nan
    ].all()


def nearest_finite(values, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.clip(values.astype(np.float32), -largest, largest).astype(dtype)


def rectified(values):
    return np.where(values <= 0, 0, values).astype(values.dtype)


@FLOAT8
@np.errstate(invalid="ignore")
def test_every_pair_of_8_bit_floats_widens(pair, dtype):
    pairs = np.arange(2**16, dtype=np.uint16)
    found = computed([f"cvt.rn{relu}.f16x2.{pair} %r0, %h1" for relu in ("", ".relu")], pairs.astype(np.uint32))
    expected = pairs.view(dtype).astype(np.float16)
    assert same(found[0].view(np.float16), expected)
    assert same(found[1].view(np.float16), rectified(expected))


@FLOAT8
@np.errstate(invalid="ignore")
def test_every_half_and_its_neighbouring_floats_narrow(pair, dtype):
    """Every tie between two 8-bit floats is a half."""
    forms = [f"cvt.rn.satfinite{relu}.{pair}.f16x2 %h0, %r1" for relu in ("", ".relu")]
    plain, relu = computed(forms, EVERY_HALF.view(np.uint32)).astype(np.uint16).view(dtype)
    assert same(plain, nearest_finite(EVERY_HALF, dtype))
    assert same(relu, nearest_finite(rectified(EVERY_HALF), dtype))

    exact, anything = EVERY_HALF.astype(np.float32), np.random.default_rng(0).integers(2**32, size=2**16, dtype="u4")
    low = np.concatenate([exact, np.nextafter(exact, np.float32("inf"))])
    high = np.concatenate([anything.view(np.float32), np.nextafter(exact, np.float32("-inf"))])
    (found,) = computed([f"cvt.rn.satfinite.{pair}.f32 %h0, %r1, %r2"], high, low)
    assert same(found.astype(np.uint16).view(dtype), nearest_finite(np.stack([low, high], 1).ravel(), dtype))


def words():
    """Three columns, with many equal and extreme bytes."""
    choices = np.array([0, 1, 2, 0x7F, 0x80, 0x81, 0xFE, 0xFF, 37, 200], np.uint8)
    return np.random.default_rng(1).choice(choices, (3, 4096)).view(np.uint32)


def lanes(column, dtype):
    return column.view(dtype).astype(np.int64).reshape(len(column), -1)


def check(expected_by_instruction):
    """Each answer has a column for each lane."""
    for (instruction, expected), found in zip(
        expected_by_instruction.items(), computed(list(expected_by_instruction), *words()), strict=True
    ):
        assert (np.ascontiguousarray(expected).astype(f"u{4 // expected.shape[1]}").view("u4")[:, 0] == found).all(), (
            instruction
        )


def test_simd_video_and_packed_integers():
    answers = {}
    for count, width in ((4, 1), (2, 2)):
        for sign, dtype in (("s", f"i{width}"), ("u", f"u{width}")):
            a, b, _ = (lanes(column, dtype) for column in words())
            c, limits, types = lanes(words()[2], "u4"), np.iinfo(dtype), f".{sign}32" * 3
            mean = np.sign(a + b) * np.ceil(abs(a + b) / 2).astype(int)
            results = {"add": a + b, "sub": a - b, "avrg": mean, "absdiff": abs(a - b)}
            for name, exact in (results | {"min": np.minimum(a, b), "max": np.maximum(a, b)}).items():
                answers[f"v{name}{count}{types} %r0, %r1, %r2, %r3"] = exact
                answers[f"v{name}{count}{types}.sat %r0, %r1, %r2, %r3"] = exact.clip(limits.min, limits.max)
                answers[f"v{name}{count}{types}.add %r0, %r1, %r2, %r3"] = c + exact.sum(1, keepdims=True)
                if count == 2 and name in ("add", "min", "max"):
                    answers[f"{name}.{sign}16x2 %r0, %r1, %r2"] = exact
            for name, truth in {"eq": a == b, "ne": a != b, "lt": a < b, "ge": a >= b}.items():
                answers[f"vset{count}{types[4:]}.{name} %r0, %r1, %r2, %r3"] = truth
    a, b, c = (lanes(column, "u1") for column in words())
    picked = np.stack([b[:, 3] - a[:, 0], c[:, 1], a[:, 1] - b[:, 1], c[:, 3]], 1)
    answers["vsub4.u32.u32.u32 %r0.b20, %r1.b0127, %r2.b4560, %r3"] = picked
    answers["max.s16x2.relu %r0, %r1, %r2"] = np.maximum(*(lanes(column, "i2") for column in words()[:2])).clip(0)
    check(answers)


def test_scalar_video_and_dot_products():
    (a, b, c), (sa, sb, sc) = ([lanes(column, dtype) for column in words()] for dtype in ("u4", "i4"))
    a8, b8, a16, c16 = (lanes(words()[at], dtype) for at, dtype in ((0, "u1"), (1, "i1"), (0, "i2"), (2, "u2")))
    check(
        {
            "vadd.s32.s32.s32.sat %r0, %r1, %r2": (sa + sb).clip(-(2**31), 2**31 - 1),
            "vsub.u32.u32.u32.sat %r0, %r1, %r2": (a - b).clip(0),
            "vabsdiff.s32.u32.s32.add %r0, %r1.b2, %r2.b1, %r3": abs(a8[:, 2:3] - b8[:, 1:2]) + sc,
            "vmin.s32.s32.s32.max %r0, %r1, %r2, %r3": np.maximum(np.minimum(sa, sb), sc),
            "vadd.u32.s32.s32.sat %r0.h1, %r1.h0, %r2.b3, %r3": np.stack(
                [c16[:, 0], (a16[:, 0] + b8[:, 3]).clip(0)], 1
            ),
            "vset.u32.s32.gt.add %r0, %r1, %r2, %r3": (a > sb) + c,
            "vshl.u32.u32.u32.wrap %r0, %r1, %r2": a << (b & 31),
            "vshr.s32.s32.u32.clamp %r0, %r1, %r2.b0": sa >> (b & 255).clip(0, 32),
            "cvt.pack.sat.s16.s32 %r0, %r1, %r2": np.hstack([sb, sa]).clip(-(2**15), 2**15 - 1),
            "cvt.pack.sat.u8.s32.b32 %r0, %r1, %r2, %r3": c << 16 | sa.clip(0, 255) << 8 | sb.clip(0, 255),
            "dp4a.u32.s32 %r0, %r1, %r2, %r3": (a8 * b8).sum(1, keepdims=True) + sc,
            "dp2a.hi.s32.s32 %r0, %r1, %r2, %r3": (a16 * b8[:, 2:]).sum(1, keepdims=True) + sc,
        }
    )


def test_a_warp_transposes_a_matrix():
    matrices = np.arange(128, dtype=np.uint16).reshape(2, 8, 8)
    (found,) = computed(["movmatrix.sync.aligned.m8n8.trans.b16 %r0, %r1"], matrices.ravel().view(np.uint32))
    assert (found.view(np.uint16).reshape(2, 8, 8) == matrices.transpose(0, 2, 1)).all()


def test_vector_atomics():
    sums, halves, found = np.zeros(4, np.float32), np.full(4, 9, np.float16), np.zeros((64, 4), np.float32)
    body = """.reg .f32 %f<5>; cvt.rn.f32.u32 %f4, %t; mad.wide.u32 %d0, %t, 16, %p2;
        mov.f32 %f0, 1.0; mov.f32 %f1, 2.0; mov.f32 %f2, -1.0;
        atom.global.add.v4.f32 {%f0, %f1, %f2, %f3}, [%p0], {%f0, %f1, %f2, %f4};
        st.global.v4.f32 [%d0], {%f0, %f1, %f2, %f3};
        cvt.rn.f16x2.f32 %r0, %f4, %f2; cvt.rn.f16x2.f32 %r1, %f2, %f1;
        red.global.max.noftz.v2.f16x2 [%p1], {%r0, %r1};"""
    run(body, sums, halves, found)
    assert (sums.tolist(), halves.tolist()) == ([64, 128, -64, 63 * 32], [9, 63, 126, 9])
    assert (np.sort(found[:, 0]) == np.arange(64)).all()
    assert (found[:, :3] == found[:, :1] * [1, 2, -1]).all()


def test_pairs_of_floats_and_the_extremes_of_sm_100():
    given = np.random.default_rng(0).uniform(-1, 1, (64, 4)).astype(np.float32)
    found, (a, b, c, d) = np.zeros_like(given), given.T
    body = """mad.wide.u32 %d0, %t, 16, %p0; ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%d0];
        mov.b64 %d1, {%r0, %r1}; mov.b64 %d2, {%r2, %r3}; mul.rn.f32x2 %d3, %d1, %d2; fma.rn.f32x2 %d3, %d3, %d1, %d2;
        max.abs.f32 %r4, %r0, %r1, %r2; redux.sync.min.f32 %r5, %r3, -1;
        mad.wide.u32 %d0, %t, 16, %p1; st.global.b64 [%d0], %d3; st.global.v2.b32 [%d0+8], {%r4, %r5};"""
    run(body, given, found, target="sm_100a")
    pairs = [(x * y).astype(float) * x + y for x, y in ((a, c), (b, d))]
    expected = np.stack([*pairs, abs(given[:, :3]).max(1), d.reshape(2, 32).min(1).repeat(32)], 1)
    assert same(found, expected.astype(np.float32))
