"""Configs that do not fit, or that the kernel excludes. The arguments are the depths of the tiles to list."""

import sys

import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"DEPTH": int(each)}, num_warps=4, num_stages=9) for each in sys.argv[1:]], [])
@triton.jit
def product(a, b, c, depth, DEPTH: tl.constexpr):
    tl.static_assert(DEPTH >= 16, "too shallow")
    at, k, total = tl.arange(0, 64), tl.arange(0, DEPTH), tl.zeros((64, 64), tl.float32)
    for start in range(0, depth, DEPTH):
        left, right = tl.load(a + at[:, None] * depth + start + k), tl.load(b + (start + k[:, None]) * 64 + at)
        total = tl.dot(left, right, total)
    tl.store(c + at[:, None] * 64 + at, total)


a, b = torch.randn(64, 128, device="cuda").half(), torch.randn(128, 64, device="cuda").half()
product[(1,)](a, b, c := torch.empty(64, 64, device="cuda"), 128)
torch.testing.assert_close(c, a.float() @ b.float(), rtol=1e-3, atol=1e-3)
print("the product is right")
