"""Each transform's effect, what it must leave alone, and that results never change."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ptxopt import actions, transforms
from ptxopt.analysis.assumptions import Assumptions
from ptxopt.features import features
from ptxopt.parser import parse
from ptxopt.syntax import Instruction
from tests import corpus
from tests.fuzz import transforms as pairs

ALL = pairs.EVERYTHING
ALIGNED = Assumptions(aligned=16)
TEMPLATE = """.version 8.0 .target sm_80 .address_size 64
.entry k(.param .u64 py, .param .u64 pa, .param .u64 pb, .param .u32 pn, .param .u32 ps) DIRECTIVES {
    .reg .f32 %f<9>; .reg .u32 %r<5>; .reg .u64 %y, %a, %b, %d<3>; .reg .pred %p<2>;
    ld.param.u64 %y, [py]; ld.param.u64 %a, [pa]; ld.param.u64 %b, [pb]; ld.param.u32 %r0, [ps];
    BODY
}"""


def module_of(body, directives=""):
    return parse(TEMPLATE.replace("BODY", body).replace("DIRECTIVES", directives))


def after(body, *sequence, assumptions=ALL):
    """The body's instructions, after ptxas has accepted them."""
    module, _ = transforms.apply(module_of(body), sequence, assumptions)
    corpus.assemble(str(module))
    statements = module.kernels["k"].scope.statements()
    return [str(each) for each in statements if isinstance(each, Instruction) and "param" not in each.modifiers]


def counted(name, sequence, assumptions=ALL):
    (case,) = (case for case in corpus.nvcc_cases() if case.name == name)
    return features(transforms.apply(case.module, sequence, assumptions)[0].kernels[name])


LOADS = "ld.global.f32 %f1, [%a]; ld.global.f32 %f2, [%a+4];"


@pytest.mark.parametrize("name", actions.TRANSFORMS)
def test_changes_at_least_five_kernels(name):
    assert sum(not transforms.apply(case.module, [name], ALL)[1] for case in corpus.nvcc_cases()) >= 5


@pytest.mark.parametrize(
    ("name", "assumptions", "loads", "stores"),
    [
        ("tile", ALL, 32, 4),  # nvcc loads again after each store
        ("quad", ALL, 2, 1),
        ("quad", ALIGNED, 8, 4),
        ("quad", Assumptions(no_alias=True), 8, 4),
        ("quad", Assumptions(8, no_alias=True), 4, 2),
        ("quad_staged", ALIGNED, 2, 2),
        ("six", ALL, 3, 3),
        ("triple", ALL, 6, 3),
        ("off_by_one", ALL, 3, 3),
        ("unknown_offset", ALL, 4, 4),
        ("unknown_stride", ALL, 2, 2),
        ("byte_offset", ALL, 4, 1),
        ("chosen_pointer", ALL, 4, 1),
        ("odd_walk", ALL, 2, 1),
        ("even_walk", ALL, 1, 1),
        ("store_between", ALL, 3, 2),
        ("volatile_pair", ALL, 2, 2),
        ("pairs", ALL, 1, 1),  # though nvcc gives the two halves different types
    ],
)
def test_accesses_merge_just_where_it_is_proved(name, assumptions, loads, stores):
    merged = counted(name, ["vec_ld", "vec_st"], assumptions)
    assert merged["n_ld_global"] == loads
    assert merged["n_st_global"] == stores


@pytest.mark.parametrize(
    "between",
    [
        "st.global.f32 [%a+4], %f1;",
        "st.f32 [%d1], %f1;",
        "membar.gl;",
        "bar.sync 0;",
        "ld.volatile.global.f32 %f3, [%b];",
        "ld.acquire.gpu.global.f32 %f3, [%b];",
        "red.global.add.f32 [%b], %f3;",
        "mov.u32 %r1, %clock;",
        "pmevent 1;",
        "add.u64 %a, %a, %d1;",
        "skip:",
    ],
)
def test_nothing_merges_or_moves_across(between):
    body = f"ld.global.f32 %f1, [%a]; {between} ld.global.f32 %f2, [%a+4];"
    for name in ("vec_ld", "reorder_lf", "reorder_cp"):
        assert after(body, name)[-1] == "ld.global.f32 %f2, [%a+4];"


