"""Sound kernels that do what a check might take for a fault."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


def tuned(*blocks, **options):
    return triton.autotune([triton.Config({"BLOCK": each}, num_warps=1) for each in blocks], [], **options)


def blocks_of(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


@triton.jit
def normalise(x, BLOCK: tl.constexpr):
    """In place, and with more threads than elements, so that several load each."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at)
    tl.store(x + at, values / tl.sqrt(tl.sum(values * values)))


@triton.jit
def copy(x, out, start, n, BLOCK: tl.constexpr):
    at = start + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n), at < n)


@triton.jit
def pool(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + tl.program_id(0), tl.sum(tl.where(at < n, tl.load(x + at), 0)))


@tuned(32, 64, reset_to_zero=["sums"])
@triton.jit
def partial_sums(x, sums, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(x + at, at < n, 0)))


@tuned(32, 128, reset_to_zero=["count"])
@triton.jit
def compact(x, out, count, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n, 0)
    tl.store(out + tl.atomic_add(count + 0 * at, 1, values > 0), values, values > 0)


@tuned(32, 64)
@triton.jit
def clamp(x, n, BLOCK: tl.constexpr):
    """In place, but a second run changes nothing."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.maximum(tl.load(x + at, at < n), 0), at < n)


@triton.jit
def transposed(source, out, BLOCK: tl.constexpr):
    out.store([0, 0], source.load([0, 0]).T)


torch.set_default_device("cuda")
x = torch.randn(200)

for length in (8, 64, 128):
    normalise[(2,)](rows := torch.randn(2, length), length)
    torch.testing.assert_close(rows.norm(dim=1), torch.ones(2))

# The remainder is left to a second launch, to torch, or is padding.
copy[(3,)](x, out := torch.empty(200), 0, 200, 64)
copy[(1,)](x, out, 192, 200, 64)
assert torch.equal(out, x)
copy[(3,)](x, out := torch.empty(200), 0, 200, 64)
out[192:] = x[192:]
assert torch.equal(out, x)
copy[(2,)](x, padded := torch.empty(200), 0, 100, 64)

# Padding that was never written is read, and thrown away. Pooling drops what does not fill a window.
pool[(2,)](padded, sums := torch.empty(2), 100, 64)
torch.testing.assert_close(sums.sum(), x[:100].sum())
pool[(3,)](x, torch.empty(3), 200, 64)

# A view is only a base address.
copy[(4,)](x.view(4, 50)[0], out.zero_()[:1], 0, 200, 64)
assert torch.equal(out, x)

partial_sums[blocks_of(200)](x, sums := torch.zeros(7), 200)
torch.testing.assert_close(sums.sum(), x.sum())
compact[blocks_of(200)](x, out := torch.empty(200), count := torch.zeros(1, dtype=torch.int32), 200)
assert sorted(out[:count].tolist()) == sorted(x[x > 0].tolist())
clamp[blocks_of(200)](x, 200)

source, out = torch.randn(12, 16), torch.empty(16, 12)
transposed[(1,)](*(TensorDescriptor.from_tensor(each, [16, 16]) for each in (source, out)), 16)
assert torch.equal(out, source.T)
