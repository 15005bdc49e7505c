"""The graph passes. Nothing is compiled here: the evaluator runs the steps."""

import numpy as np
import pytest

from farm.models.network import Network
from farm.models.options import CompileOptions
from kernelgen.graph.memory import plan_memory
from kernelgen.graph.steps import steps_of
from kernelgen.machine import Cpu
from tests.fuzz import graphs, symbolic
from tests.support import networks
from tests.support.networks import Net


@pytest.mark.parametrize("seed", [*range(60), 203])
def test_a_random_graph_agrees_with_onnx_runtime(seed, tmp_path):
    graphs.check(seed, tmp_path)


def planned(path, level):
    flow = Network(CompileOptions(path, path.parent)).flow(1, level)
    return flow, steps_of(flow, level, Cpu(64, 32), {})


def test_a_convolution_its_batch_norm_and_what_follows_are_one_kernel(tmp_path):
    path = networks.residual_network(tmp_path / "net.onnx", widths=[8], blocks=4, size=6)
    assert {len(step.nodes) for step in planned(path, 0)[1]} <= {0, 1}
    for level in (1, 2):
        flow, steps = planned(path, level)
        block = [["Conv", "Relu"], ["Conv", "Add", "Relu"]]
        ops = [[node.op for node in step.nodes] for step in steps]
        assert ops[:9] == [["Conv", "Relu"], *block * 4] and len(ops) <= 11
        assert len({step.operator for step in steps[:9]}) == 3
        arena = plan_memory(flow, steps, [()] * len(steps))
        assert max(arena.live_bytes) <= arena.nbytes < arena.tensor_bytes / 2
    assert steps[1].outputs[0].shape == (1, 6, 6, 8)
    assert (1, 3, 3, 8, 16) in [buffer.shape for buffer in steps[1].inputs]


def test_a_chain_of_reshapes_and_transposes_costs_one_copy_or_none(tmp_path):
    net = Net()
    x = net.op("Transpose", net.op("Reshape", net.input("x", [4, 6]), [2, 2, 6]), perm=[2, 0, 1])
    back = net.op("Reshape", net.op("Transpose", x, perm=[1, 2, 0]), [24])
    assert len(planned(net.save(tmp_path / "a.onnx", x), 2)[1]) == 1
    assert planned(net.save(tmp_path / "b.onnx", back), 2)[1] == []


@pytest.mark.parametrize(
    "mixing",
    [
        lambda net, x: net.op("Softmax", x, axis=0),
        lambda net, x: net.op("Sub", x, net.op("ReduceMax", x, [0])),
        lambda net, x: net.op("Div", x, net.op("Cast", net.op("Size", x), to=1)),
        lambda net, x: net.op("Slice", x, [-1], [-99], [0], [-1]),
        lambda net, x: net.op("Reshape", net.op("Transpose", x), [-1, 4]),
        lambda net, x: net.op("MatMul", x, net.op("Transpose", x)),
        lambda net, x: net.op("Trilu", x),
    ],
)
def test_a_batch_whose_samples_meet_is_a_run_time_size(mixing, tmp_path):
    net = Net()
    path = net.save(tmp_path / "net.onnx", mixing(net, net.input("x", ["N", 4])))
    network = Network(CompileOptions(path, tmp_path))
    assert "'N' cannot be run in slices" in network.notes[0]
    x = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    networks.require_agreement(path, {"x": x}, symbolic.interpreted(network, [x]))


@pytest.mark.parametrize(
    ("size", "pads", "plane", "batch"),
    [(3, [1] * 4, (13, 18), 1), (3, [0, 2, 0, 1], (6, 7), 5), (5, [0] * 4, (20, 16), 2)],
)
def test_winograd_gives_the_convolution_in_fewer_multiplications(size, pads, plane, batch, tmp_path):
    net = Net()
    y = net.op("Conv", net.input("x", [batch, 48, *plane]), net.weights(70, 48, size, size), net.weights(70), pads=pads)
    network = Network(CompileOptions(path := net.save(tmp_path / "net.onnx", y), tmp_path))
    x = np.random.default_rng(0).normal(size=(batch, 48, *plane)).astype(np.float32)
    networks.require_agreement(path, {"x": x}, graphs.interpreted(network.flow(1, 2), 2, Cpu(), {}, x), 1e-5)
    fast, direct = (
        sum(step.flops for step in steps_of(network.flow(1, 2), 2, Cpu(), {}, its)) for its in (False, True)
    )
    assert fast < 0.7 * direct
