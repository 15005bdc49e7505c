"""No transform makes code that ptxas refuses, or that could hang."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ptxopt import actions, transforms
from ptxopt.analysis.assumptions import Assumptions
from ptxopt.parser import parse
from tests import corpus
from tests.support.project import ROOT

ALL = Assumptions(32, no_alias=True)
BUDGETS = actions.GROUPS["budget"]
COPY = "ld.global.f32 %f1, [%a+16]; ld.global.f32 %f2, [%a+20]; st.global.f32 [%a+64], %f1;"


def module_of(body, target="sm_90a", version="8.8", directives="", functions=""):
    return parse(
        f""".version {version} .target {target} .address_size 64 {functions}
        .entry k(.param .u64 pa) {directives} {{ .reg .b16 %h<32>; .reg .f16 %e<32>; .reg .b32 %r<129>;
        .reg .s32 %i<32>; .reg .f32 %f<129>; .reg .b64 %a, %d<32>; .reg .f64 %g<32>; .reg .pred %p;
        ld.param.u64 %a, [pa]; {body} }}"""
    )


def offered(module, entry="k"):
    return transforms.applicable(module, entry, ALL)


def vector(prefix, count, first=0):
    return "{" + ", ".join(f"%{prefix}{first + at}" for at in range(count)) + "}"


def kept(prefix, count, kind="b32"):
    return "".join(f"st.volatile.global.{kind} [%a+{8 * at}], %{prefix}{at};" for at in range(count))


SHARING = "setmaxnreg.inc.sync.aligned.u32 224;"


@pytest.mark.parametrize(
    "parts",
    [
        {"body": SHARING, "directives": ".reqntid 256 .maxnreg 128"},
        {"body": SHARING, "directives": ".maxntid 256 .minnctapersm 2"},
        {"body": SHARING},  # ptxas ignores the instruction until there is a budget
        {"body": "call f;", "functions": f".func g() {{ {SHARING} }} .func f() {{ call g; }}"},
        {"body": "call linked_later;", "functions": ".extern .func linked_later();"},
    ],
)
def test_no_budget_where_the_registers_are_spoken_for(parts):
    names = offered(module_of(**parts | {"body": parts["body"] + COPY}))
    assert "vec_ld" in names
    assert set(names).isdisjoint(BUDGETS)


def _wgmma(columns):
    product = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.f16.f16 {vector('f', columns // 2)}, %a, %a"
    wait = "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
    return f"wgmma.fence.sync.aligned; {product}, 1, 1, 1, 0, 0; {wait}" + kept("f", columns // 2)


_DOUBLES = ", ".join([vector("g", 4), vector("g", 4, 4), vector("g", 2, 8), vector("g", 4)])


@pytest.mark.parametrize(
    ("body", "target", "least"),
    [
        *[(_wgmma(columns), "sm_90a", least) for columns, least in [(16, 64), (64, 64), (80, 128), (208, 255)]],
        (f"mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {_DOUBLES};" + kept("g", 4, "f64"), "sm_90", 64),
        (f"tcgen05.ld.sync.aligned.32x32b.x64.b32 {vector('r', 64)}, [%r99];" + kept("r", 64), "sm_100a", 128),
    ],
    ids=lambda value: str(value)[:8],
)
def test_a_budget_holds_the_widest_instruction(body, target, least):
    module = module_of(body, target)
    assert next(name for name in offered(module) if name in BUDGETS) == f"maxnreg_{least}"
    text = str(transforms.apply(module, [f"maxnreg_{least}"], ALL)[0])
    corpus.assemble(text, target)
    with pytest.raises(ValueError, match="register"):
        corpus.assemble(text.replace(f".maxnreg {least}", f".maxnreg {(least + 1) // 2}"), target)


@pytest.mark.parametrize(
    ("read", "waits"),
    [
        ("ld.volatile.global.u32 %r1, [%a];", True),
        ("ld.acquire.gpu.u32 %r1, [%a];", True),
        ("ld.global.cv.u32 %r1, [%a];", True),
        ("membar.gl; ld.global.u32 %r1, [%a];", True),
        ("atom.global.add.u32 %r1, [%a], 0;", True),
        ("mov.u32 %r2, 0; atom.global.add.u32 %r1, [%a], %r2;", True),
        ("atom.global.cas.b32 %r1, [%a], %r2, %r2;", True),
        ("call (%r1), peek, (%a);", True),
        ("atom.global.add.u32 %r1, [%a], 1;", False),
        ("add.u32 %r2, %r1, 5; atom.global.cas.b32 %r1, [%a], %r1, %r2;", False),
        ("atom.global.max.u32 %r2, [%a], %r1;", False),
        ("ld.volatile.shared.u32 %r1, [%r2];", False),
        ("add.u64 %d1, %d1, 4; ld.global.cg.u32 %r1, [%d1];", False),
    ],
)
def test_a_kernel_that_waits_for_other_blocks_is_left_alone(read, waits):
    peek = ".func (.reg .b32 %v) peek(.reg .b64 %at) { ld.relaxed.gpu.u32 %v, [%at]; }"
    looping = module_of(f"again: {read} setp.eq.u32 %p, %r1, 0; @%p bra again; {COPY}", functions=peek)
    corpus.assemble(str(looping), "sm_90a")
    assert (offered(looping) == ()) == waits
    assert offered(module_of(read + COPY, functions=peek))


@pytest.mark.parametrize("flags", [(), ("-G",)])
def test_nvccs_waiting_loops_are_found(flags):
    module = parse(corpus.nvcc(ROOT / "tests/kernels/races.cu", *flags))
    assert not any(offered(module, name) for name in ("chained_sum", "volatile_chained_sum", "locked_sum"))
    assert all(offered(module, name) for name in ("atomic_sum", "after_a_barrier"))


def test_a_load_that_keeps_out_of_l1_is_not_prefetched_into_it():
    assert {"prefetch_L1", "prefetch_L2"} & set(offered(module_of("ld.global.cg.f32 %f1, [%a];"))) == {"prefetch_L2"}


@pytest.mark.parametrize(
    ("body", "target", "version"),
    [
        (COPY, "sm_13", "2.3"),
        (COPY, "sm_20", "2.3"),
        ("ld.global.v2.u32 {%f1, %r1}, [%a]; ld.global.v2.f32 {%r2, %i1}, [%a];", "sm_75", "8.0"),
        ("ld.global.v2.u8 {%e1, %h1}, [%a];", "sm_75", "8.0"),
    ],
)
def test_old_targets_and_loosely_typed_vectors(body, target, version):
    module = module_of(body, target, version)
    for name in offered(module):
        corpus.assemble(str(transforms.apply(module, [name], ALL)[0]))


@st.composite
def _adjacent_accesses(draw):
    kind, prefixes = draw(st.sampled_from([("u8", "hr"), ("b16", "he"), ("f32", "fr"), ("s32", "ir"), ("b64", "dg")]))
    stores, lanes = draw(st.booleans()), draw(st.sampled_from([1, 1, 2, 4, 8 if kind.endswith("32") else 1]))
    hints = ["", "", ".L1::evict_last", ".L1::no_allocate", ".L2::evict_first", ".L2::cache_hint", ".cg"]
    hint = draw(st.sampled_from(hints if stores else [*hints, ".nc", ".nc.L2::128B", ".lu"]))
    text = ""
    for at in range(draw(st.integers(1, 4))):
        prefix = draw(st.sampled_from(prefixes))
        data = vector(prefix, lanes, at * lanes) if lanes > 1 else f"%{prefix}{at}"
        operands = [data, f"[%a+{at * lanes * int(kind[1:]) // 8}]"][:: -1 if stores else 1]
        mnemonic = f"{'st' if stores else 'ld'}.global{hint}{f'.v{lanes}' * (lanes > 1)}.{kind}"
        text += f"{mnemonic} {', '.join(operands + ['%d31'] * hint.endswith('hint'))};"
    return text


@settings(max_examples=60)
@given(_adjacent_accesses(), st.permutations(list(actions.GROUPS)), st.data())
def test_what_assembled_before_still_does(body, groups, data):
    module = module_of(body, "sm_100")
    try:
        corpus.assemble(str(module), "sm_100")
    except ValueError:
        assume(False)
    sequence = [data.draw(st.sampled_from(actions.GROUPS[group])) for group in groups]
    corpus.assemble(str(transforms.apply(module, sequence, ALL)[0]), "sm_100")