def test_a_narrow_index_that_may_wrap_is_not_taken_to_be_adjacent():
    def body(step):
        return f"""mov.u32 %r1, %tid.x; shl.b32 %r1, %r1, 1; add.s32 %r2, %r1, {step};
            mad.wide.s32 %d1, %r1, 4, %a; mad.wide.s32 %d2, %r2, 4, %a;
            ld.global.f32 %f1, [%d1]; ld.global.f32 %f2, [%d2+{4 - 4 * step}];"""

    assert "v2" in after(body(1), "vec_ld")[-1]
    assert "v2" not in "".join(after(body(2), "vec_ld"))


def test_a_64_bit_number_is_not_assumed_to_be_aligned():
    assert "v2" not in "".join(after("add.u64 %a, %a, %b;" + LOADS, "vec_ld"))


def test_a_pointer_that_is_chosen_by_arithmetic_may_be_either():
    body = "sub.u64 %d1, %a, %y; mul.lo.u64 %d1, %d1, %d2; add.u64 %d1, %d1, %y; st.global.u32 [%d1], 7;"
    assert after(body + "ld.global.f32 %f1, [%a];", "reorder_lf")[-1].startswith("ld")


def test_floats_and_integers_do_not_share_a_vector():
    assert len(after("st.global.f32 [%y], %f1; st.global.u32 [%y+4], %r1;", "vec_st")) == 2


@pytest.mark.parametrize("sequence", [["reorder_lf", "vec_ld"], ["vec_st", "vec_ld", "reorder_cp"]])
def test_the_lines_of_inlined_functions_stay_valid(sequence):
    assert corpus.assemble(str(transforms.apply(parse(corpus.nvcc(corpus.SOURCE, "-lineinfo")), sequence, ALL)[0]))


def test_guards_must_be_the_same():
    guarded = "@%p0 ld.global.f32 %f1, [%a]; {} @%p{} ld.global.f32 %f2, [%a+4];"
    assert after(guarded.format("", 0), "vec_ld") == ["@%p0 ld.global.v2.f32 {%f1, %f2}, [%a];"]
    assert len(after(guarded.format("", 1), "vec_ld")) == 2
    assert len(after(guarded.format("not.pred %p0, %p0;", 0), "vec_ld")) == 3


def test_split_ld_keeps_its_address_until_last():
    split = ["ld.global.u64 %d1, [%a+8];", "ld.global.u64 %a, [%a];"]
    assert after("ld.global.v2.u64 {%a, %d1}, [%a];", "split_ld") == split


@pytest.mark.parametrize("name", [*actions.GROUPS["load hint"], *actions.GROUPS["store hint"]])
def test_hints_go_on_plain_global_accesses_alone(name):
    kept = "ld.global.cg.f32 %f3, [%a]; ld.volatile.global.f32 %f3, [%a]; ld.f32 %f3, [%a]; st.global.cg.f32 [%y], %f1;"
    kept += "ld.global.L1::evict_last.f32 %f3, [%a]; st.release.gpu.global.f32 [%y], %f1;"
    load, read_only, store, *rest = after(
        "ld.global.f32 %f1, [%a]; ld.global.nc.f32 %f1, [%a]; st.global.f32 [%y], %f1;" + kept, name
    )
    hinted = [f".{name[-2:]}." in each for each in (load, read_only, store)]
    assert hinted == ([False, False, True] if name.startswith("st") else [True, name != "cache_cv", False])
    assert rest == after(kept)


@pytest.mark.parametrize("name", actions.GROUPS["budget"])
def test_a_register_budget_fits_the_block(name):
    budget = int(name.partition("_")[2])

    def result(directives, threads=None):
        module, _ = transforms.apply(module_of("", directives), [name], Assumptions(threads=threads))
        assert str(module).count(".maxnreg") <= 1
        return features(module.kernels["k"])["maxnreg"]

    assert result(".maxnreg 40") == result("", 256) == budget
    assert result(".maxntid 16, 32") == result("", 288) == (budget if budget <= 128 else 0)
    assert result(".reqntid 1024") == result("", 513) == (budget if budget <= 64 else 0)


@pytest.mark.parametrize("level", ["L1", "L2"])
def test_a_prefetch_goes_as_early_as_its_address_is_known(level):
    body = "add.u64 %d1, %a, 256; mov.f32 %f3, 0f00000000; ld.global.f32 %f1, [%d1]; ld.global.f32 %f2, [%d1+4];"
    assert after(body, f"prefetch_{level}") == [after(body)[0], f"prefetch.global.{level} [%d1];", *after(body)[1:]]


