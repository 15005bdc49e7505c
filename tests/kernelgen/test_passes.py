"""Each pass: the code runs and agrees with the evaluator before it and after it, and has changed as it should."""

import dataclasses

import pytest

import kernelgen as kg
from kernelgen import library
from kernelgen.expr.nodes import const, load
from kernelgen.ir.statements import Allocate, Attr, Block, Call, For, If
from kernelgen.ir.walk import map_children, with_buffers
from kernelgen.passes.virtual_threads import inject_virtual_threads
from ptxopt.emulator.errors import KernelFaultError
from tests.fuzz.running import CrashError
from tests.support.compiled import GPU, Compiled, calls, has_conditions, of_kind, run, stores_run


def line(size, function):
    x = kg.placeholder(size, name="x")
    return [x, kg.compute(size, lambda i: function(x, i), name="y")]


def smooth(x, i):
    return kg.where(i >= 1, x[i - 1], 0) + kg.where(i + 2 < x.shape[0], x[i + 2], 0)


def sizes(root):
    return {each.buffer.name: each.buffer.shape for each in of_kind(root, Allocate)}


def edited(program, change):
    def visit(statement):
        return change(map_children(statement, visit))

    return dataclasses.replace(program, body=visit(program.body))


class TestPartition:
    @pytest.mark.parametrize(
        ("function", "schedule", "plain_stores"),
        [
            (smooth, 'partition("y")', 61),
            (smooth, 'split("y", "i", 8); unroll("y", "i.i"); partition("y", "i.o")', 48),
            (lambda x, i: kg.where(i == 17, 1, x[i]), 'partition("y", "i")', 61),
            (lambda x, i: kg.where(i < 9, x[i], kg.where(i < 40, 2 * x[i], -x[i])), 'partition("y")', 61),
            (lambda x, i: x[i], 'split("y", "i", 14); split("y", "i.i", 4); unroll("y", "i.i.i"); partition("y")', 61),
        ],
    )
    def test_interior_tiles_have_no_conditions(self, function, schedule, plain_stores):
        _, after = Compiled(line(61, function), schedule).run_around("partition_loops")
        guarded = sum(stores_run(part)["y"] for part in after.body.parts if has_conditions(part))
        assert (stores_run(after)["y"], 61 - guarded) == (61, plain_stores)

    def test_only_a_marked_loop_is_cut_and_its_pieces_keep_their_marks(self):
        schedule = 'split("y", "i", 8); unroll("y", "i.o", 2); vectorize("y", "i.i");'
        unmarked = Compiled(line(61, smooth), schedule)
        assert unmarked.before("partition_loops") == unmarked.after["partition_loops"]
        _, after = Compiled(line(61, smooth), schedule + 'partition("y", "i.o")').run_around("partition_loops")
        assert [(loop.kind, loop.unroll) for loop in of_kind(after, For)] == [
            ("vector", 1),
            ("serial", 2),
            ("vector", 1),
            ("vector", 1),
        ]

    @pytest.mark.parametrize("loop", ["i.o", "i.i"])
    def test_a_bound_loop_gets_a_branch(self, loop):
        schedule = 'split("y", "i", 8); bind("y", "i.o", "blockIdx.x"); bind("y", "i.i", "threadIdx.x");'
        schedule += f'partition("y", "{loop}")'
        _, after = Compiled(line(61, smooth), schedule, GPU).run_around("partition_loops")
        branch = of_kind(after, If)[0]
        assert (has_conditions(branch.body), has_conditions(branch.otherwise)) == (False, True)


def pooled(x, name, size=3):
    r, s = kg.reduce_axis(size), kg.reduce_axis(size)
    return kg.compute([each - size + 1 for each in x.shape], lambda h, w: kg.max(x[h + r, w + s], [r, s]), name=name)


