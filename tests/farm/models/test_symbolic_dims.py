"""Models whose sizes are given when they run."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import farm
from farm.models import tuning
from farm.models.network import Network
from farm.models.options import CompileOptions
from farm.models.plans import Part
from kernelgen.graph.nodes import ModelError
from tests.fuzz import symbolic
from tests.support import standin, tools
from tests.support.networks import Net, compiled, normal, require_agreement
from tests.support.project import KERNELS


def decoder(path):
    """As exporters write one: the mask has a dimension of its own, and the positions are a slice of a table."""
    net = Net()
    tokens, mask = net.input("tokens", ["batch", "length"], "int64"), net.input("mask", ["batch", "total"])
    past = net.input("past", ["batch", 2, "kept", 4])
    start, count = net.op("Shape", past, start=2, end=3), net.op("Shape", tokens, start=1)
    end = net.op("Add", start, count)
    x = net.op(
        "Add", net.op("Gather", net.weights(11, 8), tokens), net.op("Slice", net.weights(300, 8), start, end, [0])
    )
    heads = net.op("Transpose", net.op("Reshape", x, net.op("Concat", [0], count, [2, -1], axis=0)), perm=[0, 2, 1, 3])
    present = net.op("Concat", past, heads, axis=2)
    own, every = (net.op("Range", first, net.op("Squeeze", end), 1) for first in (net.op("Squeeze", start), 0))
    is_seen = net.op("LessOrEqual", every, net.op("Unsqueeze", own, [1]))
    scores = net.op("MatMul", heads, net.op("Transpose", present, perm=[0, 1, 3, 2]))
    scores = net.op("Where", is_seen, net.op("Add", scores, net.op("Unsqueeze", mask, [1, 2])), -1e9)
    return net.save(path, net.op("MatMul", net.op("Softmax", scores), present), present)


def step(past, count):
    batch, _, kept, _ = past.shape
    tokens = np.random.default_rng(kept + count).integers(11, size=(batch, count))
    return {"tokens": tokens, "mask": normal(batch, kept + count), "past": past}


@pytest.fixture(scope="module")
def decoding(tmp_path_factory):
    path = decoder(tmp_path_factory.mktemp("decoder") / "m.onnx")
    return path, *compiled(path, "c")


def test_one_library_serves_every_length(project, farm_here):
    net = Net()
    path = net.save(
        project.folder / "m.onnx", net.op("MatMul", net.input("x", ["batch", "*/ seq", 8]), net.weights(8, 8))
    )
    assert farm_here("compile", path, "--to", "out")["dims"] == {"*/ seq": {"least": 1, "most": 2048, "step": 1}}
    model = farm.load("out")
    for shape in [(1, 1, 8), (6, 13, 8), (2, 2048, 8), (0, 5, 8)]:
        require_agreement(path, {"x": (x := normal(*shape))}, model(x))
    for shape, cause in [
        ((1, 2049, 8), r"seq is 2049 in x, but the model was compiled for 1\.\.2048"),
        ((1, 0, 8), "seq is 0"),
        ((1, 4, 7), r"x must have the shape \(1, 4, 8\), not \(1, 4, 7\)"),
        ((4, 8), r"x must have the shape \(batch, \*/ seq, 8\)"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model(normal(*shape))
    with pytest.raises(TypeError, match="float64"):
        model(np.ones((1, 4, 8)))
    for wrong in ("9..8", "0..0", "1..", "1..9999999999"):
        assert "--dim" in farm_here("compile", path, "--to", "out", "--dim", f"*/ seq={wrong}", status=2)


def test_the_operators_decide_how_dimensions_are_related_and_limited(decoding):
    _, model, manifest = decoding
    assert {name: (its["least"], its["most"]) for name, its in manifest["dims"].items()} == {
        "length": (1, 300),
        "kept": (0, 299),
    }
    with pytest.raises(ValueError, match=r"mask must have the shape \(1, 5\), not \(1, 6\)"):
        model(**step(normal(1, 2, 2, 4), 3) | {"mask": normal(1, 6)})
    with pytest.raises(ValueError, match=r"needs (kept \+ length|length \+ kept) <= 300"):
        model(**step(normal(1, 2, 200, 4), 101))


def test_a_cache_grows_in_place_and_earlier_results_stay(decoding):
    path, model, _ = decoding
    caches, copies = [np.zeros((2, 2, 0, 4), np.float32)], []
    for count in (5, 1, 1, 3, 200, 1, 89):
        require_agreement(path, inputs := step(caches[-1], count), found := model(**inputs))
        caches.append(found[1])
        copies.append(found[1].copy())
    assert np.shares_memory(caches[1], caches[4]) and not caches[4].flags.writeable
    for past in (caches[2], caches[4][:, :, :8], caches[6][::-1], caches[5][1:]):  # as a beam search branches
        require_agreement(path, inputs := step(past, 2), model(**inputs))
    assert all((cache == copy).all() for cache, copy in zip(caches[1:], copies, strict=True))


def test_fused_attention_grows_its_cache_in_place_unless_a_sample_steps_back(tmp_path):
    net = Net()
    x, mask = net.input("x", ["batch", "length", 32]), net.input("mask", ["batch", "total"], "int32")
    past = [net.input(name, ["batch", 1, "kept", 8]) for name in "kv"]
    lasts = net.op("Sub", net.op("ReduceSum", mask, [1], keepdims=0), np.int32(1))
    total = net.op("Cast", net.op("Gather", net.op("Shape", mask), 1), to=6)
    heads = {"num_heads": 2, "kv_num_heads": 1, "domain": "com.microsoft", "more": ["keys", "values"]}
    y = net.op("GroupQueryAttention", x, "", "", *past, lasts, total, **heads)
    model, _ = compiled(path := net.save(tmp_path / "m.onnx", y, "keys", "values"), "c")
    results = [[None, *[np.zeros((1, 1, 0, 8), np.float32)] * 2]]
    for count, seen in ((4, 4), (1, 5), (1, 6), (1, 4)):
        _, keys, values = results[-1]
        before, mask = keys.copy(), np.int32([np.arange(keys.shape[2] + count) < seen])
        inputs = {"x": normal(1, count, 32) + seen, "mask": mask, "k": keys, "v": values}
        results.append(model(**inputs))
        require_agreement(path, inputs, results[-1])
        assert (keys == before).all()
    assert [np.shares_memory(results[1][1], each[1]) for each in results[2:]] == [True, True, False]


def test_a_c_program_decodes_in_place(decoding, tmp_path):
    path, model, _ = decoding
    out = path.with_name("out")
    build = ["cc", "-Wall", "-Werror", KERNELS / "decodes.c", "-I", out, out / "model.so", "-o", tmp_path / "main"]
    subprocess.run(build, check=True)
    done = subprocess.run([tmp_path / "main", out / "weights.bin"], capture_output=True, check=True)
    inputs = {"tokens": np.arange(6)[None], "mask": np.zeros((1, 6), np.float32), "past": normal(1, 2, 0, 4)}
    last = model(**inputs)[0][:, :, -1]
    np.testing.assert_allclose(np.frombuffer(done.stdout, np.float32), last.ravel(), 1e-5)
    assert done.stderr.decode().splitlines() == [
        "v23 must have the shape (1, 2, 1, 4), not (1, 2, 2, 4)",
        "the model has symbolic dimensions, so it needs the call that takes shapes",
    ]


def test_a_cache_is_found_where_no_rows_may_be_added_or_they_have_its_form(tmp_path):
    net = Net()
    x, past = net.input("x", [1, "length", 4]), net.input("past", [1, "kept", 4])
    path = net.save(tmp_path / "m.onnx", net.op("Concat", past, net.op("Relu", x), axis=1))
    for dims, least in (({}, 1), ({"length": range(5)}, 0)):
        found = Network(CompileOptions(path, tmp_path, dims=dims)).dimensions.description()
        assert found["caches"] == [{"input": 1, "output": 0, "axis": 1}]
        assert [its["least"] for its in found["dims"].values()] == [least, 0]


def test_a_short_table_of_positions_leaves_the_batch_unlimited(tmp_path):
    net = Net()
    x = net.input("x", ["batch", "length", 4])
    positions = net.op("Range", 0, net.op("Gather", net.op("Shape", x), 1), 1)
    path = net.save(tmp_path / "m.onnx", net.op("Add", x, net.op("Gather", net.weights(20, 4), positions)))
    network = Network(CompileOptions(path, tmp_path))
    assert (network.notes, network.inputs[0].batch_axis) == ([], 0)
    assert network.dimensions.usual_shapes[0] == [1, 16, 4]


def test_a_symbolic_size_of_1_is_refused_until_it_is_fixed(tmp_path):
    net = Net()
    path = net.save(tmp_path / "m.onnx", net.op("Add", net.input("x", [2, "n"]), net.input("y", [2, "m"])))
    model, _ = compiled(path, "c", level=0)
    for n, m in ((5, 1), (1, 5)):
        with pytest.raises(ValueError, match="a size of 1 broadcasts only if the model or --dim fixes it"):
            model(normal(2, n), normal(2, m))
    inputs, network = {"x": normal(2, 5), "y": normal(2, 1)}, Network(CompileOptions(path, tmp_path, dims={"m": 1}))
    require_agreement(path, inputs, symbolic.interpreted(network, list(inputs.values())))


def test_handles_share_their_weights(tmp_path):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    net = Net()
    table = net.weights(1 << 13, 512)
    path = net.save(tmp_path / "m.onnx", net.op("Gather", table, net.input("x", [2], "int64")))
    first, before = compiled(path, "c")[0], resident()
    others = [farm.load(tmp_path / "out") for _ in range(4)]
    assert resident() - before < 8 << 20
    first.close()
    for model in others:
        require_agreement(path, {"x": (x := np.array([1, -1]))}, model(x))
        model.close()
    require_agreement(path, {"x": x}, farm.load(tmp_path / "out")(x))


def test_a_skip_connection_limits_an_image_to_the_sizes_that_fit(tmp_path):
    net = Net()
    x = net.input("x", [1, 2, "height", 4])
    down = net.op("MaxPool", x, kernel_shape=[4, 1], strides=[4, 1])
    path = net.save(tmp_path / "m.onnx", net.op("Add", x, net.op("Resize", down, "", np.float32([1, 1, 4, 1]))))
    network = Network(CompileOptions(path, tmp_path, dims={"height": range(1, 31)}))
    assert network.notes == ["the model's operators limit height to 4..28 in steps of 4"]
    require_agreement(path, {"x": (image := normal(1, 2, 12, 4))}, symbolic.interpreted(network, [image]))
    with pytest.raises(ModelError, match="do not broadcast"):
        Network(CompileOptions(path, tmp_path, dims={"height": range(5, 8)}))


def test_default_limits_shrink_until_the_tensors_fit_and_given_ones_do_not(tmp_path):
    net = Net()
    path = net.save(tmp_path / "m.onnx", net.op("Relu", net.input("x", [1, "height", "width", 1024])))
    assert Network(CompileOptions(path, tmp_path)).dimensions.description()["dims"]["width"]["most"] == 1024
    with pytest.raises(ModelError, match="give --dim lower limits"):
        Network(CompileOptions(path, tmp_path, dims=dict.fromkeys(("height", "width"), range(1, 2049))))


@pytest.mark.parametrize("seed", range(10))
def test_a_random_network_takes_any_image(seed, tmp_path):
    symbolic.check(seed, tmp_path)


@pytest.mark.parametrize(("target", "seed"), [*(("c", seed) for seed in range(20, 30)), ("metal", 30), ("wasm", 31)])
def test_a_random_network_compiles_for_any_image(target, seed, tmp_path):
    tools.require_for("metal-check" if target == "metal" else target)
    symbolic.check(seed, tmp_path, target)


def test_winograd_and_strides_on_images_of_any_size(tmp_path):
    net = Net()
    y = net.conv(net.op("Relu", net.conv(net.input("x", ["N", 32, "height", "width"]), 32, 32, 3)), 32, 16, 3, 2)
    model, manifest = compiled(
        path := net.save(tmp_path / "m.onnx", y), "c", dims=dict.fromkeys(("height", "width"), range(1, 41))
    )
    assert manifest["targets"]["c"]["direct_steps"]
    for sizes in [(1, 1), (7, 30), (40, 5)]:
        require_agreement(path, {"x": (x := normal(2, 32, *sizes))}, model(x))


ON_A_DEVICE = """
import sys, farm, numpy as np
from tests.support.device import to_device, to_host
model, other = (farm.load("out", target=sys.argv[1]) for _ in range(2))
other.close()
np.savez("y.npz", *(found := model(**(inputs := dict(np.load("x.npz"))))))
if sys.argv[1] == "cuda" and inputs["past"].size:
    assert (to_host(model(*map(to_device, inputs.values()))[0]) == found[0]).all()
