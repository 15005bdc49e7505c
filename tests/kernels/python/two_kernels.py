"""y = 2 x + 1 by two Triton kernels under one config, with a scratch array between them."""

import triton
import triton.language as tl


@triton.jit
def affine(y, x, n, GAIN: tl.constexpr, BIAS: tl.constexpr, BLOCK: tl.constexpr, MASKED: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = (at < n) | (not MASKED)
    tl.store(y + at, GAIN * tl.load(x + at, inside) + BIAS, inside)


@triton.jit
def greedy(y, x):
    """It needs more shared memory than any GPU has."""
    rows, depth = tl.arange(0, 16)[:, None], tl.arange(0, 256)[None, :]
    total = tl.zeros([16, 16], tl.float32)
    for step in tl.range(0, 4096, 256, num_stages=12):
        total += tl.dot(tl.load(x + step + rows * 4096 + depth), tl.trans(tl.load(y + step + rows * 4096 + depth)))
    tl.store(y + rows * 16 + tl.arange(0, 16)[None, :], total)


def run(y, x, between, *, BLOCK, FAULT="none"):
    (n,) = x.shape
    assert getattr(x, "is_cuda", True)
    if FAULT == "too large":
        greedy[(1,)](y, x)
    grid = (triton.cdiv(n, BLOCK),)
    affine[grid](between, x, n, 2, 0, BLOCK, True, num_warps=1)
    return affine[grid](y, between, n, 1, 1, BLOCK, FAULT != "unmasked", num_warps=1)
