"""The rule for a sum of products of narrow operands, on a GPU whose tensor cores take them.

Each warp sums a tile in registers, from swizzled tiles in shared memory that a pipeline of copies keeps filled. The
epilogue's results then go through shared memory, so that they can be stored in whole rows.
"""

from dataclasses import dataclass

from kernelgen.compute.operator import Formula
from kernelgen.derive.gpu_fetch import fetch, lies_along_depth
from kernelgen.derive.knobs import Knobs, up_to
from kernelgen.derive.placement import Loops, fused_loops
from kernelgen.derive.structure import moving, names, tiling_of, volume
from kernelgen.expr.dtypes import size_of
from kernelgen.expr.nodes import Expr, Op, const
from kernelgen.ir.statements import WARP
from kernelgen.lower.tensor_cores import DEPTH_BYTES, accumulator_for
from kernelgen.machine import Gpu
from kernelgen.schedule.loops import bind, fuse, pipeline, reorder, split, tensorize, unroll, vectorize
from kernelgen.schedule.steps import Recorder
from kernelgen.schedule.storage import (
    cache_write,
    compute_at,
    keep_whole,
    layout,
    layout_reduction,
    narrowed,
    operands,
    pack,
    pad_rows,
    swizzle,
)


def factors_of(formula: Formula) -> tuple[Expr, ...]:
    """The two of a product of matrices, in which one has the rows and the other the columns, or else none."""
    body, (rows, columns) = formula.body, tiling_of(formula)
    if isinstance(body, Op) and body.name == "select" and body.args[2] is const(0, body.dtype):
        is_about_depth = body.args[0].variables.isdisjoint([*rows, *columns]) and not body.args[0].buffers
        body = body.args[1] if is_about_depth else body
    if (
        formula.reducer != "add"
        or not isinstance(body, Op)
        or body.name != "mul"
        or not set(body.args) <= set(operands(formula))
    ):
        return ()
    a, b = body.args
    sides = {(not its.variables.isdisjoint(rows), not its.variables.isdisjoint(columns)) for its in (a, b)}
    is_deep = all(
        moving(formula.reduce_axes)[-1:] and its.variables >= set(moving(formula.reduce_axes)) for its in (a, b)
    )
    return body.args if sides == {(True, False), (False, True)} and is_deep else ()


def operand_type(formula: Formula, gpu: Gpu) -> str | None:
    """If `mma.sync` can take the sum."""
    a, b = map(narrowed, factors) if (factors := factors_of(formula)) else (None, None)
    return a.dtype if a and b and accumulator_for(a.dtype, b.dtype, gpu) == factors[0].dtype else None


@dataclass
class _Sizes:
    row_warps: int
    column_warps: int
    warp_rows: int
    warp_columns: int
    depth: int
    stages: int
    interleaved: tuple[bool, bool] = (False, False)  # the rows, and the columns: see `kernelgen.lower.tensor_cores`

    @property
    def rows(self) -> int:
        return self.row_warps * self.warp_rows

    @property
    def columns(self) -> int:
        return self.column_warps * self.warp_columns

    @property
    def threads(self) -> int:
        return WARP * self.row_warps * self.column_warps


def _power_of_two(number: int, least: int, most: int) -> int:
    return max(least, min(most, 1 << (number - 1).bit_length()))


def _transposed(formula: Formula) -> tuple[bool, bool]:
    """For the rows and for the columns, whether their operand's tile is kept with the depth first."""
    rows, columns = (
        not lies_along_depth(narrowed(part) or part, side, formula.reduce_axes)
        for side in tiling_of(formula)
        for part in operands(formula)
        if not part.variables.isdisjoint(side)
    )
    return rows, columns


