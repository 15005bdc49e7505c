"""The operators of ONNX Runtime's own domain, against it."""

import numpy as np
import pytest

from kernelgen.graph.nodes import ModelError
from kernelgen.onnx.reading import Model
from tests.support import networks, node_cases
from tests.support.node_cases import one_node

RANDOM = np.random.default_rng(0)


def levels(*shape, dtype=np.uint8, most=256):
    return (RANDOM.integers(0, most, shape) - most // 2 * (dtype == np.int8)).astype(dtype)


def real(*shape, scale=1):
    return RANDOM.normal(0, scale, shape).astype(np.float32)


def data(*values, dtype=np.int32):
    return [np.array(values, dtype)]


def grid(scale, zero, dtype=np.uint8):
    return np.array(scale, np.float32), np.array(zero, dtype)


def grouped(count, past, totals, *more, packed=False, **attributes):
    given = [[real(2, count, 128)], None, None] if packed else [[real(2, count, size)] for size in (64, 32, 32)]
    cache = [[real(2, 2, past, 16)] for _ in "kv"]
    lengths = [data(*(total - 1 for total in totals)), [np.array(past + count, np.int32)]]
    return (
        "GroupQueryAttention",
        [*given, *cache, *lengths, *more],
        3,
        {"num_heads": 4, "kv_num_heads": 2, **attributes},
    )


def nbits(depth, block, *more, bits=4, **attributes):
    count = -(-depth // block)
    given = [[real(2, 3, depth)], levels(5, count, block * bits // 8), real(5 * count), *more]
    return "MatMulNBits", given, 1, {"K": depth, "N": 5, "bits": bits, "block_size": block, **attributes}


X, U, HEADS = [real(2, 3, 8)], [levels(2, 3, 4, 4)], {"num_heads": 2}
TABLES, SMALL = [real(9, 8), real(9, 8)], levels(8, 5, dtype=np.int8, most=128)
CASES = [
    grouped(3, 0, [3, 3]),
    grouped(1, 4, [5, 3], *TABLES, do_rotary=1),
    grouped(1, 4, [5, 4], *TABLES, packed=True, do_rotary=1, rotary_interleaved=1, softcap=2.0, scale=0.3),
    grouped(5, 0, [5, 5], local_window_size=2),
    grouped(1, 4, [5, 5], None, None, None, [real(2, 1, 1, 5)], local_window_size=3),
    ("MultiHeadAttention", [X, [real(2, 4, 8)], [real(2, 4, 6)], real(22), data(4, 2)], 1, HEADS),
    (
        "MultiHeadAttention",
        [X, X, X, None, [levels(2, 5, dtype=np.int32, most=2) | 1], [real(1, 2, 3, 5)], (2, 2, 2, 4), (2, 2, 2, 4)],
        3,
        {**HEADS, "unidirectional": 1},
    ),
    ("MultiHeadAttention", [X, (2, 2, 5, 4), (2, 2, 5, 4)], 1, {**HEADS, "scale": 0.2}),
    ("Attention", [X, real(8, 24), real(24), data([1, 1, 0], [0, 1, 1])], 1, HEADS),
    ("Attention", [X, real(8, 20), real(20), data(3, 3, 0, 1)], 1, {**HEADS, "qkv_hidden_sizes": [8, 8, 4]}),
    ("Attention", [X, real(8, 24), real(24), None, (2, 2, 2, 4, 4)], 2, {**HEADS, "unidirectional": 1}),
    ("RotaryEmbedding", [(2, 3, 32), data([0, 1, 2], [8, 3, 5], dtype=np.int64), *TABLES], 1, {}),
    (
        "RotaryEmbedding",
        [(2, 2, 3, 20), data(4, dtype=np.int64), *TABLES],
        1,
        {**HEADS, "interleaved": 1, "rotary_embedding_dim": 16},
    ),
    ("SimplifiedLayerNormalization", [X, real(8)], 1, {"epsilon": 0.1}),
    ("SkipLayerNormalization", [X, (1, 3, 8), real(8), real(8), real(8)], [0, 3], {"epsilon": 0.1}),
    ("SkipSimplifiedLayerNormalization", [X, (2, 3, 8), real(8), real(8)], [0, 3], {}),
    (
        "EmbedLayerNormalization",
        [data([1, 8, 0]), data([0, 1, 1]), *TABLES, real(2, 8), real(8), real(8), data([1, 1, 0])],
        3,
        {},
    ),
    ("Gelu", [X], 1, {}),
    ("BiasGelu", [X, real(8)], 1, {}),
    ("FastGelu", [X, real(8)], 1, {}),
    ("QuickGelu", [X], 1, {"alpha": 1.5}),
    ("FusedMatMul", [(3, 2, 4), (2, 5, 4)], 1, {"alpha": 0.5, "transBatchA": 1, "transB": 1}),
    nbits(64, 32),
    nbits(40, 16, levels(5, 2), None, real(5)),
    nbits(32, 16, real(5, 2)),
    nbits(64, 32, levels(5, 2), bits=8),
    nbits(64, 32, bits=2),
    nbits(64, 32, levels(5), accuracy_level=4),
    ("GatherBlockQuantized", [levels(6, 24), data([5, -1], [0, 2]), real(6, 3), levels(6, 2)], 1, {"block_size": 16}),
    ("GatherBlockQuantized", [levels(6, 32), data(3, 1), real(6, 2)], 1, {"block_size": 16, "bits": 8}),
    ("QuantizeLinear", [X, *grid(1e-3, 9, np.uint16)], 1, {}),
    ("DequantizeLinear", [U, real(3), levels(3)], 1, {"axis": 1}),
    (
        "QGemm",
        [
            [levels(3, 8)],
            *grid(0.1, 99),
            SMALL.T.copy(),
            real(5),
            np.zeros(5, np.int8),
            levels(5, dtype=np.int32),
            *grid(9, 99),
        ],
        1,
        {"transB": 1},
    ),
    ("QGemm", [[levels(8, 3)], *grid(0.1, 99), levels(8, 5), *grid(0.1, 7)], 1, {"transA": 1, "alpha": 0.5}),
    ("MatMulIntegerToFloat", [[levels(2, 3, 8)], SMALL, real(1), real(5), levels(1), None, real(5)], 1, {}),
    ("DynamicQuantizeMatMul", [X, levels(8, 5), real(5), levels(5), real(5)], 1, {}),
    ("QLinearAdd", [U, *grid(0.11, 99), levels(4), *grid(0.23, 9), *grid(0.37, 50)], 1, {}),
    ("QLinearMul", [U, *grid(0.11, 99), U, *grid(0.23, 9), *grid(3.7, 50)], 1, {}),
    ("QLinearSigmoid", [U, *grid(0.03, 99), *grid(1 / 256, 0)], 1, {}),
    ("QLinearLeakyRelu", [U, *grid(0.03, 99), *grid(0.023, 30)], 1, {"alpha": 0.2}),
    ("QLinearWhere", [[levels(4, 4) > 99], U, *grid(0.11, 99), U, *grid(0.23, 9), *grid(0.37, 50)], 1, {}),
    ("QLinearSoftmax", [U, *grid(0.03, 99), *grid(1 / 256, 0)], 1, {"opset": 13, "axis": 1}),
    ("QLinearGlobalAveragePool", [U, *grid(0.03, 99), *grid(0.023, 30)], 1, {}),
    ("QLinearAveragePool", [U, *grid(0.03, 99), *grid(0.023, 30)], 1, {"kernel_shape": [3, 3], "pads": [1] * 4}),
    ("QLinearConcat", [*grid(0.37, 50), U, *grid(0.11, 99), U, *grid(0.23, 9)], 1, {"axis": -1}),
]


def of_runtime(folder, op, inputs, outputs, attributes):
    domain = "" if op == "SimplifiedLayerNormalization" else "com.microsoft"
    return one_node(folder, op, inputs, 21, outputs, domain, attributes)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_it_agrees_with_onnx_runtime(case, tmp_path):
    path, feed = of_runtime(tmp_path, *case)
    networks.require_agreement(path, feed, node_cases.run_nodes(Model(path), feed))


def test_each_has_a_case():
    assert {case[0] for case in CASES} == {op.removeprefix("com.microsoft.") for op in node_cases.OF_RUNTIME}


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (grouped(1, 4, [5, 5], smooth_softmax=1), "GroupQueryAttention with smooth_softmax = 1"),
        (grouped(1, 4, [5, 5], of_a_later_release=1), "with of_a_later_release = 1"),
        (grouped(1, 4, [5, 5], None, None, None, None, real(4)), "with its input 11"),
        (grouped(1, 4, [5, 5], num_heads="4"), "with num_heads = '4'"),
        (grouped(1, 4, [5, 5], num_heads=0), "cannot be split into 0 heads"),
        (("MatMulNBits", nbits(64, 32)[1], 1, {"K": 64, "N": 5}), "lacks the attribute 'block_size'"),
        (nbits(64, 32, K=32), r"K = 32, N = 5 and blocks of 32 do not suit the shape \[2, 3, 64\]"),
        (nbits(64, 32, N=6), "cannot become"),
    ],
)
def test_what_would_change_the_result_is_refused(case, cause, tmp_path):
    with pytest.raises(ModelError, match=cause):
        Model(of_runtime(tmp_path, *case)[0]).graph({})
