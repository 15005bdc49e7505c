"""Matrix products in the styles of Triton's tutorials, compiled for a GPU and run on the emulator."""

import random
from dataclasses import dataclass

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from farm.workers.arrays import dtype_of
from ptxopt.emulator.architectures import ARCHITECTURES
from ptxopt.tensor_maps import DATA_TYPES, Tiling
from tests.support.ptx import Mapped, launcher

TYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "int8": "i8", "int32": "i32"}
TYPES |= {"float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5"}
PERSISTENT_BLOCKS = 2


@triton.jit
def by_pointers(
    a, b, c, M, N, K, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, TURNED: tl.constexpr,
    OPTION: tl.constexpr, SUM: tl.constexpr,
):  # fmt: skip
    """With OPTION, A is negated on its way, so that it comes from registers."""
    rows = tl.program_id(0) // tl.cdiv(N, COLUMNS) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % tl.cdiv(N, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), SUM)
    for start in range(0, K, DEPTH):
        steps = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows * K + steps[None, :], (rows < M) & (steps[None, :] < K), 0.0)
        places = columns * K + steps[:, None] if TURNED else steps[:, None] * N + columns
        right = tl.load(b + places, (columns < N) & (steps[:, None] < K), 0.0)
        if OPTION:
            left = (-left.to(tl.float32)).to(right.dtype)
        total = tl.dot(left, right, total, out_dtype=SUM)
    tl.store(c + rows * N + columns, -total if OPTION else total, (rows < M) & (columns < N))


@triton.jit
def by_descriptors(
    a, b, c, M, N, K, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, TURNED: tl.constexpr,
    OPTION: tl.constexpr, SUM: tl.constexpr,
):  # fmt: skip
    """With OPTION, this and the next are warp-specialised."""
    row, column = tl.program_id(0) // tl.cdiv(N, COLUMNS) * ROWS, tl.program_id(0) % tl.cdiv(N, COLUMNS) * COLUMNS
    total = tl.zeros((ROWS, COLUMNS), SUM)
    for step in tl.range(tl.cdiv(K, DEPTH), warp_specialize=OPTION):
        left = a.load([row, step * DEPTH])
        right = b.load([column, step * DEPTH]).T if TURNED else b.load([step * DEPTH, column])
        total = tl.dot(left, right, total, out_dtype=SUM)
    c.store([row, column], total.to(c.dtype))


@triton.jit
def persistently(
    a, b, c, M, N, K, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, TURNED: tl.constexpr,
    OPTION: tl.constexpr, SUM: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(N, COLUMNS)
    tiles = tl.cdiv(M, ROWS) * across
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=not OPTION, warp_specialize=OPTION):
        row, column = tile // across * ROWS, tile % across * COLUMNS
        total = tl.zeros((ROWS, COLUMNS), SUM)
        for step in range(tl.cdiv(K, DEPTH)):
            left = a.load([row, step * DEPTH])
            right = b.load([column, step * DEPTH]).T if TURNED else b.load([step * DEPTH, column])
            total = tl.dot(left, right, total, out_dtype=SUM)
        c.store([row, column], total.to(c.dtype))


