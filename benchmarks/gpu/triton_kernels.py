"""A matmul and an MoE kernel, with their data. As a script it calls one of them under `triton.autotune`, once."""

import importlib
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from benchmarks.gpu.triton_spaces import configs_of
from farm.records.candidate import Config

if "STANDIN_GPUS" in os.environ:
    importlib.import_module("standin_torch")

_PADDING = 128  # of each expert's rows: a multiple of every BM, so that all configs take the same tensors


@triton.jit
def tile_of(rows, columns, GROUP: tl.constexpr):
    """Tiles are taken in bands of GROUP rows, so that neighbours share their inputs in L2."""
    band, within = tl.program_id(0) // (GROUP * columns), tl.program_id(0) % (GROUP * columns)
    height = tl.minimum(rows - band * GROUP, GROUP)
    return band * GROUP + within % height, within // height


@triton.jit
def matmul(c, a, b, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GROUP: tl.constexpr):
    """The tiles divide the sizes."""
    row, column = tile_of(M // BM, N // BN, GROUP)
    m, n, k = row * BM + tl.arange(0, BM), column * BN + tl.arange(0, BN), tl.arange(0, BK)
    left, right = a + m[:, None] * K + k[None, :], b + k[:, None] * N + n[None, :]
    total = tl.zeros([BM, BN], tl.float32)
    for _ in range(0, K, BK):
        total = tl.dot(tl.load(left), tl.load(right), total)
        left, right = left + BK, right + BK * N
    tl.store(c + m[:, None] * N + n[None, :], total.to(c.dtype.element_ty))


@triton.jit
def moe(
    c, a, weights, gates, slots, experts, M, N, K, TOP: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """`slots` lists the choices of all tokens by expert, padded with -1, and `experts` has each slot's expert."""
    row, column = tile_of(M // BM, N // BN, GROUP)
    if tl.load(slots + row * BM) < 0:
        return
    slot, n, k = tl.load(slots + row * BM + tl.arange(0, BM)), column * BN + tl.arange(0, BN), tl.arange(0, BK)
    is_used = slot[:, None] >= 0
    left = a + (slot // TOP)[:, None] * K + k[None, :]
    right = weights + (tl.load(experts + row * BM) * N + n[None, :]) * K + k[:, None]
    total = tl.zeros([BM, BN], tl.float32)
    for _ in range(0, K, BK):
        total = tl.dot(tl.load(left, is_used, 0.0), tl.load(right), total)
        left, right = left + BK, right + BK
    total *= tl.load(gates + slot, slot >= 0, 0.0)[:, None]
    tl.store(c + slot[:, None] * N + n[None, :], total.to(c.dtype.element_ty), is_used)


@dataclass
class Case:
    """One call of a kernel. Its first argument is its output."""

    kernel: Any
    arguments: tuple[Any, ...]
    shape: dict[str, int]
    expected: Callable[[], torch.Tensor]

    def _grid(self, meta: Config) -> tuple[int]:
        return (self.shape["M"] // meta["BM"] * (self.shape["N"] // meta["BN"]),)

    def launch(self, config: Config) -> None:
        self.kernel[self._grid](*self.arguments, **config)

    def compile(self, config: Config) -> None:
        self.kernel.warmup(*self.arguments, grid=self._grid, **config)

    def autotune(self, configs: Sequence[Config], **options: Any) -> Any:
        """Returns the autotuner, with the configs in the order given."""
        listed = [
            triton.Config(
                {name: value for name, value in each.items() if name.isupper()},
                **{name: value for name, value in each.items() if name.islower()},
            )
            for each in configs
        ]
        autotuner = triton.autotune(listed, key=list(self.shape), **options)(self.kernel)
        autotuner[self._grid](*self.arguments)
        return autotuner

    def is_right(self, config: Config, expected: torch.Tensor) -> bool:
        self.arguments[0].fill_(torch.nan)
        self.launch(config)
        return torch.allclose(self.arguments[0].float(), expected, 0.01, 0.01 * float(expected.abs().mean()))


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.float16)


def _matmul(size: int) -> Case:
    a, b, shape = _random(size, size), _random(size, size), dict.fromkeys("MNK", size)
    return Case(matmul, (_random(size, size), a, b, *shape.values()), shape, lambda: a.float() @ b.float())


def _moe(tokens: int, count: int, n: int, k: int, top: int = 2) -> Case:
    a, weights = _random(tokens, k), _random(count, n, k)
    gates, chosen = (each.flatten() for each in torch.rand(tokens, count).topk(top))
    own = [torch.nonzero(chosen == expert).flatten() for expert in range(count)]
    padded = [torch.nn.functional.pad(each, (0, -len(each) % _PADDING), value=-1) for each in own]
    experts = torch.cat([torch.full_like(each, expert) for expert, each in enumerate(padded)])
    gates, shape = gates.cuda(), {"M": len(experts), "N": n, "K": k}

    def expected() -> torch.Tensor:
        result = torch.empty(tokens * top, n, device="cuda")
        for its, slots in zip(weights, (each.cuda() for each in own), strict=True):
            result[slots] = a[slots // top].float() @ its.float().T * gates[slots, None]
        return result

    tables = (torch.cat(padded).int().cuda(), experts.int().cuda())
    return Case(moe, (_random(tokens * top, n), a, weights, gates, *tables, *shape.values(), top), shape, expected)


def case_of(kernel: str, is_small: bool) -> Case:
    torch.manual_seed(0)
    if kernel == "matmul":
        return _matmul(32 if is_small else 4096)
    return _moe(12, 3, 16, 32) if is_small else _moe(512, 8, 4096, 2048)


if __name__ == "__main__":
    name, small = sys.argv[1], "--small" in sys.argv
    case_of(name, small).autotune(configs_of(name, small))
