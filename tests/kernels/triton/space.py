"""A kernel under `farm.autotune`, whose first config is wrong."""

import sys

import torch
import triton
import triton.language as tl

import farm


@farm.autotune(
    params={"GAIN": [3, 2], "BLOCK": [64, 128, 4096], "num_warps": [1]},
    constraints=["BLOCK <= n"],
    key=["n"],
    reference=lambda x: 2 * x.T,
    trials=10,
)
@triton.jit
def transposed(y, x, n, GAIN: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at % 8 * (n // 8) + at // 8, GAIN * tl.load(x + at))


n = 256
if sys.argv[1:]:
    farm.use(sys.argv[1], predict=True)
    n = int(sys.argv[2])
x, y = torch.rand(n // 8, 8, dtype=torch.float16), torch.empty(8, n // 8, dtype=torch.float16)
transposed[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](y, x, n)
print(torch.equal(y, 2 * x.T))
