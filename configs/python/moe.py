"""A mixture of experts with one expert for each token: three Triton kernels in four launches, under one config."""

import numpy as np
import torch
import triton
import triton.language as tl

CHUNK = 128


@triton.jit
def route(choices, order, counts, M, CHUNK: tl.constexpr):
    """Lists the tokens of one expert in its row of `order`."""
    expert, count = tl.program_id(0), 0
    for start in range(0, M, CHUNK):
        tokens = start + tl.arange(0, CHUNK)
        is_ours = tl.load(choices + tokens, tokens < M, -1) == expert
        places = count + tl.cumsum(is_ours.to(tl.int32), 0) - 1
        tl.store(order + expert * M + places, tokens, is_ours)
        count += tl.sum(is_ours.to(tl.int32), 0)
    tl.store(counts + expert, count)


@triton.jit
def project(x, weights, y, order, counts, M, K, N, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """y[token] = x[token] @ weights[expert], for a tile of one expert's tokens."""
    expert, first = tl.program_id(2), tl.program_id(1) * BM
    count = tl.load(counts + expert)
    if first < count:
        slots, columns = first + tl.arange(0, BM), tl.program_id(0) * BN + tl.arange(0, BN)
        tokens = tl.load(order + expert * M + slots, slots < count, 0)
        rows_fit, columns_fit = (slots < count)[:, None], (columns < N)[None, :]
        weights += expert.to(tl.int64) * K * N
        total = tl.zeros((BM, BN), tl.float32)
        for start in range(0, K, BK):
            inner = start + tl.arange(0, BK)
            left = tl.load(x + tokens[:, None] * K + inner[None, :], rows_fit & (inner < K)[None, :], 0.0)
            right = tl.load(weights + inner[:, None] * N + columns[None, :], (inner < K)[:, None] & columns_fit, 0.0)
            total = tl.dot(left, right, total)
        tl.store(y + tokens[:, None] * N + columns[None, :], total, rows_fit & columns_fit)


@triton.jit
def gate(both, hidden, N, CHUNK: tl.constexpr):
    """SiLU of the first half of a token's row, times the second half."""
    token, columns = tl.program_id(1), tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    gates = tl.load(both + token * 2 * N + columns, columns < N).to(tl.float32)
    values = tl.load(both + token * 2 * N + N + columns, columns < N).to(tl.float32)
    tl.store(hidden + token * N + columns, gates * tl.sigmoid(gates) * values, columns < N)


def moe(x, choices, up, down, out, *, BLOCK_SIZE_M, BLOCK_SIZE_N, BLOCK_SIZE_K, num_warps, num_stages):
    (M, K), (E, N, _) = x.shape, down.shape
    order, counts = choices.new_empty(E, M), choices.new_empty(E)
    both, hidden = (torch.empty(M, width, dtype=x.dtype, device=x.device) for width in (2 * N, N))

    def product(left, weights, result, inner, width):
        grid = (triton.cdiv(width, BLOCK_SIZE_N), triton.cdiv(M, BLOCK_SIZE_M), E)
        sizes = (M, inner, width, BLOCK_SIZE_M, BLOCK_SIZE_N, BLOCK_SIZE_K)
        project[grid](left, weights, result, order, counts, *sizes, num_warps=num_warps, num_stages=num_stages)

    route[(E,)](choices, order, counts, M, CHUNK)
    product(x, up, both, K, 2 * N)
    gate[(triton.cdiv(N, CHUNK), M)](both, hidden, N, CHUNK)
    product(hidden, down, out, N, K)


def reference(x, choices, up, down):
    out = np.zeros(x.shape)
    for expert in np.unique(choices):
        tokens = choices == expert
        both = (x[tokens].astype(float) @ up[expert].astype(float)).astype(x.dtype)
        gates, values = np.split(both.astype(float), 2, axis=1)
        hidden = (gates * (1 + np.tanh(gates / 2)) / 2 * values).astype(x.dtype)
        out[tokens] = hidden.astype(float) @ down[expert].astype(float)
    return out
