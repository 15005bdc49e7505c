"""Models whose `If` takes its branch from an input."""

import json
import subprocess

import numpy as np
import onnx
import pytest
from onnx import helper

from farm.models.merged import network_of
from farm.models.options import CompileOptions
from kernelgen.graph.nodes import ModelError
from tests.support import tools
from tests.support.networks import Net, compiled, normal, require_agreement


def merged(path, branch):
    """`branch` adds to a network that has all the inputs, and gives its outputs."""
    graphs = {}
    for key, value in (("else_branch", False), ("then_branch", True)):
        model = onnx.load((net := Net()).save(path, *branch(net, value)))
        inputs = [*model.graph.input, helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])]
        graphs[key] = helper.make_graph(model.graph.node, key, [], model.graph.output, model.graph.initializer)
    outputs = [onnx.ValueInfoProto(name=f"y{at}") for at in range(len(model.graph.output))]
    choice = helper.make_node("If", ["use_cache_branch"], [each.name for each in outputs], **graphs)
    model.graph.CopyFrom(helper.make_graph([choice], "merged", inputs, outputs))
    onnx.save(model, path)
    return path


def decoder(net, has_past):
    """The first step also projects an encoder's states, for which the later ones give an empty constant."""
    x, mask = net.input("x", ["batch", "length", 8]), net.input("mask", ["batch", "total"])
    past, states = net.input("past", ["batch", "kept", 8]), net.input("states", ["batch", "source", 8])
    present = new = net.dense(x, 8, 8)
    if has_past:
        present = net.op("Concat", past, new, axis=1)
    scores = net.op("MatMul", new, net.op("Transpose", present, perm=[0, 2, 1]))
    y = net.op("MatMul", net.op("Softmax", net.op("Add", scores, net.op("Unsqueeze", mask, [1]))), present)
    return y, present, net.op("Identity", np.zeros((0, 1, 8), "f4")) if has_past else net.dense(states, 8, 8)


def step(past, count, has_past):
    batch, total = len(past), count + past.shape[1] * has_past
    data = {"x": normal(batch, count, 8) + total, "mask": normal(batch, total), "past": past}
    return data | {"states": normal(batch, 3, 8), "use_cache_branch": np.array([has_past])}


def test_one_library_serves_both_branches_and_grows_the_cache_in_place(tmp_path):
    model, _ = compiled(path := merged(tmp_path / "m.onnx", decoder), "c")
    caches, copies = [normal(2, 0, 8)], []
    for count, has_past in ((5, False), (1, True), (3, True), (2, False), (1, True)):
        require_agreement(path, inputs := step(caches[-1], count, has_past), found := model(**inputs))
        caches.append(found[1])
        copies.append(found[1].copy())
    assert [np.shares_memory(caches[1], each) for each in caches[2:]] == [True, True, False, False]
    assert all((cache == copy).all() for cache, copy in zip(caches[1:], copies, strict=True))
    require_agreement(path, inputs := step(normal(1, 700, 8), 1, False), model(**inputs))
    with pytest.raises(ValueError, match=r"mask must have the shape \(2, 2\), not \(2, 7\)"):
        model(**step(caches[1], 2, True) | {"use_cache_branch": np.array([False])})
    with pytest.raises(ValueError, match="use_cache_branch must hold one value"):
        model(**inputs | {"use_cache_branch": np.zeros(0, bool)})


def test_wasm_takes_both_branches(tmp_path):
    def either(net, value):
        x = net.input("x", [2])
        return [net.op("Concat", x, x, axis=0) if value else net.op("Neg", x)]

    tools.require(*tools.WASM, "node")
    model, _ = compiled(merged(tmp_path / "m.onnx", either), "wasm", level=1)
    script = """
        import { readFileSync as read } from "node:fs";
        import { open } from "./model.mjs";
        const model = await open(JSON.parse(read("model.json")), read("model.wasm"), read("weights.bin"));
        const run = (flag) => model.run({ data: Float32Array.of(1, 2), shape: [2] }, { data: flag, shape: [1] });
        console.log(JSON.stringify([0, 1].map((flag) => [...run(Uint8Array.of(flag))[0].data])));
    """
    done = subprocess.run(["node", "--input-type=module", "-e", script], cwd=tmp_path / "out", capture_output=True)
    in_python = [model(np.float32([1, 2]), np.array([flag])).tolist() for flag in (False, True)]
    assert json.loads(done.stdout) == in_python == [[-1, -2], [1, 2, 1, 2]]


@pytest.mark.parametrize(
    ("op", "cause"), [("Flatten", "different types or ranks"), ("NonZero", "(?s)where use_cache_branch is false.*NonZ")]
)
def test_a_refusal_names_the_branch_or_the_output(op, cause, tmp_path):
    path = merged(tmp_path / "m.onnx", lambda net, value: [net.op("Neg" if value else op, net.input("x", [2]))])
    with pytest.raises(ModelError, match=cause):
        network_of(CompileOptions(path, tmp_path))
