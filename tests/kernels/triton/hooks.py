"""Sums the columns of a matrix, with all that `triton.autotune` can be given."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


def prepare(named):
    named["matrix"].block_shape = [named["ROWS"], 32]
    if named["SPLIT"] > 1:
        named["sums"].zero_()


def prune(configs, named, **_):
    return [each for each in configs if each.kwargs["ROWS"] <= named["m"]]


@triton.autotune(
    [
        triton.Config({"ROWS": rows, "SPLIT": split, "KIND": tl.float32}, num_warps=1, pre_hook=prepare)
        for rows, split in ((2, 1), (8, 1), (8, 4), (1024, 1))
    ],
    key=["m"],
    reset_to_zero=["visits"],
    prune_configs_by={"early_config_prune": prune},
)
@triton.heuristics({"STEP": lambda named: named["ROWS"] * named["SPLIT"]})
@triton.jit
def column_sums(
    sums, visits, matrix, m, unused, ROWS: tl.constexpr, SPLIT: tl.constexpr, STEP: tl.constexpr, KIND: tl.constexpr
):
    tl.static_assert(ROWS >= 8)
    total = tl.zeros([32], KIND)
    for row in range(tl.program_id(0) * ROWS, m, STEP):
        total += tl.sum(matrix.load([row, 0]), 0)
        tl.atomic_add(visits, ROWS)
    if SPLIT == 1:
        tl.store(sums + tl.arange(0, 32), total)
    else:
        tl.atomic_add(sums + tl.arange(0, 32), total)


matrix, sums, visits = torch.rand(256, 32), torch.rand(32), torch.tensor([77], dtype=torch.int32)
descriptor = TensorDescriptor.from_tensor(matrix, [1, 1])
column_sums[lambda meta: (meta["SPLIT"],)](sums, visits, descriptor, 256, None)
print(torch.allclose(sums, matrix.sum(0)), visits.item())
