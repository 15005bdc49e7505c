"""Fused attention against NumPy and ONNX Runtime, with what it skips and what it stores."""

import math
import tracemalloc

import numpy as np
import pytest

import kernelgen as kg
from farm.models.network import Network
from farm.models.options import CompileOptions
from kernelgen.compiler import programs, source_of
from kernelgen.compute import evaluator
from kernelgen.compute.attention import attentions
from kernelgen.compute.tensor import size
from kernelgen.compute.tracing import trace
from kernelgen.derive.space import derive_schedule
from kernelgen.errors import DefinitionError, ScheduleError
from kernelgen.expr.nodes import TRUE
from kernelgen.graph.nodes import ModelError
from kernelgen.graph.steps import steps_of
from kernelgen.ir.statements import Allocate
from kernelgen.machine import Cpu
from tests.fuzz import running, sizes
from tests.support import networks
from tests.support.compiled import CPU, GPU, Compiled, of_kind, stores_run
from tests.support.networks import Net

LOWEST = float(np.finfo(np.float32).min)
MASKS = {
    "causal": lambda x, i, j, _: kg.where(j <= i, x, -math.inf),
    "added": lambda x, i, j, _: x + kg.where(j > i, -1e9, 0.0),
    "padded": lambda x, i, j, kept: x + kg.where((j <= i) & kept[j], 0.0, LOWEST),
    "weak": lambda x, i, j, _: kg.where(j <= i, x, -3.0),
    "none": lambda x, *_: x,
}


def attention(length, mask="causal", depth=8, also=lambda tensors: []):
    q, k, v = (kg.placeholder((2, length, depth), name=name) for name in "qkv")
    kept, c, n = kg.placeholder(length, "bool", name="kept"), kg.reduce_axis(depth), kg.reduce_axis(length)
    square = (2, length, length)
    score = kg.compute(square, lambda h, i, j: MASKS[mask](kg.sum(q[h, i, c] * k[h, j, c], c), i, j, kept))
    top = kg.compute(square[:2], lambda h, i: kg.max(score[h, i, n], n))
    power = kg.compute(square, lambda h, i, j: kg.exp(score[h, i, j] - top[h, i]))
    weight = kg.compute(square, lambda h, i, j: power[h, i, j] / kg.sum(power[h, i, n], n))
    y = kg.compute(q.shape, lambda h, i, d: kg.sum(weight[h, i, n] * v[h, n, d], n), name="y")
    return [q, k, v, kept, *also(weight), y]


def expected(q, k, v, is_seen, hidden=-np.inf):
    scores = np.where(is_seen, q @ k.swapaxes(1, 2), np.float32(hidden))
    weights = np.exp(scores - scores.max(2, keepdims=True))
    return weights / weights.sum(2, keepdims=True) @ v


def scheduled(operator, machine=CPU, **config):
    do = derive_schedule(operator, machine, {"KEYS": 12, "UNROLL": 1, **config})
    assert do.steps[0].action == "online_softmax"
    return do.state


def test_one_kernel_serves_any_length_and_rows_that_see_no_key():
    operator = trace(attention(length := size("L", 1, 100), "padded"), [length])
    source = source_of(scheduled(operator), "kernel")
    inputs = running.random_inputs(sizes.operator_at(operator, {"L": 43}))
    inputs["q"] *= 30  # so that the largest score changes by much from block to block
    inputs["kept"][:5] = False
    for count in (43, 3):
        given = {
            name: np.ascontiguousarray(its[:, :count] if its.ndim > 1 else its[:count]) for name, its in inputs.items()
        }
        fixed = sizes.operator_at(operator, {"L": count})
        found = running.run_c(source, fixed, given, sizes={"size_L": count})["y"]
        q, k, v, kept = given.values()
        np.testing.assert_allclose(found, expected(q, k, v, np.tri(count, dtype=bool) & kept, LOWEST), atol=1e-4)


