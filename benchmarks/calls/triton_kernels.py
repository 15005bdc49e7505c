"""The Triton kernels whose launches are timed. `farm tune` runs this file as a script."""

import torch
import triton
import triton.language as tl

SIZE = 256


@triton.jit  # type: ignore[untyped-decorator]
def add(z, x, y, n, block: tl.constexpr):  # type: ignore[no-untyped-def]
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(z + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


def autotuned(blocks: tuple[int, ...] = (256, 512)) -> triton.runtime.Autotuner:
    """Where Triton tunes it, all configs tie, since a driver that does nothing has no clock."""
    configs = [triton.Config({"block": block}) for block in blocks]
    return triton.autotune(configs, key=["n"], do_bench=lambda call, quantiles: [1.0] * len(quantiles))(add)


if __name__ == "__main__":
    autotuned()[(1,)](*(torch.rand(SIZE) for _ in "zxy"), SIZE)