def _sizes(knobs: Knobs, gpu: Gpu, formula: Formula, size: int, result_size: int) -> _Sizes:
    def choose(name: str, usual: int, enough: float, values: tuple[int, ...]) -> int:
        return _power_of_two(knobs.choose(name, usual, up_to(enough, values)), values[0], values[-1])

    height, width = map(volume, tiling_of(formula))
    side = 64 if volume(formula.axes) >= 128 * 128 * gpu.multiprocessors else 32
    total, step = volume(formula.reduce_axes), DEPTH_BYTES // size
    interleaved = _transposed(formula) if size == 1 else (False, False)
    widths = (16, 32, 64) if interleaved[1] else (8, 16, 32, 64)
    sizes = _Sizes(
        choose("ROW_WARPS", 1 + (height > 16), height / 16, (1, 2, 4)),
        choose("COLUMN_WARPS", 1 + (width > 16), width / 8, (1, 2, 4)),
        choose("WARP_ROWS", _power_of_two(-(-height // 2), 16, side), height, (16, 32, 64)),
        choose("WARP_COLUMNS", _power_of_two(-(-width // 2), widths[0], side), width, widths),
        choose("DEPTH", step * (1 + (total > step)), total, (step, 2 * step, 4 * step)),
        max(
            1,
            min(5, knobs.choose("STAGES", 3, (2, 3, 4, 5)) if gpu.capability >= 80 else knobs.choose("STAGES", 2, [1])),
        ),
        interleaved,
    )
    knobs.require("$ROW_WARPS * $COLUMN_WARPS * ($WARP_ROWS * $WARP_COLUMNS + 32 * 96) <= 65536")
    knobs.require(
        f"($ROW_WARPS * $WARP_ROWS + $COLUMN_WARPS * $WARP_COLUMNS) * $DEPTH * $STAGES * {size} <= {gpu.shared_bytes}"
    )
    while sizes.rows * (sizes.columns * result_size + 16) > gpu.shared_bytes:
        sizes.row_warps, sizes.warp_rows = (
            (sizes.row_warps // 2, sizes.warp_rows) if sizes.row_warps > 1 else (1, sizes.warp_rows // 2)
        )
    while (sizes.rows + sizes.columns) * sizes.depth * sizes.stages * size > gpu.shared_bytes:
        sizes.depth, sizes.stages = (sizes.depth // 2, sizes.stages) if sizes.depth > step else (step, sizes.stages - 1)
    return sizes


def tile_loops(do: Recorder, stage: str, loops: Loops, height: int, width: int) -> tuple[list[str], str, str]:
    """The loops over blocks, and a block's rows and columns."""
    (top, rows), (left, columns) = do(split, stage, loops.rows[0], height), do(split, stage, loops.columns, width)
    do(reorder, stage, top, left, rows, columns)
    return [*loops.others, top, left], rows, columns


def digit_loops(do: Recorder, stage: str, loop: str, factors: tuple[int, ...]) -> list[str]:
    """Splits it by each factor in turn."""
    parts = []
    for factor in factors:
        outer, loop = do(split, stage, loop, factor)
        parts.append(outer)
    return [*parts, loop]


def _by_lanes(do: Recorder, stage: str, rows: str, columns: str, sizes: _Sizes) -> tuple[list[str], list[str]]:
    """As the instruction shares a tile out: the loops that pick a thread, and those over its elements."""
    of_rows, of_columns = (16, 2) if sizes.interleaved[0] else (16, 8), (16, 4) if sizes.interleaved[1] else (8, 2)
    row_warp, row_tile, half, group = digit_loops(do, stage, rows, (sizes.warp_rows, *of_rows))
    column_warp, column_tile, pair, column = digit_loops(do, stage, columns, (sizes.warp_columns, *of_columns))
    half, group = (group, half) if sizes.interleaved[0] else (half, group)
    threads, elements = [row_warp, column_warp, group, pair], [row_tile, column_tile, half, column]
    do(reorder, stage, *threads, *elements)
    return threads, elements


def _store_rows(do: Recorder, knobs: Knobs, head: str, loops: Loops, sizes: _Sizes) -> str:
    """Returns the loop over blocks."""
    extents, size = do.state[head].extents(), size_of(do.state[head].formula.buffer.dtype)
    (*others, top, left), rows, columns = tile_loops(do, head, loops, sizes.rows, sizes.columns)
    # Blocks that run at the same time share rows as well as columns, which then stay in the L2 cache.
    tall, wide = -(-extents[loops.rows[0]] // sizes.rows), -(-extents[loops.columns] // sizes.columns)
    band = (
        knobs.choose("BAND", 8, (1, 2, 4, 8, 16)) if extents[loops.rows[0]] * extents[loops.columns] >= 1 << 20 else 1
    )
    blocks = [top, left]
    if band > 1 and tall % band == 0 and wide > 1:
        top, within = do(split, head, top, band)
        do(reorder, head, *(blocks := [top, left, within]))
    do(bind, head, block := do(fuse, head, *others, *blocks), "blockIdx.x")
    fitting = (lanes for lanes in (16, 8, 4, 2, 1) if lanes * size <= 16 and extents[loops.columns] % lanes == 0)
    lanes = min(next(fitting), sizes.columns, sizes.rows * sizes.columns // sizes.threads)
    turn, within = do(split, head, do(fuse, head, rows, columns), sizes.threads * lanes)
    thread, lane = do(split, head, within, lanes)
    do(unroll, head, turn, 4)
    do(bind, head, thread, "threadIdx.x")
    do(vectorize, head, lane)
    return block


def schedule_tensor_cores(do: Recorder, knobs: Knobs, gpu: Gpu, head: str, tile: str, dtype: str) -> None:
    state, formula = do.state, do.state[tile].formula
    places = [[moving(formula.axes).index(axis) for axis in its] for its in tiling_of(formula)]
    result_size = size_of(state[head].formula.buffer.dtype)
    sizes, instruction = _sizes(knobs, gpu, formula, size_of(dtype), result_size), DEPTH_BYTES // size_of(dtype)

    result = do(cache_write, head, "shared")
    block = _store_rows(do, knobs, head, fused_loops(do, head, places), sizes)
    _, rows, columns = tile_loops(do, result, fused_loops(do, result, places), sizes.rows, sizes.columns)
    do(layout, result)
    threads, elements = _by_lanes(do, result, rows, columns, sizes)
    do(bind, result, thread := do(fuse, result, *threads), "threadIdx.x")
    for loop in elements[:-1]:
        do(unroll, result, loop)
    do(vectorize, result, elements[-1])
    # Each group of four lanes starts in the bank after the last of the group before.
    gap = min(64, 8 * result_size << sizes.interleaved[1]) >> sizes.interleaved[0]
    fits = sizes.rows * (sizes.columns * result_size + gap) <= gpu.shared_bytes
    do(pad_rows, result, max(16, gap * fits) // result_size)
    do(keep_whole, result)
    do(compute_at, result, head, block)

    transposed = _transposed(formula)
    blocks, rows, columns = tile_loops(do, tile, fused_loops(do, tile, places), sizes.rows, sizes.columns)
    turn, depth = do(split, tile, do(fuse, tile, *names(formula.reduce_axes)), sizes.depth)
    do(layout, tile)
    do(layout_reduction, tile)
    formula = state[tile].formula
    for at, part in enumerate(operands(formula)):
        (across,) = (axis for axis in formula.axes[-2:] if axis in part.variables)
        packed = do(pack, tile, at, "shared", True)
        is_depth_last = not transposed[across is formula.axes[-1]]
        fetch(do, packed, across, formula.reduce_axes[-1], is_depth_last, sizes.threads, (tile, turn))
        do(swizzle, packed)
    threads, elements = _by_lanes(do, tile, rows, columns, sizes)
    if sizes.interleaved[1]:
        column, parity = do(split, tile, elements[-1], 2)
        elements[-2:] = parity, elements[-2], column
    do(layout, tile)
    step, depth = do(split, tile, depth, instruction)
    do(reorder, tile, *blocks, *threads, turn, step, *elements, depth)
    for loop in (step, *elements):
        do(unroll, tile, loop)
    do(tensorize, tile, step)
    do(keep_whole, tile)
    do(compute_at, tile, result, thread)

    last, copying = sizes.stages - 1, (0,) * (gpu.capability >= 80)
    if knobs.flag("DOUBLE_FRAGMENTS", True) and sizes.depth > instruction and last:
        # The next tile's first fragments are loaded before this tile's last products.
        do(pipeline, tile, step, (0, 0, 1))
        do(pipeline, tile, turn, (0, 0, last - 1, last, last), (0, 1, 3, 2, 4), copying)
    elif last:
        do(pipeline, tile, turn, (0, 0, last), (1, 2, 0), copying)
