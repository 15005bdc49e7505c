"""Compiles a tiled matrix product with Triton. It runs under the Python that has Triton.

It reads a JSON list of variants, and writes each one's `NUMBER.ptx`, `NUMBER.cubin` and `NUMBER.json` to a folder.
"""

import json
import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def product(
    a,
    b,
    c,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TURNED: tl.constexpr,
):
    rows = tl.program_id(0) // (N // COLUMNS) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % (N // COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    steps = tl.arange(0, DEPTH)
    left = a + rows * K + steps[None, :]
    right = b + columns * K + steps[:, None] if TURNED else b + steps[:, None] * N + columns
    total = tl.zeros((ROWS, COLUMNS), tl.int32 if c.dtype.element_ty == tl.int32 else tl.float32)
    for _ in range(K // DEPTH):
        total = tl.dot(tl.load(left), tl.load(right), total, out_dtype=total.dtype)
        left += DEPTH
        right += DEPTH if TURNED else DEPTH * N
    tl.store(c + rows * N + columns, total.to(c.dtype.element_ty))


def main():
    folder = Path(sys.argv[1])
    for number, variant in enumerate(json.load(sys.stdin)):
        signature = dict(zip("abc", variant["types"], strict=True)) | dict.fromkeys(variant["sizes"], "constexpr")
        aligned = {(at,): [["tt.divisibility", 16]] for at in range(3)}
        source = triton.compiler.ASTSource(product, signature, variant["sizes"], aligned)
        binary = triton.compile(source, target=GPUTarget("cuda", variant["capability"], 32), options=variant["options"])
        (folder / f"{number}.ptx").write_text(binary.asm["ptx"])
        (folder / f"{number}.cubin").write_bytes(binary.asm["cubin"])
        (folder / f"{number}.json").write_text(
            json.dumps({"shared": binary.metadata.shared, "version": triton.__version__})
        )


if __name__ == "__main__":
    main()