@pytest.mark.parametrize(
    ("name", "assumptions", "order"),
    [
        ("reorder_lf", ALL, "ld ld ld add st neg st"),
        ("reorder_lf", ALIGNED, "ld ld add st ld neg st"),
        ("reorder_sl", ALL, "ld ld add ld neg st st"),
        ("reorder_cp", ALL, "ld ld ld add neg st st"),
    ],
)
def test_reordering(name, assumptions, order):
    body = LOADS + "add.f32 %f3, %f1, %f2; st.global.f32 [%y], %f3;"
    body += "ld.global.f32 %f4, [%b]; neg.f32 %f5, %f4; st.global.f32 [%y+4], %f5;"
    assert " ".join(each.partition(".")[0] for each in after(body, name, assumptions=assumptions)) == order


def test_interleaving_spreads_the_loads():
    body = "start:" + "".join(f"ld.global.f32 %f{i}, [%a+{4 * i}];" for i in range(4)) + "neg.f32 %f8, %f8;" * 4
    assert [each[:2] for each in after(body, "reorder_il")] == ["ld", "ne"] * 4


@pytest.mark.parametrize("seed", range(0, 2000, 23))
def test_a_share_of_the_seeded_pairs(seed):
    assert pairs.objection(pairs.draw(corpus.nvcc_cases(), seed)) is None


def _accesses(kind):
    forms = {
        "ld": "{guard}ld.global.f32 %f{value}, [{base}+{offset}];",
        "st": "{guard}st.global.f32 [{base}+{offset}], %f{value};",
    }
    return st.builds(
        forms[kind].format,
        guard=st.sampled_from(["", "", "", "@%p0 "]),
        value=st.integers(1, 6),
        base=st.sampled_from(["%y", "%y", "%a", "%a", "%d1"]),
        offset=st.sampled_from(range(0, 32, 4)),
    )


_STEPS = st.one_of(
    *[_accesses("ld"), _accesses("st")] * 2,
    st.builds(
        "ld.global.f32 %f{0}, [%a+{2}]; ld.global.f32 %f{1}, [%a+{2}+4];".format,
        *[st.integers(1, 6)] * 2,
        st.sampled_from([0, 8]),
    ),
    st.builds("add.f32 %f{}, %f{}, %f{};".format, *[st.integers(1, 6)] * 3),
    st.builds(
        "add.u64 {}, {}, {};".format, st.just("%d1"), st.sampled_from(["%d1", "%y", "%a"]), st.sampled_from([4, 8, 16])
    ),
    st.sampled_from(
        [
            "ld.global.v2.f32 {%f2, %f1}, [%a+8];",
            "st.global.v2.f32 [%y+8], {%f3, %f4};",
            "st.global.f32 [%y+4], 0f40000000;",
            "setp.gt.f32 %p0, %f1, %f2;",
            "@%p0 add.u64 %d1, %d1, 4;",
            "mad.wide.u32 %d1, %r0, 4, %y;",
            "{ .reg .f32 %f1; neg.f32 %f1, %f2; add.f32 %f3, %f1, %f3; }",
            "{ .reg .u64 %d1; add.u64 %d1, %a, 4; ld.global.f32 %f5, [%d1]; }",
        ]
    ),
)


@settings(max_examples=80)
@given(
    st.lists(_STEPS, min_size=8, max_size=25), st.permutations(["vec_ld", "vec_st", "split_ld", "reorder"]), st.data()
)
def test_random_programs_that_reuse_registers_and_memory(steps, order, data):
    """One thread runs each twice, in a loop, and then stores all its registers."""
    start = "mov.u32 %r1, %tid.x; mov.u32 %r2, %ctaid.x; add.u32 %r1, %r1, %r2; setp.ne.u32 %p0, %r1, 0; @%p0 ret;"
    start += "mov.u64 %d1, %y;" + "".join(f"mov.f32 %f{i}, {i}.0;" for i in range(1, 7)) + "again:"
    end = "add.u32 %r1, %r1, 1; setp.lt.u32 %p1, %r1, 2; @%p1 bra again;"
    end += "".join(f"st.global.f32 [%y+{4096 + 4 * i}], %f{i};" for i in range(1, 7))
    text = (start + "".join(steps) + end).replace("+0+4", "+4").replace("+8+4", "+12")
    sequence = [data.draw(st.sampled_from(actions.GROUPS[group])) for group in order]
    assumptions = dataclasses.replace(ALL, no_alias=data.draw(st.booleans()))
    case, aliased = corpus.Case("k", "k", module_of(text), None), not assumptions.no_alias
    transformed, _ = transforms.apply(case.module, sequence, assumptions)
    corpus.assemble(str(transformed))
    assert case.emulate(transformed, aliased).tobytes() == case.emulate(None, aliased).tobytes()
