import contextlib
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ptxopt import transforms
from ptxopt.analysis.assumptions import Assumptions
from ptxopt.features import features
from ptxopt.parser import MAX_BYTES, parse
from ptxopt.syntax import Address, Group, Instruction, Literal, Name, PtxError
from tests import corpus
from tests.support import tools
from tests.support.project import KERNELS

HEAD = ".version 8.0\n.target sm_80\n.address_size 64\n"
ODDITIES = (KERNELS / "oddities.ptx").read_text()


def code(ptx, arch="sm_80"):
    """Without the relocations, which number debug labels as they happen to be spelt."""
    return [section for section in corpus.assemble(ptx, arch) if not section[0].startswith(".rel")]


def assert_round_trip(ptx):
    module = parse(ptx)
    assert parse(str(module)) == module
    assert code(str(module)) == code(ptx)


@pytest.mark.parametrize("flags", [(), ("-G",), ("-lineinfo", "--use_fast_math")], ids=["plain", "debug", "lineinfo"])
def test_printing_nvccs_ptx_gives_the_same_machine_code(flags):
    assert_round_trip(corpus.nvcc(corpus.SOURCE, *flags))


def test_printing_clangs_ptx_gives_the_same_machine_code():
    tools.require("clang")
    source = """
        __attribute__((device, noinline)) float half(float x) { return x / 2; }
        __attribute__((device)) float table[2] = {1, 2};
        __attribute__((global)) void k(float *y, int n) { for (int i = 0; i < n; i++) y[i] = half(table[i & 1]); }"""
    flags = "-x cuda --cuda-device-only --cuda-gpu-arch=sm_80 -nocudainc -nocudalib --cuda-path=/absent -O2 -S -o - -"
    features = ["-Xclang", "-target-feature", "-Xclang", "+ptx70"]
    ptx = subprocess.run(["clang", *features, *flags.split()], input=source, text=True, capture_output=True, check=True)
    assert_round_trip(ptx.stdout)


def test_printing_what_people_write_gives_the_same_machine_code():
    assert_round_trip(ODDITIES)


def test_operands():
    (load,) = (
        parse(HEAD + ".entry k() { @!p ld.global.L2::128B.v2.f32 { %f1, _ }, [ %rd1 + -0x10 ], 010; }")
        .kernels["k"]
        .scope.body
    )
    operands = (Group("{", (Name("%f1"), Name("_"))), Address("%rd1", -16), Literal("010", 8))
    assert load == Instruction("ld", ("global", "L2::128B", "v2", "f32"), operands, Name("p", negated=True))


@pytest.mark.parametrize("saved", [lambda t: "\ufeff" + t, lambda t: t.replace("\n", "\r\n"), lambda t: t + "\0"])
def test_reads_a_file_as_it_is_saved(saved):
    assert parse(saved(ODDITIES).encode()) == parse(ODDITIES)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEAD + ".entry k() {\nmov.u32 a, 1\nmov.u32 b, 2;\n}", "line 5: .*semicolon"),
        (HEAD + ".entry k() {\n\nld.f32 a, [b;\n}", "line 6: '\\]' is missing"),
        (HEAD + ".entry k() {\nadd.s32 a, , b;\n}", "line 5: an operand is missing"),
        (HEAD + ".entry k() {\n.reg .f32 a\n.reg .f32 b;\n}", "line 5: .*semicolon"),
        (HEAD + ".entry k() {\n/* a\ncomment */ .what;\n}", "line 6: unknown directive .what"),
        (HEAD + ".entry k() {\nret;\n", "line 5: .*cut short"),
        (HEAD + ".entry k(.param .u64 a", "line 4: "),
        (HEAD + ".entry k() { ret; }\n}", "line 5: expected a directive"),
        (HEAD + "/* never", "line 4: this comment never ends"),
        ("int main() {}", "line 1: this is not PTX"),
        ("", "empty"),
        ("\x7fELF\0\0\1", "a cubin"),
        (HEAD + ".entry k() " + "{" * 5000, "nested more than 64"),
        (HEAD + ".entry k() { mov.u32 a, " + "(" * 5000 + ";}", "nested more than 64"),
        (" " * (MAX_BYTES + 1), "larger than the limit"),
    ],
    ids=lambda value: value[-25:].strip(),
)
def test_an_error_names_its_line_and_cause(text, cause):
    with pytest.raises(PtxError, match=cause):
        parse(text)


_PIECES = [
    *'{}[]();,:.@!|<>+-="/*\n %0',
    "",
    ".reg",
    ".func",
    ".loc",
    "0x",
    "09",
    "1e",
    "//",
    "/*",
    "\u00b2",
    "9" * 5000,
]


@settings(max_examples=1500)
@given(
    st.lists(
        st.tuples(st.integers(0, len(ODDITIES)), st.integers(0, 9), st.sampled_from(_PIECES)), min_size=1, max_size=3
    )
)
def test_damaged_ptx_is_refused_or_survives_everything(edits):

    text = ODDITIES
    for at, length, piece in edits:
        text = text[:at] + piece + text[at + length :]
    module = None
    with contextlib.suppress(PtxError):
        module = parse(text)
    if module is not None:
        assert parse(str(module)) == module
        for name, kernel in module.kernels.items():
            assert len(features(kernel)) == 25
            transforms.applicable(module, name, Assumptions(16, no_alias=True))


def test_features_are_counted_from_the_parsed_kernel():
    assert features(parse(ODDITIES).kernels["first"]) == {
        "n_instructions": 19,
        "n_ld_global": 4,
        "n_st_global": 2,
        "n_fma": 1,
        "n_ld_param": 2,
        "n_prefetch": 1,
        "n_branch": 2,
        "n_ld_global_vec": 1,
        "n_st_global_vec": 1,
        "vec_ld_ratio": 0.25,
        "vec_st_ratio": 0.5,
        "n_cache_hint_ld": 1,
        "n_cache_hint_st": 1,
        "hint_ld_ratio": 0.25,
        "hint_st_ratio": 0.5,
        "load_ratio": 0.2105,
        "store_ratio": 0.1053,
        "fma_ratio": 0.0526,
        "compute_ratio": 0.1579,
        "mem_ratio": 0.3158,
        "compute_to_mem": 0.5,
        "total_regs": 18,
        "n_f32_regs": 9,
        "n_b64_regs": 3,
        "maxnreg": 48,
    }