"""


@pytest.mark.parametrize("target", ["cuda", "opencl"])
def test_a_gpu_decodes(target, project, farm_here):
    tools.require_for(target)
    path = decoder(project.folder / "m.onnx")
    farm_here("compile", path, "--to", "out", "--target", target, "--dim", "length=1..40,kept=0..24")
    for inputs in (step(normal(1, 2, 0, 4), 35), step(normal(2, 2, 9, 4), 1)):
        np.savez(project.folder / "x.npz", **inputs)
        project.farm("-c", ON_A_DEVICE, target, program=[sys.executable], env=standin.environment())
        require_agreement(path, inputs, list(np.load(project.folder / "y.npz").values()))


def test_node_passes_shapes(tmp_path):
    tools.require(*tools.WASM, "node")
    model, _ = compiled(path := decoder(tmp_path / "m.onnx"), "wasm", level=1)
    script = """
        import { readFileSync as read } from "node:fs";
        import { open } from "./model.mjs";
        const model = await open(JSON.parse(read("model.json")), read("model.wasm"), read("weights.bin"));
        const [y] = model.run({ data: BigInt64Array.of(3n, 4n), shape: [1, 2] },
            { data: new Float32Array(3), shape: [1, 3] }, { data: new Float32Array(8).fill(1), shape: [1, 2, 1, 4] });
        console.log(JSON.stringify([y.shape, [...y.data]]));
    """
    done = subprocess.run(["node", "--input-type=module", "-e", script], cwd=tmp_path / "out", capture_output=True)
    shape, values = json.loads(done.stdout)
    inputs = {"tokens": np.array([[3, 4]]), "mask": np.zeros((1, 3), "f4"), "past": np.ones((1, 2, 1, 4), "f4")}
    require_agreement(path, inputs, [np.float32(values).reshape(shape), model(**inputs)[1]])


def test_a_custom_function_gets_the_sizes(project, farm_here):
    custom, net = KERNELS / "custom/operators.py", Net()
    y = net.op("Swish", net.input("x", ["N", "columns"]), domain="ours", beta=0.5)
    path = net.save(project.folder / "m.onnx", net.op("Shift", y, domain="ours", by=-2, gain=3.0))
    farm_here("compile", path, "--to", "out", "--custom", custom, "--dim", "columns=3..40")
    x = normal(3, 7)
    np.testing.assert_allclose(farm.load("out")(x), 3 * np.roll(x / (1 + np.exp(-0.5 * x)), -2, 1), 1e-5)


def test_int8_is_calibrated_at_one_length_and_serves_others(project, farm_here):
    net = Net()
    path = net.save(project.folder / "m.onnx", net.dense(net.input("x", ["batch", "length", 32]), 32, 16))
    np.save("samples.npy", normal(6, 50, 32))
    assert farm_here("compile", path, "--to", "out", "--int8", "samples.npy")["int8"]["products"] == 1
    require_agreement(path, {"x": (x := normal(2, 9, 32))}, farm.load("out")(x), 0.05)


@pytest.mark.parametrize("target", ["c", "metal", "wasm"])
def test_each_size_runs_one_of_an_operators_winners(target, tmp_path, monkeypatch):
    def recall(_, plan):
        for piece in plan.pieces.values():
            piece.parts = [Part("s0 <= 3 or s0 >= 9 and s0 <= 11", {}, []), Part("s0 >= 4 and s0 <= 6", {}, [])]

    tools.require_for("metal-check" if target == "metal" else target)
    monkeypatch.setattr(tuning, "recall", recall)
    net = Net()
    path = net.save(tmp_path / "m.onnx", net.op("Softmax", net.input("x", [1, "length", 8])))
    model, manifest = compiled(path, target, dims={"length": range(1, 20)})
    assert sum(name.startswith(f"{target}/reduce") for name in manifest["files"]) == 3
    for length in (3, 4, 7, 9, 12):
        require_agreement(path, {"x": (x := normal(1, length, 8) * length)}, model(x))


def test_an_operator_is_tuned_with_its_run_time_size(project):
    net = Net()
    path = net.save(project.folder / "m.onnx", net.dense(net.input("x", [1, "length", 48]), 48, 48))
    options = "--time", "60s", "--trials", 3, "--dim", "length=1..5000"
    (only,) = project.json("compile", path, "--to", "out", *options)["targets"]["c"]["steps"]
    assert only["tuned"]["evidence"] == "measured"
    assert {trial["status"] for trial in project.searched()} == {"ok"}
    parts = only["tuned"]["parts"]
    assert {1, 7, 4096} <= {sizes["s0"] for part in parts for sizes in part["checked_at"]}
    assert not any(eval(part["when"], {"s0": 4097}) for part in parts)
    for length in (1, 7, 16, 100, 4096, 4097):
        require_agreement(path, {"x": (x := normal(1, length, 48))}, farm.load(project.folder / "out")(x))
