"""From a file to a graph, and every way in which a file is refused."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import kernelgen as kg
from kernelgen.graph.nodes import ModelError, Type
from kernelgen.onnx.reading import Model
from tests.support.node_cases import run_nodes

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def parsed(graph, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "my" : 1]> g {graph}')


def saved(folder, model):
    model = parsed(model) if isinstance(model, str) else model
    (path := folder / "model.onnx").write_bytes(model.SerializeToString())
    return path


def refused(path, **dims):
    with pytest.raises(ModelError) as caught:
        Model(path).graph(dims)
    return str(caught.value)


def test_shape_arithmetic_is_folded_and_dead_nodes_go(tmp_path):
    text = """(float[n, 2, 3] x) => (float[n, 6] y) <int64[1] rest = {-1}, float[2] unused = {1, 2}> {
        y = Reshape(x, wanted)
        wanted = Concat <axis = 0> (first, rest)
        first = Shape <end = 1> (hidden)
        hidden = Relu(x)
        dead = my.Unknown(x, unused)
    }"""
    model = Model(saved(tmp_path, text))
    assert model.inputs == {"x": (("n", 2, 3), "float32")}
    graph = model.graph({"n": 5})
    assert [node.name for node in graph.nodes] == ["Reshape_0"]
    assert {name: each.tolist() for name, each in graph.constants.items()} == {"wanted": [5, -1]}
    assert graph.types["y"] == Type((5, 6), "float32")


def test_graphs_share_folded_weights_even_of_operators_without_a_definition(tmp_path):
    text = "(float[n, 99] x) => (float[n, 9] y) { s = Hardmax(w) t = Transpose(s) y = MatMul(x, t) }"
    (proto := parsed(text)).graph.initializer.append(numpy_helper.from_array(np.ones((9, 99), np.float32), "w"))
    model = Model(saved(tmp_path, proto))
    one, two = (model.graph({"n": n}).constants for n in (1, 2))
    assert one["t"] is two["t"]
    np.testing.assert_allclose(one["t"], np.tile(np.eye(99, 1), 9))


def test_a_huge_constant_is_left_to_be_computed(tmp_path):
    text = "() => (float[40000, 40000] y) <int64[2] s = {40000, 40000}> { y = ConstantOfShape(s) }"
    assert [node.op for node in Model(saved(tmp_path, text)).graph({}).nodes] == ["ConstantOfShape"]


def test_unnamed_dimensions_get_names_and_initializers_are_no_inputs(tmp_path):
    text = "(float[?, ?] a, float[?, 1] b, float[1] w = {2}) => (float[?, ?] y) { y = Sum(a, b, w) }"
    assert Model(saved(tmp_path, text)).inputs == {"a": (("batch", "a_1"), "float32"), "b": (("batch", 1), "float32")}


def test_an_output_may_be_an_input_a_constant_or_repeated(tmp_path):
    text = "(float[2, 3] x) => (float[2, 3] x, int64 n, float[2, 3] y, float[2, 3] y) { n = Size(x) y = Neg(x) }"
    found = run_nodes(Model(saved(tmp_path, text)), {"x": X})
    assert [each.tolist() for each in found] == [X.tolist(), 6, (-X).tolist(), (-X).tolist()]


def test_functions_and_constant_choices_are_inlined(tmp_path):
    text = """(float[n, 3] x) => (float[n, 3] y) <int64 three = {3}> {
        t = my.Leak <slope = 0.5> (x)
        size = Size(x)
        several = Greater(size, three)
        y = If(several) <then_branch = a () => (float[n, 3] u) { u = my.Leak(t) },
                         else_branch = b () => (float[n, 3] u) { u = Abs(t) }>
    }
    <domain: "my", opset_import: ["" : 21]>
    Leak <slope: float = 0.25> (a) => (b) { t = Neg(a) b = LeakyRelu <alpha: float = @slope> (t) }"""
    model = Model(saved(tmp_path, text))
    assert run_nodes(model, {"x": X})[0].tolist() == (X / 2).tolist()
    assert [node.op for node in model.graph({"n": 1}).nodes] == ["Neg", "LeakyRelu", "Abs", "Identity"]


def test_custom_operators_get_their_attributes_and_are_never_folded(tmp_path):
    def scaled(node, tensors):
        return [kg.compute(tensors[0].shape, lambda *at: tensors[0][at] * node.attributes["by"])]

    text = "() => (float y) <float w = {-2}> { t = my.Scale <by = 3.0> (w) y = Relu(t) }"
    path = saved(tmp_path, text)
    model = Model(path, {("", "Scale"): scaled, ("", "Relu"): lambda _, tensors: tensors})
    assert len(model.graph({}).nodes) == 2
    assert run_nodes(model, {})[0].tolist() == -6
    with pytest.raises(ModelError, match=r"'Scale_0'.*must return a list of 1"):
        Model(path, {("my", "Scale"): lambda *_: None}).graph({})


def test_names_can_be_any_text(tmp_path):
    model = parsed("(float[2, 3] x) => (float[2, 3] y) { t = Neg(x) y = Neg(t) }")
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = '*/ "é\n???'
    model.graph.node[0].name = model.graph.node[1].name = "same???"
    (path := tmp_path / "m").write_bytes(model.SerializeToString().replace(b"???", b"\xff\0\xfe"))
    assert len({node.name for node in Model(path).graph({}).nodes}) == 2
    assert run_nodes(Model(path), {"x": X})[0].tolist() == X.tolist()


def test_all_that_is_unsupported_is_listed_at_once(tmp_path):
    text = """(float[1, 1, 2, 2] x, int64[1] shape, string[1] words) => (float[4] y) <float[4] s = {1, 1, 2, 2}> {
        [first] a = Det(x)
        [second] b = Det(a)
        [mine] c = my.Fancy(b)
        [zoom] d = Resize <antialias = 1> (c, , s)
        [narrow] e = Cast <to = 17> (d)
        [flat] y = Reshape(e, shape)
    }"""
    assert refused(saved(tmp_path, text)).splitlines()[1:] == [
        "  Det: 'first', 'second'",
        "  my.Fancy: 'mine'",
        "  Resize with antialias = 1: 'zoom'",
        "  Cast to float8_e4m3fn: 'narrow'",
        "  Reshape whose input `shape` is not constant: 'flat'",
        "  an input of string: 'words'",
        "you can define an operator yourself, in a Python file that --custom names",
    ]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("[p] a = Add(x, b) [q] b = Neg(a) y = Neg(b)", "cycle: 'p' -> 'q' -> 'p'"),
        ("y = Add(x, ghost)", "nothing produces the tensor 'ghost'"),
        ("z = Neg(x)", "nothing produces the output 'y'"),
        ("y = Neg(x) y = Abs(x)", "'y' is produced twice"),
        ("x = Neg(x) y = Abs(x)", "'x' is produced twice"),
        ("[mm] y = MatMul(x, x)", "'mm' (MatMul): the shapes [2, 3] and [2, 3] cannot be multiplied"),
        ("t = Transpose(x) y = Add(x, t)", "do not broadcast"),
        ("s = Constant <value_ints = [4, -1]> () y = Reshape(x, s)", "[2, 3] cannot become [4, -1]"),
        ("s = Constant <value_ints = [99999, 99999]> () y = Tile(x, s)", "the limits are"),
        ("i = Constant <value_ints = [2]> () y = Gather(x, i)", "the index 2 is outside"),
        ("y = Softmax <axis = 2> (x)", "no axis 2"),
        ("y = Transpose(x)", "declared as float32[2, 3], but the graph gives float32[3, 2]"),
        ("y = Cast <to = 6> (x)", "the graph gives int32"),
        ("i = Cast <to = 6> (x) y = Add(x, i)", "mismatched dtypes"),
        ("y = Add(x)", "cannot have 1 inputs"),
        ("y = Where(x, , x)", "lacks its input `X`"),
        pytest.param(f"y = Concat <axis = 0> ({', '.join('x' * 256)})", "more than 256 inputs", id="wide"),
        ("y = Concat(x, x)", "lacks the attribute 'axis'"),
        ('y = Softmax <axis = "last"> (x)', "'axis' must be int"),
        ("t = Constant <value = bool {1}> () y = Dropout(x, , t)", "training mode"),
        ('y = my.F(x) } <domain: "my", opset_import: ["my" : 1]> F (a) => (b) { b = my.F(a)', "within one another"),
    ],
)
def test_an_ill_formed_graph_is_refused(tmp_path, nodes, message):
    assert message in refused(saved(tmp_path, f"(float[2, 3] x) => (float[2, 3] y) {{ {nodes} }}"))


def test_dimensions_must_be_set_and_possible(tmp_path):
    path = saved(tmp_path, "(float[n, length] x) => (float[n, length] y) { y = Neg(x) }")
    assert "'length' of the input 'x'" in refused(path, n=1)
    assert "impossible shape [1, -2]" in refused(path, n=1, length=-2)


def test_what_is_no_whole_model_is_refused(tmp_path):
    text, path = "(float[2] x) => (float[2] y) { y = Neg(x) }", tmp_path / "model.onnx"
    assert "no such file" in refused(path)
    assert "folder" in refused(tmp_path)
    whole = parsed(text).SerializeToString()
    # The last import is of a domain that the graph does not use.
    for data in (b"<html>", *(whole[:size] for size in range(1, len(whole) - 8))):
        path.write_bytes(data)
        assert "truncated" in refused(path)
    path.write_bytes(b"")
    assert "empty" in refused(path)
    assert "opset 6" in refused(saved(tmp_path, parsed(text, 6)))


def with_weights(**fields):
    model = parsed("(float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }")
    model.graph.initializer.append(TensorProto(name="w", dims=[2, 3], data_type=TensorProto.FLOAT, **fields))
    return model


def with_external(location, **entries):
    model = with_weights(data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, **entries}.items():
        model.graph.initializer[0].external_data.add(key=key, value=str(value))
    return model


@pytest.mark.parametrize("fields", [{}, {"raw_data": bytes(23)}, {"raw_data": bytes(28)}, {"float_data": [1.0]}])
def test_weights_of_the_wrong_length_are_refused(tmp_path, fields):
    assert "'w' is float32[2, 3], but its data has the wrong length" in refused(saved(tmp_path, with_weights(**fields)))


def test_external_weights_must_be_whole_and_within_the_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (tmp_path / "outside").write_bytes(X.tobytes())
    (folder / "data").write_bytes(bytes(3) + X.tobytes())
    (folder / "link").symlink_to("../outside")
    assert Model(saved(folder, with_external("data", offset=3))).graph({}).constants["w"].tolist() == X.tolist()
    assert "missing" in refused(saved(folder, with_external("other")))
    assert "too short" in refused(saved(folder, with_external("data", offset=4)))
    assert "needs 24" in refused(saved(folder, with_external("data", length=20)))
    assert "offset '-1'" in refused(saved(folder, with_external("data", offset=-1)))
    for location in ("../outside", tmp_path / "outside", "link"):
        assert "outside the model's folder" in refused(saved(folder, with_external(location)))


def test_a_snapshot_in_hugging_faces_cache_loads(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshots/main").mkdir(parents=True)
    (blobs / "a1").write_bytes(X.tobytes())
    (snapshot / "data").symlink_to("../../blobs/a1")
    (snapshot / "model.onnx").symlink_to(saved(blobs, with_external("data")))
    assert Model(snapshot / "model.onnx").graph({}).constants["w"].tolist() == X.tolist()
