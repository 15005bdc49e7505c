"""Bugs planted in Triton kernels. `farm check THIS -- NAME...` runs those; NAME:sound runs the twin without the bug.

A kernel's BUG argument plants it. The line that should be blamed ends in a comment with the bug's name. Nothing here
compares a result with torch's, so whatever is found, the check has found by itself.
"""

import sys

import torch
import triton
import triton.language as tl

BUGS = {}


def planted(kind):
    def register(function):
        BUGS[function.__name__] = (function, kind)
        return function

    return register


def tuned(*blocks, **options):
    return triton.autotune([triton.Config({"BLOCK": each}, num_warps=1) for each in blocks], ["BUG"], **options)


def blocks_of(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


def random(*shape, dtype=torch.float32):
    return torch.randn(*shape, dtype=dtype, device="cuda")


def empty(*shape, dtype=torch.float32):
    return torch.empty(*shape, dtype=dtype, device="cuda")


@triton.jit
def offsets(BLOCK: tl.constexpr):
    return tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def fetch(x, at, mask):
    return tl.load(x + at, mask)  # load_without_mask


@triton.jit
def load_without_mask_kernel(x, out, n, BLOCK: tl.constexpr, BUG: tl.constexpr):
    at = offsets(BLOCK)
    tl.store(out + at, fetch(x, at, None if BUG else at < n), at < n)


@planted("bounds")
def load_without_mask(bug):
    load_without_mask_kernel[(2,)](random(100), empty(100), 100, 64, bug)


@triton.jit
def mask_off_by_one_kernel(out, n, BLOCK: tl.constexpr, BUG: tl.constexpr):
    at = offsets(BLOCK)
    tl.store(out + at, at, at <= n if BUG else at < n)  # mask_off_by_one


@planted("bounds")
def mask_off_by_one(bug):
    mask_off_by_one_kernel[(2,)](empty(100), 100, 64, bug)


@triton.jit
def store_past_view_kernel(out, columns, stride, BLOCK: tl.constexpr, BUG: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + tl.program_id(0) * stride + at, 1.0, None if BUG else at < columns)  # store_past_view


@planted("bounds")
def store_past_view(bug):
    store_past_view_kernel[(3,)](random(3, 80)[:, :50], 50, 80, 64, bug)


@triton.jit
def load_past_view_kernel(x, out, n, BLOCK: tl.constexpr, BUG: tl.constexpr):
    at = tl.arange(0, BLOCK)
    values = tl.load(x + at)  # load_past_view
    tl.store(out, tl.sum(values if BUG else tl.where(at < n, values, 0)))


@planted("bounds")
def load_past_view(bug):
    load_past_view_kernel[(1,)](random(200)[:50], empty(1), 50, 64, bug)


@triton.jit
def before_the_start_kernel(x, out, BLOCK: tl.constexpr, BUG: tl.constexpr):
    at = offsets(BLOCK)
    left = tl.load(x + at - 1, at >= (0 if BUG else 1), 0)  # before_the_start
    tl.store(out + at, tl.load(x + at) - left)


@planted("bounds")
def before_the_start(bug):
    before_the_start_kernel[(2,)](random(128), empty(128), 64, bug)


@triton.jit
def padding_index_kernel(table, indices, out, BLOCK: tl.constexpr, BUG: tl.constexpr):
    row, at = tl.load(indices + tl.program_id(0)), tl.arange(0, BLOCK)
    tl.store(out + offsets(BLOCK), tl.load(table + row * BLOCK + at, row >= (-1 if BUG else 0), 0))  # padding_index


@planted("bounds")
def padding_index(bug):
    padding_index_kernel[(3,)](random(4, 32), torch.tensor([2, -1, 0], device="cuda"), empty(3, 32), 32, bug)


@tuned(32, 64, 256)
@triton.jit
def one_config_overruns_kernel(x, out, n, BUG: tl.constexpr, BLOCK: tl.constexpr):
    at = offsets(BLOCK)
    tl.store(out + at, tl.load(x + at, at < n), None if BUG else at < n)  # one_config_overruns


@planted("bounds")
def one_config_overruns(bug):
    one_config_overruns_kernel[blocks_of(192)](random(192), empty(192), 192, bug)


@triton.jit
def product_without_depth_mask_kernel(a, b, c, depth, BLOCK: tl.constexpr, BUG: tl.constexpr):
    at, total = tl.arange(0, BLOCK), tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, depth, BLOCK):
        k = start + at
        left = tl.load(a + at[:, None] * depth + k, k[None, :] < depth, 0)
        right = tl.load(b + k[:, None] * BLOCK + at, (k[:, None] < depth) | BUG, 0)  # product_without_depth_mask
        total = tl.dot(left, right, total)
    tl.store(c + at[:, None] * BLOCK + at, total)