def test_on_a_gpu():
    operator = trace(attention(37, depth=4))
    source, inputs = (
        source_of(scheduled(operator, GPU, y_ONLINE=True, y_KEYS=16), "kernel"),
        running.random_inputs(operator),
    )
    found, _ = running.run_cuda(source, operator, inputs, 86)
    assert (len(source.launches), source.scratch) == (1, {})
    np.testing.assert_allclose(found["y"], expected(*list(inputs.values())[:3], np.tri(37)), atol=1e-5)


def weights_computed(mask):
    (_, _), (_, program), *_ = programs(scheduled(trace(attention(96, mask, 2)), Cpu(16), VECTORS=1))
    return stores_run(program.body)["y.weights"] / (2 * 96**2)


@pytest.mark.parametrize(
    ("mask", "least", "most"), [("causal", 0.5, 0.53), ("added", 0.5, 0.53), ("padded", 0.5, 0.53), ("weak", 1, 1)]
)
def test_it_skips_just_the_keys_that_are_hidden(mask, least, most):
    assert least <= weights_computed(mask) <= most


def test_its_memory_does_not_grow_with_the_length():
    def nbytes(length):
        (_, program), *_ = programs(scheduled(trace(attention(length))))
        return sum(each.buffer.nbytes for each in of_kind(program.body, Allocate))

    assert nbytes(200_000) == nbytes(200) < 10_000


def test_scores_that_must_be_stored_have_a_limit():
    with pytest.raises(DefinitionError, match="the limits are"):
        trace(attention(200_000, also=lambda weight: [weight]))


