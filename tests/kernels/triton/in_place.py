"""Adds twice a strided view of a tensor to another part of the same tensor, in place."""

import os
import sys

import torch
import triton
import triton.language as tl

GAIN = tl.constexpr(2)
CONFIGS = [triton.Config({"BLOCK": block, "MASKED": True}, num_warps=1) for block in (32, 128)]
CONFIGS.append(triton.Config({"BLOCK": 256, "MASKED": False}, num_warps=1))

if folder := os.environ.get("WINNERS"):
    import farm

    farm.use(folder, predict="PREDICT" in os.environ)


@triton.jit
def scaled(x):
    return GAIN * x


@triton.autotune(CONFIGS, key=["n"], restore_value=["y"])
@triton.jit
def add(y, x, stride, n, BLOCK: tl.constexpr, MASKED: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = (at < n) | (not MASKED)
    tl.store(y + at, tl.load(y + at, inside) + scaled(tl.load(x + at * stride, at < n, other=1)), inside)


for n in map(int, sys.argv[1:] or [1000]):
    whole = torch.rand(4 * n, device="cuda")
    y, x, expected = whole[4 : n + 4], whole[2 * n :: 2], whole.clone()
    expected[4 : n + 4] += 2 * x
    add[lambda meta, n=n: (triton.cdiv(n, meta["BLOCK"]),)](y, x, x.stride(0), n)
    print(n, torch.equal(whole, expected), add.best_config.kwargs["BLOCK"], hasattr(add, "configs_timings"))