@planted("bounds")
def product_without_depth_mask(bug):
    a, b = random(16, 40, dtype=torch.half), random(40, 16, dtype=torch.half)
    product_without_depth_mask_kernel[(1,)](a, b, empty(16, 16), 40, 16, bug, num_warps=1)


@triton.jit
def grid_rounded_down_kernel(x, out, n, BLOCK: tl.constexpr):
    at = offsets(BLOCK)
    tl.store(out + at, -tl.load(x + at, at < n), at < n)  # grid_rounded_down


@planted("remainder")
def grid_rounded_down(bug):
    grid_rounded_down_kernel[(200 // 64 if bug else triton.cdiv(200, 64),)](random(200), empty(200), 200, 64)


@triton.jit
def loop_rounded_down_kernel(x, out, n, BLOCK: tl.constexpr, BUG: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for step in range(n // BLOCK if BUG else tl.cdiv(n, BLOCK)):
        at = step * BLOCK + tl.arange(0, BLOCK)
        total += tl.load(x + tl.program_id(0) * n + at, at < n, 0)  # loop_rounded_down
    tl.store(out + tl.program_id(0), tl.sum(total))


@planted("remainder")
def loop_rounded_down(bug):
    loop_rounded_down_kernel[(2,)](random(2, 150), empty(2), 150, 32, bug)


@tuned(128, 256, 32)
@triton.jit
def most_configs_drop_kernel(x, out, n, BUG: tl.constexpr, BLOCK: tl.constexpr):
    at = offsets(BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + 1, at < n)  # most_configs_drop


@planted("result")
def most_configs_drop(bug):
    grid = (lambda meta: (288 // meta["BLOCK"],)) if bug else blocks_of(288)
    most_configs_drop_kernel[grid](random(288), torch.zeros(288, device="cuda"), 288, bug)


@triton.jit
def wrong_triangle_kernel(out, BLOCK: tl.constexpr, BUG: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    tl.store(out + row * BLOCK + at, tl.where(at <= row, 1, 0), (at <= row) | (not BUG))  # wrong_triangle


@planted("remainder")
def wrong_triangle(bug):
    wrong_triangle_kernel[(32,)](out := empty(32, 32), 32, bug)
    out.sum()


@tuned(128, 32, 64)
@triton.jit
def padding_in_maximum_kernel(x, out, n, BUG: tl.constexpr, BLOCK: tl.constexpr):
    most = tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        most = tl.maximum(most, tl.load(x + at, at < n, 0 if BUG else -float("inf")))
    tl.store(out, tl.max(most))  # padding_in_maximum


@planted("result")
def padding_in_maximum(bug):
    padding_in_maximum_kernel[(1,)](-1 - random(192).abs(), empty(1), 192, bug)


@triton.jit
def false_multiple_kernel(x, out, start, BLOCK: tl.constexpr, BUG: tl.constexpr):
    at = start + tl.arange(0, BLOCK)
    if BUG:
        at = tl.multiple_of(at, 16)
    tl.store(out + tl.arange(0, BLOCK), tl.load(x + at))  # false_multiple


@planted("alignment")
def false_multiple(bug):
    false_multiple_kernel[(1,)](random(200), empty(128), 3, 128, bug, num_warps=1)


@triton.jit
def false_row_start_kernel(starts, out, BLOCK: tl.constexpr, BUG: tl.constexpr):
    start = tl.load(starts + tl.program_id(0))
    start = tl.multiple_of(start, 8 if BUG else 2)
    tl.store(out + start + tl.arange(0, BLOCK), 1.0)  # false_row_start


@planted("alignment")
def false_row_start(bug):
    out = random(600, dtype=torch.half)
    false_row_start_kernel[(2,)](torch.tensor([0, 258], device="cuda"), out, 256, bug, num_warps=1)


@triton.jit
def sum_without_reset_kernel(x, out, n, BUG: tl.constexpr, BLOCK: tl.constexpr):
    at = offsets(BLOCK)
    tl.atomic_add(out, tl.sum(tl.load(x + at, at < n, 0)))  # sum_without_reset


@planted("accumulation")
def sum_without_reset(bug):
    kernel = tuned(32, 64, reset_to_zero=[] if bug else ["out"])(sum_without_reset_kernel)
    kernel[blocks_of(100)](random(100), torch.zeros(1, device="cuda"), 100, bug)


@triton.jit
def update_without_restore_kernel(weights, step, n, BUG: tl.constexpr, BLOCK: tl.constexpr):
    at = offsets(BLOCK)
    updated = tl.load(weights + at, at < n) - 1e-5 * tl.load(step + at, at < n)
    tl.store(weights + at, updated, at < n)  # update_without_restore


@planted("accumulation")
def update_without_restore(bug):
    kernel = tuned(32, 64, restore_value=[] if bug else ["weights"])(update_without_restore_kernel)
    kernel[blocks_of(100)](random(100), random(100), 100, bug)


@triton.jit
def sum_into_empty_kernel(x, out, BLOCK: tl.constexpr):
    tl.atomic_add(out + tl.arange(0, BLOCK), tl.load(x + offsets(BLOCK)))  # sum_into_empty


@planted("uninitialised")
def sum_into_empty(bug):
    sum_into_empty_kernel[(2,)](random(64), empty(32) if bug else empty(32).zero_(), 32)


@triton.jit
def sum_without_atomic_kernel(x, out, BLOCK: tl.constexpr, BUG: tl.constexpr):
    total = tl.sum(tl.load(x + offsets(BLOCK)))
    if BUG:
        tl.store(out, tl.load(out) + total)  # sum_without_atomic
    else:
        tl.atomic_add(out, total)


@planted("race")
def sum_without_atomic(bug):
    sum_without_atomic_kernel[(3,)](random(384), torch.zeros(1, device="cuda"), 128, bug)


@triton.jit
def overlapping_blocks_kernel(x, out, step, BLOCK: tl.constexpr):
    at = tl.program_id(0) * step + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + offsets(BLOCK)))  # overlapping_blocks


@planted("race")
def overlapping_blocks(bug):
    overlapping_blocks_kernel[(2,)](random(64), random(64), 31 if bug else 32, 32)


@triton.jit
def stencil_in_place_kernel(x, out, n, BLOCK: tl.constexpr):
    at = offsets(BLOCK)
    tl.store(out + at, tl.load(x + at) + tl.load(x + at + 1, at + 1 < n, 0))  # stencil_in_place


@planted("race")
def stencil_in_place(bug):
    stencil_in_place_kernel[(2,)](x := random(64), x if bug else empty(64), 64, 32, num_warps=1)


@triton.jit
def no_barrier_kernel(x, scratch, out, BLOCK: tl.constexpr, BUG: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(scratch + at, tl.load(x + at))  # no_barrier
    if not BUG:
        tl.debug_barrier()
    tl.store(out + at, tl.load(scratch + BLOCK - 1 - at))  # no_barrier


@planted("race")
def no_barrier(bug):
    no_barrier_kernel[(1,)](random(128), random(128), empty(128), 128, bug)


@triton.jit
def reversal_in_place_kernel(x, BLOCK: tl.constexpr, BUG: tl.constexpr):
    at = tl.arange(0, BLOCK)
    values = tl.load(x + BLOCK - 1 - at)  # reversal_in_place
    if not BUG:
        tl.debug_barrier()
    tl.store(x + at, values)  # reversal_in_place


@planted("race")
def reversal_in_place(bug):
    reversal_in_place_kernel[(1,)](random(128), 128, bug)


@triton.jit
def lock_never_released_kernel(lock, out, BUG: tl.constexpr):
    while tl.atomic_cas(lock, 0, 1) == 1:  # lock_never_released
        pass
    tl.store(out, tl.load(out) + 1)
    tl.debug_barrier()
    if not BUG:
        tl.atomic_xchg(lock, 0)


@planted("deadlock")
def lock_never_released(bug):
    lock = torch.zeros(1, dtype=torch.int32, device="cuda")
    lock_never_released_kernel[(2,)](lock, torch.zeros(1, device="cuda"), bug, num_warps=1)


if __name__ == "__main__":
    for name, _, sound in (each.partition(":") for each in sys.argv[1:]):
        torch.manual_seed(0)
        BUGS[name][0](not sound)