def test_the_evaluator_does_not_store_large_scores(monkeypatch):
    monkeypatch.setattr(evaluator, "_STORED_ELEMENTS", 100_000)
    monkeypatch.setattr(evaluator, "_POINTS", 20_000)
    monkeypatch.setattr(evaluator, "_FACTOR_POINTS", 20_000)
    inputs = running.random_inputs(operator := trace(attention(600)))
    tracemalloc.start()
    found = evaluator.evaluate(operator, inputs)["y"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * 600**2 * 4
    np.testing.assert_allclose(found, expected(*list(inputs.values())[:3], np.tri(600)), atol=1e-5)


def test_a_reduction_up_to_the_query_is_a_causal_mask():
    q, k, v = (kg.placeholder((1, 30, 4), name=name) for name in "qkv")
    c = kg.reduce_axis(4)
    score = kg.compute((30, 30), lambda i, j: kg.sum(q[0, i, c] * k[0, j, c], c))

    def element(_, i, d):
        j = kg.reduce_axis(i + 1)
        power = kg.exp(score[i, j] - kg.max(score[i, j], j))
        return kg.sum(power * v[0, j, d], j) / kg.sum(power, j)

    inputs = running.random_inputs(operator := trace([q, k, v, kg.compute(q.shape, element, "y")]))
    found = running.run_c(source_of(scheduled(operator), "kernel"), operator, inputs)["y"]
    np.testing.assert_allclose(found, expected(*inputs.values(), np.tri(30)), atol=1e-5)


def test_weights_that_are_needed_as_well_are_stored():
    tensors = attention(9, also=lambda weight: [weight])
    assert "online_softmax" not in [step.action for step in derive_schedule(trace(tensors), CPU, {}).steps]
    with pytest.raises(ScheduleError, match="y is not the end of an attention"):
        Compiled(tensors, 'online_softmax("y", 4, 4)')


def test_the_step_alone_is_a_whole_schedule():
    Compiled(attention(11, "none"), 'online_softmax("y", 4, 3)').run()


@pytest.mark.parametrize("diagonal", [0, 3, -1])
def test_a_model_with_a_constant_mask(diagonal, tmp_path):
    net = Net()
    q, k, v = (net.input(name, [2, 20, 8]) for name in "qkv")
    scores = net.op("MatMul", q, net.op("Mul", net.op("Transpose", k, perm=[0, 2, 1]), 0.5))
    mask = np.where(np.tri(20, k=diagonal), 0, LOWEST).astype(np.float32)
    path = net.save(tmp_path / "net.onnx", net.op("MatMul", net.op("Softmax", net.op("Add", scores, mask)), v))
    (step,) = steps_of(Network(CompileOptions(path, tmp_path)).flow(1, 2), 2, CPU, {})
    operator = step.operator
    assert len(step.inputs) == 3
    (found,) = attentions(operator.formulas, [each.buffer for each in operator.arguments])
    assert (found.visible is TRUE) == (diagonal < 0)  # the first row then sees no key
    inputs = running.random_inputs(operator)
    result = running.run_c(source_of(scheduled(operator), "kernel"), operator, inputs)["y"]
    networks.require_agreement(path, dict(zip("qkv", inputs.values(), strict=True)), result)


# Each gives a weight from its power, its row's total and largest score, and whether its key is seen.
BLIND_ROWS = {
    "cleared where hidden": (False, lambda power, total, top, is_seen: kg.where(is_seen, power / total, 0)),
    "cleared before dividing": (False, lambda power, total, top, is_seen: kg.where(is_seen, power, 0) / total),
    "by the total": (True, lambda power, total, top, is_seen: kg.where(total > 0, power / total, 0)),
    "by the top": (False, lambda power, total, top, is_seen: kg.where(top == -math.inf, 0, power / total)),
    "an epsilon": (True, lambda power, total, top, is_seen: power / (total + 1e-9)),
    "an epsilon alone": (False, lambda power, total, top, is_seen: power / (total + 1e-9)),
}


@pytest.mark.parametrize(
    ("form", "dtype"), [*((form, "float32") for form in BLIND_ROWS), ("cleared where hidden", "float16")]
)
def test_a_row_that_sees_no_key_gets_what_its_formula_says(form, dtype):
    is_guarded, weight = BLIND_ROWS[form]
    q, k, v = (kg.placeholder((3, 4), dtype, name) for name in "qkv")
    c, n = kg.reduce_axis(4), kg.reduce_axis(3)
    score = kg.compute((3, 3), lambda i, j: kg.where(j < i, kg.sum(q[i, c] * k[j, c], c), -math.inf))
    top = kg.compute(3, lambda i: kg.max(score[i, n], n))
    shift = kg.compute(3, lambda i: kg.where(top[i] == -math.inf, 0, top[i])) if is_guarded else top
    power = kg.compute((3, 3), lambda i, j: kg.exp(score[i, j] - shift[i]))
    total = kg.compute(3, lambda i: kg.sum(power[i, n], n))
    y = kg.compute((3, 4), lambda i, d: kg.sum(weight(power[i, n], total[i], top[i], n < i) * v[n, d], n), "y")
    operator = trace([q, k, v, y])
    (found,) = attentions(operator.formulas, [each.buffer for each in operator.arguments])
    Compiled([q, k, v, y], f'online_softmax("{found.head.buffer.name}", 2, 2)').run()


def test_a_models_scores_have_a_limit_only_if_they_are_stored(tmp_path):
    def steps(between, level=2):
        net = Net()
        q, k, v = (net.input(name, [1, "length", 8]) for name in "qkv")
        scores = net.op("MatMul", q, net.op("Transpose", k, perm=[0, 2, 1]))
        path = net.save(tmp_path / "net.onnx", net.op("MatMul", net.op(between, scores), v))
        network = Network(CompileOptions(path, tmp_path, dims={"length": range(1, 65_537)}))
        return steps_of(network.flow(1, level), level, CPU, {})

    assert len(steps("Softmax")) == 1
    for unfused in (("Relu",), ("Softmax", 0)):
        with pytest.raises(ModelError, match=r"MatMul.* the limits are .* give --dim lower limits"):
            steps(*unfused)
