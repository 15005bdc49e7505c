"""An autotuned kernel on CUDA tensors. With a folder as its argument, it runs under `farm.use`."""

import json
import os
import sys
import zlib

import torch
import triton
import triton.language as tl

import farm

if "STANDIN_GPUS" in os.environ:
    import standin_torch  # noqa: F401


@triton.autotune([triton.Config({"BLOCK": block}, num_warps=1) for block in (32, 128)], key=["n"])
@triton.jit
def accumulate(y, x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(y + at, at < n) + 2 * tl.load(x + at, at < n), at < n)


for folder in sys.argv[1:]:
    farm.use(folder)
x, y = torch.rand(1000, device="cuda"), torch.ones(1016, device="cuda")
compiled = accumulate[lambda meta: (triton.cdiv(1000, meta["BLOCK"]),)](y[16:], x, 1000)
torch.cuda.synchronize()
facts = {"is_right": torch.allclose(y[16:], 1 + 2 * x) and bool((y[:16] == 1).all()), "pid": os.getpid()}
facts |= {"launcher": type(compiled.run).__name__, "cubin": zlib.crc32(compiled.kernel)}
print(json.dumps({**facts, **accumulate.best_config.kwargs}))
