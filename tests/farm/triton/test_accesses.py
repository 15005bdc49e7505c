"""Which arguments a kernel reads and writes, and what its key covers."""

import pickle
import runpy

import pytest

pytest.importorskip("triton")

from farm.targets.triton import portable
from farm.targets.triton.keys import as_value, source_key
from farm.triton.accesses import accesses_of

HEAD = """import triton, triton.language as tl
LIMIT = tl.constexpr(4)
@triton.jit
def put(to, value): tl.store(to, value + LIMIT)
@triton.jit
def shifted(pointer): return pointer + 1
@triton.jit
def kernel(a, b, c, F: tl.constexpr):
"""


def kernel_of(project, body, head=HEAD, name="k.py"):
    return runpy.run_path(str(project.write(name, head + "".join(f"    {line}\n" for line in body.split(";")))))[
        "kernel"
    ]


@pytest.mark.parametrize(
    ("body", "read", "written"),
    [
        ("tl.store(a + tl.load(b), tl.load(c).to(a.dtype.element_ty))", "bc", "a"),
        ("p, q = a + 1, b + 1;put(value=tl.load(q), to=shifted(p))", "b", "a"),
        ("p = a if F else b;tl.atomic_add(p, 1, mask=c < a)", "ab", "ab"),
        (
            "p = tl.make_block_ptr(a, (4,), (1,), (0,), (4,), (0,));p = tl.advance(p, (1,));tl.store(p, tl.load(b))",
            "b",
            "a",
        ),
        ("d = tl.make_tensor_descriptor(a, [4], [1], [4]);d.store([0], b.load([0]))", "b", "a"),
        ("for i in range(2):;    tl.store(q, 1);    q = p;    p = c", "", "c"),
        ("F(a, tl.load(b))", "ab", "a"),
    ],
)
def test_accesses(project, body, read, written):
    found = accesses_of(kernel_of(project, body), set("abc"))
    assert (found.read, found.written, found.follows_pointers) == (set(read), set(written), False)


@pytest.mark.parametrize(
    ("body", "follows"),
    [
        ("tl.store(tl.load(a).to(tl.pointer_type(tl.float32)), 1)", True),
        ("kind = tl.pointer_type(tl.float32);tl.store(tl.cast(input=tl.load(a), dtype=kind), 1)", True),
        ("kind = tl.pointer_type(tl.float32);tl.store(a.to(kind), 1)", False),
    ],
)
def test_a_table_of_addresses_is_noticed(project, body, follows):
    assert accesses_of(kernel_of(project, body), set("abc")).follows_pointers == follows


def test_functions_that_are_passed_or_that_heuristics_call_are_keyed_by_their_code(project):
    head = HEAD.replace(
        "@triton.jit\ndef kernel",
        "def even(n): return n % 2\n@triton.heuristics({'F': lambda named: even(named['c'])})\n@triton.jit\ndef kernel",
    )
    one, other = (kernel_of(project, f"put(a, {n})", head, f"k{n}.py") for n in (1, 2))
    assert as_value(one.fn) != as_value(other.fn)
    assert source_key(one) != source_key(kernel_of(project, "put(a, 1)", head.replace("% 2", "% 4")))


def test_the_key_covers_what_the_kernel_calls_and_reads_and_survives_pickling(project):
    heads = [
        HEAD,
        "# moved\n\n" + HEAD.replace("return pointer + 1", "return 0"),
        HEAD.replace("(4)", "(5)"),
        HEAD.replace("+ LIMIT", "- LIMIT"),
    ]
    kernels = [kernel_of(project, "put(a, 1)", head, f"k{at}.py") for at, head in enumerate(heads)]
    keys = list(map(source_key, kernels))
    assert keys[0] == keys[1] == source_key(pickle.loads(portable.dumps(kernels[0])))
    assert len(set(keys)) == 3
