"""Which instructions each GPU gets, and the INT6 format."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelgen import int6, library
from kernelgen.compiler import source_of
from kernelgen.compute.evaluator import evaluate
from kernelgen.compute.tracing import trace
from kernelgen.derive.space import derive_schedule, derive_space
from kernelgen.sparse.definition import int6_sparse_matmul
from kernelgen.sparse.kernel import SparseKernel
from tests.fuzz import running
from tests.fuzz.products import SparseCase, gpu_of


@pytest.mark.parametrize(
    ("capability", "dtype", "instruction"),
    [
        (75, "float16", "m16n8k8"),
        (75, "int8", "m8n8k16"),
        (75, "bfloat16", None),
        (80, "bfloat16", "m16n8k16"),
        (120, "int8", "m16n8k32"),
        (90, "float32", None),
    ],
)
def test_the_space_follows_the_architecture(capability, dtype, instruction):
    operator, gpu = trace(library.matmul(2048, 2048, 2048, dtype)), gpu_of(capability)
    text = source_of(derive_schedule(operator, gpu, {}).state, "kernel").text
    assert f"mma.sync.aligned.{instruction}" in text if instruction else "mma" not in text
    assert ("cp.async" in text) == (capability >= 80)
    if instruction:
        assert sorted(derive_space(operator, gpu).parameters["STAGES"]) == (
            [2, 3, 4, 5] if capability >= 80 else [1, 2]
        )


def test_a_large_tile_meets_no_bank_conflict_and_uses_whole_sectors():
    operator = trace(library.matmul(128, 128, 128, "float16"))
    config = {"WARP_ROWS": 64, "WARP_COLUMNS": 64}
    source, inputs = (
        source_of(derive_schedule(operator, gpu_of(86), config).state, "kernel"),
        running.random_inputs(operator),
    )
    found, (counts,) = running.run_cuda(source, operator, inputs, 86)
    running.require_agreement(operator, inputs, found)
    assert (counts.totals.get("bank_conflicts", 0), counts.totals["tensor_work"]) == (0, 128**3)
    assert (counts.totals["load_sectors"], counts.totals["store_sectors"]) == (2048, 1024)
    assert source.launches[0].shared_bytes == 3 * 256 * 32 * 2  # the result lies where the operands were


@settings(max_examples=12)
@given(st.integers(1, 40), st.integers(1, 300), st.sampled_from(["2:4", "4:8"]))
def test_weights_come_back_from_packing_and_the_definition_reads_them(rows, depth, pattern):
    generator = np.random.default_rng(rows * depth)
    dense = generator.normal(size=(rows, depth)) * (generator.random((rows, depth)) < 0.8)
    weights, scales = int6.quantize(pruned := int6.prune(dense, pattern))
    assert np.abs(weights * scales[:, None] - pruned).max() <= scales.max() * 0.501
    assert np.abs(pruned).sum() >= np.abs(dense).sum() / 2 and np.all((pruned == 0) | (pruned == dense))
    packed = int6.pack(weights, pattern)
    np.testing.assert_array_equal(int6.unpack(packed, weights.shape, pattern), weights)
    x = generator.integers(-128, 128, (3, depth))
    found = evaluate(trace(int6_sparse_matmul(rows, 3, depth, pattern=pattern)), {**packed._asdict(), "X": x})
    np.testing.assert_array_equal(found["Y"], weights @ x.T)


def _with(row, column, *values):
    weights = np.zeros((20, 140))
    weights[row, column : column + len(values)] = values
    return weights


@pytest.mark.parametrize(
    ("weights", "pattern", "cause"),
    [
        (_with(17, 133, 32), "2:4", "row 17, column 133 is 32.0, which is outside -32 to 31"),
        (_with(1, 2, 0.5), "2:4", "row 1, column 2 is 0.5, which is not a whole number"),
        (_with(1, 2, np.nan), "2:4", "row 1, column 2 is nan"),
        (_with(3, 8, 1, 0, 1, 1), "2:4", "row 3, columns 8 to 11 break the pattern 2:4"),
        (_with(3, 8, 1, 0, 1, 0, 1), "4:8", "row 3, columns 8 to 15 break the pattern 4:8"),
        (np.zeros(4), "2:4", "must be a matrix"),
        (np.zeros((4, 4)), "1:2", 'the pattern is "2:4" or "4:8"'),
    ],
)
def test_bad_weights(weights, pattern, cause):
    with pytest.raises(ValueError, match=cause):
        int6.pack(weights, pattern)


@pytest.mark.parametrize(
    ("pattern", "activations", "capability", "has_int4"),
    [
        ("4:8", (-8, 7), 86, True),
        ("4:8", (0, 15), 80, True),
        ("4:8", (-8, 8), 86, False),
        ("2:4", (-8, 7), 86, False),
        ("4:8", (-8, 7), 90, False),
    ],
)
def test_the_variants_that_a_spec_allows(pattern, activations, capability, has_int4):
    kernel = SparseKernel(trace(int6_sparse_matmul(64, 64, 256, "int8", pattern, activations)), gpu_of(capability))
    assert kernel.space().parameters["VARIANT"] == (*["two_pass_int4"] * has_int4, "two_pass_int8", "one_pass_int8")


@pytest.mark.parametrize(
    ("variant", "pattern"), [("two_pass_int4", "4:8"), ("two_pass_int8", "2:4"), ("one_pass_int8", "4:8")]
)
def test_each_variant_is_exact(variant, pattern):
    SparseCase((35, 21, 272), pattern, (-8, 7) if "4" in variant else (-128, 127), gpu_of(86), 0).check(VARIANT=variant)