class TestRollingBuffers:
    IMAGE = kg.placeholder((19, 14), name="x")
    TILES = 'split("y", "h", 4); split("y", "w", 3); reorder("y", "h.o", "w.o", "h.i", "w.i");'

    def check(self, y, schedule, rolling, per_element):
        """Returns the buffers' sizes. Nothing that rolls is computed twice, and without rolling all of it is."""
        plain = Compiled([self.IMAGE, y], schedule)
        rolled = Compiled([self.IMAGE, y], schedule + ";".join(f'rolling_buffer("{name}")' for name in rolling))
        plain.run(), rolled.run()
        before, after = (stores_run(each.after["tidy"].body) for each in (plain, rolled))
        for tensor in (formula.buffer for formula in rolled.operator.formulas if formula.buffer.name in rolling):
            assert before[tensor.name] > after[tensor.name] == tensor.size * per_element[tensor.name]
        return sizes(rolled.after["tidy"].body)

    def test_tiled_pooling(self):
        y = pooled(pooled(self.IMAGE, "a"), "y")
        assert self.check(y, self.TILES + 'compute_at("a", "y", "w.o");', ["a"], {"a": 10}) == {"a": (6, 12)}

    def test_three_in_a_chain(self):
        y = pooled(pooled(pooled(self.IMAGE, "a"), "b"), "y")
        schedule = self.TILES + 'compute_at("a", "y", "w.o"); compute_at("b", "y", "w.o");'
        assert self.check(y, schedule, ["a", "b"], {"a": 10, "b": 10}) == {"a": (8, 12), "b": (6, 10)}

    def test_two_that_are_added_beside_an_ordinary_buffer(self):
        a, b = pooled(self.IMAGE, "a", 2), kg.compute((18, 13), lambda h, w: self.IMAGE[h, w] * 2, name="b")
        y = pooled(kg.compute((18, 13), lambda h, w: a[h, w] + b[h, w], name="c"), "y")
        schedule = "".join(f'compute_at("{name}", "y", "h");' for name in "abc")
        assert self.check(y, schedule, ["a", "b"], {"a": 5, "b": 1}) == dict.fromkeys("abc", (3, 13))

    def test_up_scaling(self):
        a = kg.compute((19, 14), lambda h, w: self.IMAGE[h, w] + 1, name="a")
        y = kg.compute((36, 28), lambda h, w: a[h // 2, w // 2] + a[h // 2 + 1, w // 2], name="y")
        assert self.check(y, 'compute_at("a", "y", "h");', ["a"], {"a": 1}) == {"a": (2, 14)}


FETCHED = """
    split("C", "k", 4); reorder("C", "k.o", "k.i", "m", "n")
    cache_read("A", "C"); cache_read("B", "C"); cache_read("A.copy", "C"); cache_read("B.copy", "C")
    compute_at("A.copy", "C", "k.o"); compute_at("B.copy", "C", "k.o");
"""
CHAINED = FETCHED + 'compute_at("A.copy.copy", "C", "k.o"); compute_at("B.copy.copy", "C", "k.o");'
NESTED = (
    FETCHED
    + 'compute_at("A.copy.copy", "C", "k.i"); compute_at("B.copy.copy", "C", "k.i"); pipeline("C", "k.i", (0, 0, 1));'
)
SHARED = """
    cache_write("C"); fuse("C", "m", "n"); bind("C", "m_n", "threadIdx.x"); compute_at("C.cache", "C", "m_n")
    split("C.cache", "k", 4)
    cache_read("A", "C.cache", "shared"); fuse("A.copy", "i0", "i1"); split("A.copy", "i0_i1", 48)
    bind("A.copy", "i0_i1.i", "threadIdx.x")
    cache_read("B", "C.cache", "shared"); fuse("B.copy", "i0", "i1"); split("B.copy", "i0_i1", 48)
    bind("B.copy", "i0_i1.i", "threadIdx.x")
    compute_at("A.copy", "C.cache", "k.o"); compute_at("B.copy", "C.cache", "k.o");
"""


class TestPipelines:
    @pytest.mark.parametrize(
        ("schedule", "depth", "versions"),
        [
            (CHAINED + 'pipeline("C", "k.o", (0, 0, 0, 0, 1))', 23, [1, 1, 2, 2]),
            (CHAINED + 'pipeline("C", "k.o", (0, 0, 1, 1, 2))', 23, [2, 2, 2, 2]),
            (CHAINED + 'pipeline("C", "k.o", (0, 1, 3, 2, 3), (0, 2, 1, 3, 4))', 23, [4, 2, 1, 2]),
            (CHAINED + 'pipeline("C", "k.o", (0, 0, 1, 1, 4)); partition("C", "k.o")', 7, [2, 2, 4, 4]),
            (NESTED + 'pipeline("C", "k.o", (0, 0, 1, 2, 2), (0, 1, 3, 2, 4))', 24, [3, 3, 2, 2]),
        ],
    )
    def test_prologue_body_epilogue_and_versions(self, schedule, depth, versions):
        before, after = Compiled(library.matmul(3, 5, depth), schedule).run_around("pipeline_loops")
        assert stores_run(before) == stores_run(after)
        if depth > 8:
            assert {"prologue", "body", "epilogue"} <= {
                each.value for each in of_kind(after, Attr) if each.key == "part"
            }
            found = sizes(after)
            assert [
                found[name][0] if len(found[name]) > 2 else 1
                for name in ("A.copy", "B.copy", "A.copy.copy", "B.copy.copy")
            ] == versions

    @pytest.mark.parametrize(
        ("stages", "order", "asynchronous", "count"),
        [((0, 0, 2), (1, 2, 0), (0,), 1), ((0, 0, 2), (0, 1, 2), (0,), 2), ((0, 1, 3), (0, 1, 2), (0, 1), 4)],
    )
    def test_a_wait_leaves_just_as_many_groups_in_flight_as_it_may(self, stages, order, asynchronous, count):
        compiled = Compiled(
            library.matmul(6, 8, 27), SHARED + f'pipeline("C.cache", "k.o", {stages}, {order}, {asynchronous})', GPU
        )
        _, after = compiled.run_around("pipeline_loops")
        assert {call.args for call in calls(after, "wait")} == {(const(count),)}
        hasty = edited(
            compiled.last, lambda each: Call("wait", (const(count + 1),)) if each in calls(each, "wait") else each
        )
        with pytest.raises(KernelFaultError, match="was not waited for"):
            run(hasty, compiled.operator)


def test_barriers_come_from_the_dependences():
    compiled = Compiled(library.matmul(6, 8, 27), SHARED, GPU)
    assert len(calls(compiled.last.body, "barrier")) == 2
    compiled.run()
    with pytest.raises(KernelFaultError, match=r"race|never written"):
        run(compiled.finished(compiled.before("place_barriers"), "place_barriers"), compiled.operator)
    pipelined = Compiled(
        library.matmul(6, 8, 27), SHARED + 'pipeline("C.cache", "k.o", (0, 0, 2), (1, 2, 0), (0,))', GPU
    )
    (body,) = (each for each in of_kind(pipelined.last.body, Attr) if each.value == "body")
    assert len(calls(body, "barrier")) == 1


class TestVirtualThreads:
    def test_private_buffers_are_widened_under_conditions_and_in_vector_loops(self):
        schedule = """
            cache_write("C"); split("C", "m", 2); bind("C", "m.o", "vthread"); vectorize("C", "n")
            compute_at("C.cache", "C", "m.o")
            reorder("C.cache", "k", "m", "n"); vectorize("C.cache", "n"); cache_read("B", "C.cache")
            compute_at("B.copy", "C", "m.o")
        """
        before, after = Compiled(library.matmul(6, 7, 5), schedule).run_around("inject_virtual_threads")
        assert sizes(after) == {"B.copy": (5, 7), "C.cache": (3, 2, 7)}
        assert (stores_run(before)["B.copy"], stores_run(after)["B.copy"]) == (105, 35)
        Compiled(library.matmul(5, 7, 5), schedule).run_around("inject_virtual_threads")

    def test_a_buffer_that_a_call_writes_is_widened(self):
        x = kg.placeholder((8, 16), name="x")
        schedule = 'split("y", "i", 8); reorder("y", "i.o", "i.i", "j"); unroll("y", "i.i"); vectorize("y", "j")'
        compiled = Compiled([x, kg.compute((16, 8), lambda i, j: x[j, i], name="y")], schedule)
        virtual = edited(
            compiled.after["transpose_tiles"],
            lambda each: (
                dataclasses.replace(each, kind="vthread") if isinstance(each, For) and each.kind == "serial" else each
            ),
        )
        after = inject_virtual_threads(virtual)
        assert (sizes(after.body), len(calls(after.body, "transpose"))) == ({"x.turned0": (2, 64)}, 1)
        run(compiled.finished(compiled.finished(after, "pipeline_loops"), "truncate_divisions"), compiled.operator)


@pytest.mark.parametrize(
    ("threads", "rows", "means", "shuffles", "shares"),
    [
        (8, 4, "shuffle", True, False),
        (64, 2, "shuffle", True, True),
        (24, 3, "shuffle", False, True),
        (32, 1, "shared", False, True),
    ],
)
def test_reduction_across_threads(threads, rows, means, shuffles, shares):
    x, k = kg.placeholder((5, 101), name="x"), kg.reduce_axis(101)
    schedule = f"""
        split("y", "r", {rows}); bind("y", "r.o", "blockIdx.x"); bind("y", "r.i", "threadIdx.y")
        split("y", "k", {threads}); bind("y", "k.i", "threadIdx.x"); reduce_by("y", "{means}")
    """
    (counts,) = Compiled([x, kg.compute(5, lambda r: kg.max(x[r, k], k), name="y")], schedule, GPU).run()
    assert ("shuffle_instructions" in counts.totals, "shared_requests" in counts.totals) == (shuffles, shares)


@pytest.mark.parametrize("schedule", ["", 'split("y", "i", 8); vectorize("y", "i.i");'])
def test_bound_checks_name_the_buffer_and_the_index(schedule):
    compiled = Compiled(line(16, lambda x, i: x[i] * 2), schedule + "check_bounds()")
    compiled.run_around("check_bounds")
    sound = compiled.before("check_bounds")
    stray = with_buffers(sound.body, lambda its: load(its.buffer, [its.indices[0] + (its.buffer.name == "x")]))
    with pytest.raises(CrashError, match=r"out of bounds: x\[16\], which has 16 elements"):
        run(
            compiled.finished(
                compiled.pass_named("check_bounds")(dataclasses.replace(sound, body=stray)), "check_bounds"
            ),
            compiled.operator,
        )


def test_renaming_to_single_assignment():
    schedule = 'cache_write("y"); split("y", "i", 8); compute_at("y.cache", "y", "i.o"); partition("y", "i.o")'
    compiled = Compiled(line(61, smooth), schedule)
    compiled.run()
    for program, distinct in ((compiled.before("rename_apart"), False), (compiled.after["rename_apart"], True)):
        for bound in (
            [each.var for each in of_kind(program.body, For)],
            [each.buffer for each in of_kind(program.body, Allocate)],
        ):
            assert (len(set(bound)) == len(bound)) == distinct
    run(compiled.finished(compiled.before("rename_apart"), "rename_apart"), compiled.operator)


def test_neighbouring_parallel_loops_share_a_team():
    schedule = (
        'parallel("top", "r"); parallel("power", "r"); parallel("scale", "r"); parallel("Y", "r"); lift_attributes()'
    )
    before, after = Compiled(library.softmax(5, 7), schedule).run_around("lift_attributes")
    assert (len(of_kind(before, Attr)), len(of_kind(after, Attr))) == (4, 2)  # the sum between them is serial


def test_blocks_are_fused_only_where_no_dependence_crosses_iterations():
    x = kg.placeholder(9, name="x")
    a = kg.compute(9, lambda i: x[i] + 1, name="a")
    b = kg.compute(9, lambda i: a[i] * a[i], name="b")
    _, after = Compiled([x, kg.compute(9, lambda i: b[8 - i], name="y")], "fuse_blocks()").run_around("fuse_blocks")
    assert ([each.name for each in of_kind(after, Block)], len(of_kind(after, For))) == (["a and b", "y"], 2)


@pytest.mark.parametrize(
    "index", [lambda i: kg.minimum(kg.maximum(i - 2, 0), 19), lambda i: (i + 3) % 21, lambda i: abs(i - 2)]
)
def test_edge_rules_need_no_gather(index):
    compiled = Compiled(line(21, lambda x, i: x[index(i)]), 'split("y", "i", 8); vectorize("y", "i.i"); check_bounds()')
    compiled.run_around("unfold_edge_rules")
    assert "gather" not in compiled.text()


def test_vectors_and_transposes():
    x = kg.placeholder((11, 13), name="x")
    schedule = 'split("y", "i", 8); split("y", "j", 8); reorder("y", "j.o", "i.i");'
    schedule += 'unroll("y", "i.i"); vectorize("y", "j.i"); check_bounds()'
    compiled = Compiled([x, kg.compute((13, 11), lambda i, j: x[j, i] + 1, name="y")], schedule)
    compiled.run_around("vectorize_loops")
    _, after = compiled.run_around("transpose_tiles")
    assert (len(calls(after, "transpose")), "gather" in compiled.text()) == (1, False)


def test_a_gpu_loads_and_stores_whole_vectors():
    schedule = 'split("y", "i", 4); bind("y", "i.o", "threadIdx.x"); vectorize("y", "i.i")'
    compiled = Compiled(line(128, lambda x, i: x[i] + 1), schedule, GPU)
    compiled.run_around("widen_accesses")
    (counts,) = compiled.run()
    assert (counts.totals["load_requests"], counts.totals["store_requests"]) == (1, 1)
