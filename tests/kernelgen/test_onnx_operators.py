"""The definitions, against ONNX's node tests, and against ONNX Runtime or NumPy for what those leave out."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import farm
from kernelgen.compute.tracing import trace
from kernelgen.expr.nodes import Op, loads_in, walk
from kernelgen.graph.nodes import ModelError
from kernelgen.onnx.definitions import placeholders
from kernelgen.onnx.reading import Model
from tests.support import networks, node_cases

EDGES = [0.0, -0.0, 0.49999997, 0.5, 1, -1, 1.5, -2.5, 2, 3, -3, 1e-6, -1e-6, 8388607.5, -3e9, 1e30, np.inf, -np.inf]
EDGES = np.array([*EDGES, np.nan], np.float32)


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def one_node(folder, op, inputs, opset=21, outputs=1, **attributes):
    return node_cases.one_node(folder, op, inputs, opset, outputs, "", attributes)


def computed(folder, op, *inputs, **attributes):
    path, feed = one_node(folder, op, inputs, **attributes)
    return node_cases.run_nodes(Model(path), feed)[0]


def formulas(folder, op, *inputs, **attributes):
    model = Model(one_node(folder, op, inputs, **attributes)[0])
    graph = model.graph({})
    xs = placeholders(graph.nodes[0], graph.types)
    return trace([*xs, *model.define(graph.nodes[0], graph, xs)]).formulas


def test_every_listed_operator_passes_onnxs_node_tests(tmp_path):
    """The first and the last of each. `python -m benchmarks.models.conformance nodes` runs them all."""
    cases = list(node_cases.cases())
    last, first = ({case.op: case for case in order} for order in (cases, cases[::-1]))
    assert set(first) == node_cases.OPERATORS
    for case in (*first.values(), *last.values()):
        node_cases.run_case(case, tmp_path)


def test_the_manual_lists_exactly_the_operators():
    page = (Path(__file__).parents[2] / "docs/onnx.md").read_text()
    table = page.partition("## Operators")[2].partition("\n#")[0]
    assert set(re.findall(r"`([A-Z]\w+)`", table)) == node_cases.OPERATORS
    table = page.partition("## ONNX Runtime's operators")[2].partition("\n#")[0]
    assert set(re.findall(r"`([A-Z]\w+)`", table)) == {op.rpartition(".")[2] for op in node_cases.OF_RUNTIME}


IMAGE = (2, 4, 7, 6)
AGAINST_RUNTIME = [
    ("Conv", [IMAGE, (4, 1, 3, 3), (4,)], {"group": 4, "pads": [1, 0, 2, 1], "strides": [2, 1]}),
    ("Conv", [IMAGE, (8, 1, 3, 2)], {"group": 4, "dilations": [2, 3]}),
    ("Conv", [IMAGE, (6, 2, 2, 3), (6,)], {"group": 2, "auto_pad": "SAME_LOWER", "strides": [2, 2]}),
    ("Conv", [(1, 2, 9), (3, 2, 4)], {"auto_pad": "SAME_UPPER"}),
    ("Conv", [(1, 2, 4, 5, 3), (3, 2, 2, 3, 1), (3,)], {"auto_pad": "VALID"}),
    ("ConvTranspose", [IMAGE, (4, 3, 3, 2), (6,)], {"group": 2, "strides": [2, 3], "pads": [1, 0, 0, 1]}),
    ("ConvTranspose", [IMAGE, (4, 2, 3, 3)], {"strides": [2, 3], "dilations": [2, 2], "output_padding": [1, 2]}),
    ("ConvTranspose", [IMAGE, (4, 2, 3, 4)], {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
    ("MaxPool", [IMAGE], {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 1, 0, 1], "outputs": 2}),
    ("MaxPool", [IMAGE], {"kernel_shape": [2, 2], "strides": [2, 3], "storage_order": 1, "outputs": 2}),
    ("AveragePool", [IMAGE], {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}),
    (
        "AveragePool",
        [IMAGE],
        {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1, "count_include_pad": 1},
    ),
    ("MatMul", [(2, 1, 3, 4), (5, 4, 2)], {}),
    ("MatMul", [(4,), (2, 4, 3)], {}),
    ("MatMul", [(2, 3, 4), (4,)], {}),
    ("Einsum", [(2, 3, 4), (1, 4, 5), (5,)], {"equation": "...ij,...jk,k->...ki"}),
    ("Softmax", [(2, 3, 4)], {"opset": 11}),
    ("LogSoftmax", [(2, 3, 4)], {"opset": 11, "axis": 0}),
    ("BatchNormalization", [(5, 3), (3,), (3,), (3,), (3,)], {"opset": 7}),
    ("LRN", [IMAGE], {"size": 3, "alpha": 0.5}),
    ("ReduceProd", [(70, 2, 3)], {"opset": 11, "axes": [0, 2]}),
    ("ReduceMean", [[ints(-7, 0)]], {}),
    ("CumSum", [(2, 70), np.array(-1)], {"exclusive": 1, "reverse": 1}),
    ("TopK", [(3, 9)], {"opset": 9, "k": 2, "axis": 0, "outputs": 2}),
    ("TopK", [[ints(3, 1, 3, 1, 2)], ints(4)], {"largest": 0, "outputs": 2}),
    ("Clip", [(9,)], {"opset": 7, "min": 0.5, "max": 1.0}),
    ("Reshape", [(2, 1, 6, 4, 1), ints(0, 8, 1, -1)], {}),
    ("Slice", [(5, 6)], {"opset": 9, "starts": [-4], "ends": [99], "axes": [1]}),
    ("Slice", [(5, 6), ints(-1, -99), ints(-(2**63), -99), ints(0, 1), ints(-2, -1)], {}),
    ("Split", [(5, 6)], {"opset": 11, "split": [1, 0, 4], "outputs": 3}),
    ("Concat", [(2, 1), (2, 0), (2, 3), (2, 2), (2, 1)], {"axis": -1}),
    ("Pad", [(4, 5)], {"opset": 7, "pads": [1, -1, 0, 2], "value": 3.0}),
    ("Pad", [(4, 5), ints(2, -1, 3, 2)], {"mode": "reflect"}),
    ("Resize", [IMAGE, floats(1, 1, 0.6, 2.5)], {"opset": 10}),
    ("Resize", [IMAGE, floats(1, 1, 2, 1.5)], {"opset": 10, "mode": "linear"}),
    ("Resize", [IMAGE, floats(), floats(), ints(2, 4, 10, 4)], {"opset": 11, "mode": "linear"}),
    ("Upsample", [IMAGE], {"opset": 7, "scales": [1.0, 1.0, 2.0, 3.0]}),
    ("Gather", [IMAGE, np.array(-2)], {"axis": 2}),
    ("Div", [[ints(7, -7, 7, -7, -6)], [ints(2, 2, -2, -2, 2)]], {}),
]


@pytest.mark.parametrize(("op", "inputs", "attributes"), AGAINST_RUNTIME, ids=[each[0] for each in AGAINST_RUNTIME])
def test_it_agrees_with_onnx_runtime(tmp_path, op, inputs, attributes):
    path, feed = one_node(tmp_path, op, inputs, **attributes)
    expected = onnxruntime.InferenceSession(path).run(None, feed)
    for found, wanted in zip(node_cases.run_nodes(Model(path), feed), expected, strict=True):
        np.testing.assert_allclose(found, wanted, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize(
    ("op", "function", "attributes"),
    [
        ("Floor", np.floor, {}),
        ("Ceil", np.ceil, {}),
        ("Round", np.round, {}),
        ("Sign", np.sign, {}),
        ("Softplus", lambda x: np.logaddexp(x, 0), {}),
        ("Elu", lambda x: np.where(x < 0, np.expm1(x), x), {}),
        ("Pow", np.power, {}),
        ("Mod", np.fmod, {"fmod": 1}),
    ],
)
def test_composed_functions_hold_at_the_edges(tmp_path, op, function, attributes):
    arguments = [EDGES[:, None], EDGES] if op in ("Pow", "Mod") else [EDGES]
    with np.errstate(all="ignore"):
        expected = function(*arguments)
    found = computed(tmp_path, op, *([each] for each in arguments), **attributes)
    np.testing.assert_allclose(found, expected, 1e-5 if op in ("Pow", "Softplus", "Elu") else 0)


def test_an_index_out_of_range_gathers_nan(tmp_path):
    found = computed(tmp_path, "Gather", floats(1, 2, 3), [ints(-1, -3, 3, -4, 2**63 - 1, -(2**63))])
    np.testing.assert_array_equal(found, [3, 1, *[np.nan] * 4])


def test_a_constant_index_out_of_range_is_refused(tmp_path):
    with pytest.raises(ModelError, match="the index 3 is outside an axis of size 3"):
        computed(tmp_path, "GatherND", (4, 3), np.array([[3, 0], [0, 3]]))


@pytest.mark.parametrize(
    ("taps", "stride", "dilation"), [(3, 2, 1), (4, 2, 1), (2, 3, 1), (5, 3, 1), (3, 1, 2), (3, 3, 2), (3, 4, 6)]
)
def test_a_transposed_convolution_spreads_nan_only_under_its_filter(tmp_path, taps, stride, dilation):
    x = np.random.default_rng(0).normal(size=(1, 2, 6, 5)).astype(np.float32)
    x[0, 1, 2, 3] = np.nan
    window = {"strides": [stride] * 2, "dilations": [dilation] * 2}
    path, feed = one_node(tmp_path, "ConvTranspose", [[x], (2, 3, taps, taps)], **window)
    (found,), (expected,) = node_cases.run_nodes(Model(path), feed), onnxruntime.InferenceSession(path).run(None, feed)
    assert np.isnan(found).sum() == 3 * taps**2
    np.testing.assert_allclose(found, expected, 1e-5, 1e-6)


def test_a_pool_may_be_far_larger_than_its_input(tmp_path):
    x, window = np.arange(98, dtype=np.float32).reshape(1, 2, 7, 7), [50_000, 50_000]
    found = computed(tmp_path, "AveragePool", [x], kernel_shape=window, strides=window, ceil_mode=1)
    assert found.ravel().tolist() == [24, 73]


def test_halves_are_summed_in_float32(tmp_path):
    ones = np.ones((1, 4096, 1), np.float16)
    total = formulas(tmp_path, "Conv", [ones], [ones], [ones[0, 0]])[0]
    assert (total.reducer, total.buffer.dtype) == ("add", "float32")
    assert computed(tmp_path, "ReduceMean", [ones * 100]).item() == 100


def test_a_convolution_has_only_the_stages_that_it_needs(tmp_path):
    assert len(formulas(tmp_path, "Conv", IMAGE, (3, 4, 3, 3))) == 1
    padded, conv, _ = formulas(tmp_path, "Conv", IMAGE, (4, 1, 3, 3), (4,), group=4, pads=[1] * 4)
    assert (padded.buffer.name, len(conv.reduce_axes)) == ("padded", 2)
    assert all(conv.axes[1] in load.indices for load in loads_in(conv.body))


def test_a_reshape_divides_only_for_the_axes_that_it_merges(tmp_path):
    def operations(shape, new):
        (formula,) = formulas(tmp_path, "Reshape", shape, ints(*new))
        return sorted(node.name for node in walk(formula.body) if isinstance(node, Op))

    assert operations((2, 5, 12), (2, 5, 3, 4)) == []
    assert operations((2, 5, 3, 4), (2, 5, 12)) == ["floordiv", "mod"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", "Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Expm1 Log1p".split())
def test_composed_functions_keep_their_precision(tmp_path, op, dtype):
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 300), np.linspace(0, 2, 300), 1 + np.geomspace(1e-7, 1, 20)])
    x = np.concatenate([sizes, -sizes, 2 - sizes, [89.2, 710.2], EDGES]).astype(dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, re.sub("^a", "arc", op.lower()))(x.astype(np.longdouble)).astype(dtype)
    np.testing.assert_allclose(computed(tmp_path, op, [x], opset=29), expected, 6 * np.finfo(dtype).eps)


def seeded_scatter(folder, seed):
    """With negative indices, and several updates for one place."""
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(1, 7, random.integers(1, 4)).tolist())
    given = {"reduction": ("none", "add", "mul", "max", "min")[seed % 5]}
    if seed % 2:
        axis = given["axis"] = int(random.integers(len(shape)))
        sizes = [int(random.integers(1, 20 if at == axis else size + 1)) for at, size in enumerate(shape)]
        indices = random.integers(-shape[axis], shape[axis], sizes)
        return one_node(folder, "ScatterElements", [shape, [indices], indices.shape], **given)
    ends = np.array(shape[: random.integers(1, len(shape) + 1)])
    indices = random.integers(-ends, ends, (*random.integers(1, 5, random.integers(3)), len(ends)))
    updates = random.normal(size=indices.shape[:-1] + shape[len(ends) :]).astype(np.float32)
    return one_node(folder, "ScatterND", [shape, [indices], [updates]], **given)


@pytest.mark.parametrize("seed", range(20))
def test_a_scatter_applies_its_updates_in_order(tmp_path, seed):
    path, feed = seeded_scatter(tmp_path, seed)
    networks.require_agreement(path, feed, node_cases.run_nodes(Model(path), feed), 1e-6)


@pytest.mark.parametrize("seed", [0, 1, 6, 15])
def test_a_compiled_scatter_checks_its_indices(tmp_path, seed):
    path, feed = seeded_scatter(tmp_path, seed)
    model, _ = networks.compiled(path, "c")
    networks.require_agreement(path, feed, model(**feed), 1e-6)
    with pytest.raises(farm.FarmError, match="out of range"):
        model(**feed | {"x1": feed["x1"] + 99})


def test_a_position_beyond_the_table_of_rotations_is_an_error(tmp_path):
    table = np.ones((5, 2), np.float32)
    path, feed = one_node(tmp_path, "RotaryEmbedding", [(1, 1, 2, 4), table, table, [ints(4, 5)[None]]], opset=23)
    with pytest.raises(farm.FarmError, match="out of range: -5 to 4"):
        networks.compiled(path, "c")[0](**feed)
    with pytest.raises(ModelError, match="the index 5 is outside an axis of size 5"):
        computed(tmp_path, "RotaryEmbedding", (1, 1, 2, 4), table, table, ints(4, 5)[None], opset=23)
