"""Doubles tensors, in the way that the first argument names. Each other argument is a size."""

import concurrent.futures
import sys

import torch
import triton
import triton.language as tl

import farm


@triton.jit
def double(y, x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at, at < n), at < n)


def rounding_up(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


def rounding_down(n):
    return lambda meta: (n // meta["BLOCK"],)


def call(kernel, grid, n, **named):
    x, y = torch.rand(max(n, 1), device="cuda"), torch.zeros(max(n, 1), device="cuda")
    kernel[grid(n)](y, x, n, **named)
    return torch.equal(y[:n], 2 * x[:n])


configs, way, sizes = [triton.Config({"BLOCK": each}, num_warps=1) for each in (8, 64)], sys.argv[1], sys.argv[2:]
tuned = triton.autotune(configs, key=[])(double)
if way == "threads":
    tuned = triton.autotune(configs, key=["n"])(double)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        print(*threads.map(lambda n: call(tuned, rounding_up, int(n)), sizes))
elif way == "space":
    print(call(farm.autotune(params={"BLOCK": [8, 64]}, key=[])(double), rounding_up, int(sizes[0])))
else:
    print(call(tuned, globals()[way], int(sizes[0])), tuned.best_config.kwargs["BLOCK"])
