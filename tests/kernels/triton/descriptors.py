"""A kernel that takes tensor descriptors of three ranks. On sm_90 they are tensor maps."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.autotune([triton.Config({}, num_warps=warps) for warps in (4, 2)], key=[])
@triton.jit
def combine(out, matrix, gain, stack, row):
    tile = matrix.load([32, 0]).to(tl.float32) + stack.load([1, 0, 0]).reshape(32, 64)
    out.store([0, 0], tile * gain + row.load([0]).to(tl.float32)[None, :])


def arguments():
    """The matrix is large, and the others small. The stack is a view, with an offset and with gaps."""
    out, matrix = torch.zeros(32, 64, device="cuda"), torch.rand(1024, 72, device="cuda").half()
    stack, row = torch.rand(4, 40, 96, device="cuda")[1:, :33, 16:84], torch.rand(64, device="cuda").bfloat16()
    of = TensorDescriptor.from_tensor
    return of(out, [32, 64]), of(matrix, [32, 64]), 3, of(stack, [1, 32, 64], padding="nan"), of(row, [64])


if __name__ == "__main__":
    out, matrix, gain, stack, row = given = arguments()
    combine[(1,)](*given)
    print(torch.allclose(out.base, (matrix.base[32:64, :64] + stack.base[1, :32, :64]) * gain + row.base))