@triton.jit
def by_device_descriptors(
    a, b, c, M, N, K, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, TURNED: tl.constexpr,
    OPTION: tl.constexpr, SUM: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    left = tl.make_tensor_descriptor(a, [M, K], [K, 1], [ROWS, DEPTH])
    if TURNED:
        right = tl.make_tensor_descriptor(b, [N, K], [K, 1], [COLUMNS, DEPTH])
    else:
        right = tl.make_tensor_descriptor(b, [K, N], [N, 1], [DEPTH, COLUMNS])
    result = tl.make_tensor_descriptor(c, [M, N], [N, 1], [ROWS, COLUMNS])
    if PERSISTENT:
        persistently(left, right, result, M, N, K, ROWS, COLUMNS, DEPTH, TURNED, OPTION, SUM)
    else:
        by_descriptors(left, right, result, M, N, K, ROWS, COLUMNS, DEPTH, TURNED, OPTION, SUM)


STYLES = {
    "pointers": by_pointers,
    "pointers, through registers": by_pointers,
    "host descriptors": by_descriptors,
    "host descriptors, persistent": persistently,
    "device descriptors": by_device_descriptors,
    "device descriptors, persistent": by_device_descriptors,
}


@dataclass(frozen=True)
class Matmul:
    style: str
    dtypes: tuple[str, str]  # of the operands, and of the sum
    shape: tuple[int, int, int]
    tile: tuple[int, int, int]
    warps: int = 4
    stages: int = 3
    is_turned: bool = True  # whether B is stored by columns
    is_specialised: bool = False
    blocks_in_cluster: int = 1
    capability: int = 90

    @classmethod
    def drawn(cls, rng: random.Random) -> "Matmul":
        style, dtype = (
            rng.choice(list(STYLES)),
            rng.choice([*["float16", "bfloat16"] * 2, *list(TYPES)[2:4], *list(TYPES)[5:]]),
        )
        total = "int32" if dtype == "int8" else "float16" if dtype == "float16" and rng.random() < 0.3 else "float32"
        is_specialised = "device" in style and rng.random() < 0.6  # Triton cannot divide a host descriptor's box
        tile = (rng.choice((64, 64, 128)), rng.choice((16, 32, 64, 128, 256)), rng.choice((32, 64, 128)))
        tile = (128, *tile[1:]) if is_specialised else tile
        shape = [
            size * count - rng.choice((0, 16)) for size, count in zip(tile, (2, 2, rng.randint(2, 7)), strict=True)
        ]
        warps, stages, is_turned = 4 if is_specialised else rng.choice((4, 4, 8)), rng.randint(1, 4), rng.random() < 0.6
        blocks = 2 if tile[0] > 64 and not is_specialised and rng.random() < 0.3 else 1
        return cls(style, (dtype, total), tuple(shape), tile, warps, stages, is_turned, is_specialised, blocks)

    @property
    def _boxes(self):
        rows, columns, depth = self.tile
        return [rows, depth], [columns, depth] if self.is_turned else [depth, columns], [rows, columns]

    def compiled(self):
        """Triton's `CompiledKernel`."""
        types = [TYPES[each] for each in (self.dtypes[0], *self.dtypes)]
        described = "host" in self.style
        types = [
            f"tensordesc<{each}{box}>" if described else f"*{each}"
            for each, box in zip(types, self._boxes, strict=True)
        ]
        option, total = self.is_specialised or "registers" in self.style, getattr(tl, self.dtypes[1])
        names = ("ROWS", "COLUMNS", "DEPTH", "TURNED", "OPTION", "SUM")
        constants = dict(zip(names, (*self.tile, self.is_turned, option, total), strict=True))
        constants |= {"PERSISTENT": "persistent" in self.style} if "device" in self.style else {}
        signature = dict(zip("abcMNK", [*types, "i32", "i32", "i32"], strict=True)) | dict.fromkeys(
            constants, "constexpr"
        )
        aligned = {(at,): [["tt.divisibility", 16]] for at in range(3 * described, 6)}
        source = triton.compiler.ASTSource(STYLES[self.style], signature, constants, aligned)
        options = {"num_warps": self.warps, "num_stages": self.stages, "num_ctas": self.blocks_in_cluster}
        return triton.compile(source, target=GPUTarget("cuda", self.capability, 32), options=options)

    def fits(self, binary):
        return binary.metadata.shared <= ARCHITECTURES[f"sm_{self.capability}"].shared_kibibytes << 10

    def agrees(self, binary, ptx=None, is_empty=False):
        """On small whole numbers, which every type multiplies and sums exactly. `ptx` stands in for the binary's own.

        With `is_empty`, a kernel with host descriptors is told that K is 0.
        """
        (m, n, k), generator, metadata = self.shape, np.random.default_rng(0), binary.metadata
        a, b = (generator.integers(-2, 3, shape) for shape in ((m, k), (k, n)))
        arrays = [np.ascontiguousarray(each, dtype_of(self.dtypes[0])) for each in (a, b.T if self.is_turned else b)]
        arrays.append(np.full((m, n), 99, dtype_of(self.dtypes[1])))
        given = list(arrays) if "host" not in self.style else []
        for array, layout in zip(arrays, metadata.tensordesc_meta or (), strict=False) if not given else ():
            box, kind = layout["block_size"][::-1], DATA_TYPES[array.dtype.name]
            tiling = Tiling(0, kind, array.shape[::-1], array.strides[:1], box, swizzle=layout["swizzle"])
            given += [Mapped(array, tiling), *map(np.int32, array.shape), np.int64(array.shape[1]), np.int64(1)]
        tiles = PERSISTENT_BLOCKS if "persistent" in self.style else -(-m // self.tile[0]) * -(-n // self.tile[1])
        blocks, cluster = tiles * self.blocks_in_cluster, (self.blocks_in_cluster, 1, 1)
        scratch = np.zeros(blocks * metadata.global_scratch_size + 1, np.uint8)
        launch = launcher(
            ptx or binary.asm["ptx"], None, *given, *map(np.int32, (m, n, k * (not is_empty))), scratch, np.uint64(0)
        )
        launch(blocks, 32 * metadata.num_warps, shared=metadata.shared, cluster=cluster if blocks > tiles else None)
        return np.array_equal(arrays[2], a.astype(np.float32) @ b.astype(np.float32) * (not is_empty))
