"""The rule for a sum of products on sm_90: wgmma, fed through a ring of tiles that a producer warpgroup fills by TMA.

Each multiprocessor keeps one block, which works through the result's tiles. An operand that TMA cannot read as wgmma
needs it is first packed into tiles by a kernel of its own, or else gathered by the producer's threads.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kernelgen.compute.operator import Formula
from kernelgen.derive.gpu_tensor_cores import digit_loops, factors_of, tile_loops
from kernelgen.derive.knobs import Knobs, up_to
from kernelgen.derive.placement import fused_loops, with_cheap_producers
from kernelgen.derive.structure import aligned_run, cost, is_dense_along, moving, names, stride_along, tiling_of, volume
from kernelgen.expr.dtypes import QUARTERS, size_of
from kernelgen.expr.nodes import Expr, Op, Var, loads_in
from kernelgen.expr.simplify import substitute
from kernelgen.ir.statements import WARP, WARPGROUP
from kernelgen.ir.tensor_maps import TILE_ALIGNMENT
from kernelgen.lower.tensor_copies import GRANULE, ROW_BYTES, is_box
from kernelgen.lower.tensor_cores import DEPTH_BYTES
from kernelgen.lower.tile_stores import TILE_ROWS, TILES
from kernelgen.lower.warpgroup_products import ROWS, sum_type
from kernelgen.machine import Gpu
from kernelgen.schedule.loops import bind, fuse, reorder, split, unroll, vectorize
from kernelgen.schedule.state import State
from kernelgen.schedule.steps import Recorder
from kernelgen.schedule.storage import (
    cache_read,
    compute_at,
    keep_whole,
    layout,
    layout_reduction,
    narrowed,
    operands,
    pack,
    rfactor,
    set_scope,
    swizzle,
)
from kernelgen.schedule.warpgroups import alternate, cluster, ring, store_tiles, tensor_copy, tensorize_warpgroups

_WIDEST = ROW_BYTES[-1]
_COLUMNS = (16, 32, 64, 96, 128, 192, 256)
_MOST_SUMS = 192  # registers of a thread
_HEAVY_EPILOGUE = 10  # instructions for each element
_MOST_PACKED_BYTES, _USUAL_PACKED_BYTES = 1 << 30, 1 << 27


def _is_unaligned(factor: Expr, across: Sequence[Var], depth: Sequence[Var]) -> bool:
    """Whether it reads a matrix whose rows do not all start at multiples of 16 bytes."""
    for element in loads_in(factor):
        strides = [stride_along(element, axes) for axes in (across, depth)]
        if 1 in strides and all(strides) and math.prod(filter(None, strides)) * size_of(element.dtype) % GRANULE:
            return True
    return False


def suits_warpgroups(state: State, gpu: Gpu, stage: str) -> bool:
    """Whether this rule takes the contraction. It is asked before any step that depends on the config."""
    formula = with_cheap_producers(state, stage)
    if not gpu.has_warpgroups or state.operator.sizes or not (factors := factors_of(formula)):
        return False
    a, b = (narrowed(each) or each for each in factors)
    (rows, columns), depth = tiling_of(formula), moving(formula.reduce_axes)
    is_unaligned = any(_is_unaligned(its, columns if its.variables.isdisjoint(rows) else rows, depth) for its in (a, b))
    return sum_type(a.dtype, b.dtype, state.operator.allows_tf32) == factors[0].dtype and not is_unaligned


@dataclass
class _Sizes:
    groups: int  # of consumers that share a tile
    group_rows: int
    columns: int
    depth: int
    stages: int
    alternates: bool
    run: int  # the columns that are stored at a time

    @property
    def rows(self) -> int:
        return self.groups * self.group_rows


def _at_most(wanted: int, values: Sequence[int]) -> int:
    return max(value for value in values if value <= max(wanted, values[0]))


def _usual_tile(height: int, width: int, batches: int, most_sums: int, gpu: Gpu, is_heavy: bool) -> tuple[int, int]:
    """Rows and columns, by the time of the busiest block. A small tile waits for shared memory, or for its loads."""

    def time(tile: tuple[int, int]) -> float:
        rows, columns = tile
        waves = -(-batches * -(-height // rows) * -(-width // columns) // gpu.multiprocessors)
        return waves * (rows * columns + 48 * (rows + columns))

    widest = min(256, 2 * most_sums)
    tiles = [(rows, columns) for rows in (ROWS, 2 * ROWS) for columns in up_to(width, (16, 32, 64, 128, 256))]
    fitting = [each for each in tiles if each[1] <= widest]
    return min(
        [each for each in fitting if not is_heavy or math.prod(each) <= WARPGROUP * min(128, most_sums)], key=time
    )


def _depths(formula: Formula, size: int) -> list[int]:
    """Where blocks share the depth out, a tile must not reach into the next one's share."""
    total, every = volume(formula.reduce_axes), [each // size for each in ROW_BYTES if each >= DEPTH_BYTES]
    is_share = isinstance(formula.body, Op) and formula.body.name == "select"
    is_share |= any(
        at.variables & set(formula.axes) and at.variables & set(formula.reduce_axes)
        for element in loads_in(formula.body)
        for at in element.indices
    )
    return [each for each in up_to(total, every) if not (is_share and total % 64 == 0 and total % each)]


def _sizes(knobs: Knobs, gpu: Gpu, formula: Formula, head: Formula, dtype: str) -> _Sizes:
    (height, width), size = map(volume, tiling_of(formula)), size_of(dtype)
    batches, result_size = volume(formula.axes) // (height * width), size_of(head.buffer.dtype)
    most_sums = _MOST_SUMS // (2 if dtype in QUARTERS else 1)
    is_large = volume(formula.axes) >= 2 * 128 * 128 * gpu.multiprocessors  # small tiles then have no chance
    is_heavy = is_large and cost(head.body) >= _HEAVY_EPILOGUE
    rows, columns = _usual_tile(height, width, batches, most_sums, gpu, is_heavy)
    groups = min(2, knobs.choose("WARPGROUPS", 2 if is_heavy else rows // ROWS, (1, 2)))
    alternates = knobs.flag("ALTERNATE", is_heavy) and groups == 2
    group_rows = knobs.choose("GROUP_ROWS", rows if is_heavy else ROWS, up_to(height, (ROWS, 2 * ROWS)))
    group_rows, widths = _at_most(group_rows, (ROWS, 2 * ROWS)), up_to(width, _COLUMNS[2 * (is_large and width > 32) :])
    columns = knobs.choose("COLUMNS", columns, [each for each in widths if each <= 2 * most_sums])
    columns = _at_most(min(columns, most_sums * WARPGROUP // group_rows), _COLUMNS)
    depths = _depths(formula, size)[-2 if is_large else 0 :]
    depth, run = _at_most(knobs.choose("DEPTH", depths[-1], depths), depths), math.gcd(columns, _WIDEST // result_size)
    sizes = _Sizes(1 if alternates else groups, group_rows, columns, depth, 0, alternates, run)

    room = gpu.shared_bytes - 3 * TILE_ALIGNMENT - groups * WARPGROUP // WARP * TILES * TILE_ROWS * run * result_size
    fitting = room // ((sizes.rows + columns) * depth * size)
    sizes.stages = max(1, min(fitting, 12, knobs.choose("STAGES", max(2, min(fitting, 6)), (2, 3, 4, 5, 6, 8))))
    knobs.require(f"$GROUP_ROWS * $COLUMNS <= {most_sums * WARPGROUP}")
    knobs.require("$WARPGROUPS == 2 or not $ALTERNATE")
    return sizes


def _tiles(do: Recorder, stage: str, places: Sequence[Sequence[int]], sizes: _Sizes) -> tuple[list[str], str, str]:
    return tile_loops(do, stage, fused_loops(do, stage, places), sizes.rows, sizes.columns)


def _by_lanes(do: Recorder, stage: str, rows: str, columns: str, sizes: _Sizes) -> tuple[list[str], list[str]]:
    """As the instruction shares a tile out: the loops that pick a thread, and those over its elements."""
    group, row_tile, warp, half, line = digit_loops(do, stage, rows, (sizes.group_rows, ROWS, 16, 8))
    eights, pair, second = digit_loops(do, stage, columns, (8, 2))
    threads, elements = [group, warp, line, pair], [row_tile, eights, half, second]
    do(reorder, stage, *threads, *elements)
    return threads, elements


def _persist(do: Recorder, knobs: Knobs, gpu: Gpu, head: str, tiles: Sequence[str]) -> str:
    """Shares the tiles out among as many blocks as run at once. Returns the loop over a block's tiles."""
    *others, top, left = tiles
    tall, wide = (do.state[head].extents()[loop] for loop in (top, left))
    is_busy = math.prod(do.state[head].extents()[loop] for loop in tiles) >= gpu.multiprocessors
    side = knobs.choose("CLUSTER", "rows" if is_busy else "none", ("none", "rows", "columns"))
    ranks: list[str] = []
    if side == "rows" and tall % 2 == 0:
        (top, *ranks), tall = do(split, head, top, 2), tall // 2
    elif side == "columns" and wide % 2 == 0:
        left, *ranks = do(split, head, left, 2)
    # Blocks that run at the same time share rows as well as columns, which then stay in the L2 cache.
    wanted = knobs.choose("BAND", 8, (1, 2, 4, 8, 16)) if volume(do.state[head].formula.axes) >= 1 << 20 else 1
    order = [top, left]
    if (band := max(each for each in range(1, min(wanted, tall) + 1) if tall % each == 0)) > 1:
        top, within = do(split, head, top, band)
        order = [top, left, within]
    do(reorder, head, *order, *ranks)
    tile = do(fuse, head, *others, *order)
    wave, block = do(split, head, tile, min(do.state[head].extents()[tile], max(1, gpu.multiprocessors >> len(ranks))))
    do(reorder, head, block, *ranks, wave)
    do(bind, head, block, "blockIdx.x")
    for rank in ranks:
        do(bind, head, rank, "blockIdx.y")
        do(cluster, head, rank)
    return wave


def _epilogue(do: Recorder, knobs: Knobs, gpu: Gpu, head: str, places: Sequence[Sequence[int]], sizes: _Sizes) -> str:
    """Returns the loop over a warpgroup's threads."""
    tiles, rows, columns = _tiles(do, head, places, sizes)
    (group, *lanes), (row_tile, eights, half, second) = _by_lanes(do, head, rows, columns, sizes)
    wave = _persist(do, knobs, gpu, head, tiles)
    piece, eights = do(split, head, eights, sizes.run // 8)
    do(bind, head, thread := do(fuse, head, *lanes), "threadIdx.x")
    do(bind, head, group, "threadIdx.y")
    for loop in (row_tile, piece, eights, half):
        do(unroll, head, loop)
    do(vectorize, head, second)
    do(store_tiles, head, piece)
    if sizes.alternates:
        do(alternate, head, wave)
    return thread


def _gather(do: Recorder, packed: str, across: Var, depth: Var) -> list[str]:
    """A warpgroup's threads compute a tile, 16 bytes each at a time. Returns the loops over tiles."""
    formula = do.state[packed].formula
    others = names(axis for axis in formula.axes if axis not in (across, depth))
    piece, lane = do(split, packed, depth.name, GRANULE // size_of(formula.buffer.dtype))
    is_wide = aligned_run(formula.body, [depth]) > 1
    order = [across.name, piece] if is_wide or is_dense_along(formula.body, [depth]) else [piece, across.name]
    do(reorder, packed, *others, *order, lane)
    turn, thread = do(split, packed, do(fuse, packed, *order), WARPGROUP)
    do(unroll, packed, turn, 8 if is_wide else 2)
    do(bind, packed, thread, "threadIdx.x")
    do(vectorize, packed, lane)
    return others


def _store_as(do: Recorder, packed: str, *last: str) -> None:
    do(reorder, packed, *(loop.name for loop in do.state[packed].loops if loop.name not in last), *last)
    do(layout, packed)


def _in_place(do: Recorder, packed: str, across: Var, depth: Var) -> bool:
    """Lays the tile out as TMA can read it, if there is such a way. Only 16-bit elements can be read transposed."""
    body, size = do.state[packed].formula.body, size_of(do.state[packed].formula.buffer.dtype)
    if is_box(body, across, depth):
        _store_as(do, packed, across.name, depth.name)
        return True
    run = math.gcd(across.extent, _WIDEST // size)
    panel, within = Var("panel", across.extent // run), Var("within", run)
    if size != 2 or not is_box(substitute(body, {across: panel * run + within}), depth, within):
        return False
    outer, inner = do(split, packed, across.name, run)
    _store_as(do, packed, outer, depth.name, inner)
    return True


def _operands(do: Recorder, knobs: Knobs, tile: str, turn: str) -> None:
    """Brings their tiles into shared memory."""
    formula, has_copy = do.state[tile].formula, False
    *_, top, left, row, column = formula.axes
    packs = []
    for at, part in enumerate(operands(formula)):
        across, packed = row if row in part.variables else column, do(pack, tile, at, None, True)
        is_copy = _in_place(do, packed, across, formula.reduce_axes[-1])
        packs.append((packed, across, is_copy))
        has_copy |= is_copy
    for packed, across, is_copy in sorted(packs, key=lambda each: do.state.buffer(each[0]).nbytes):
        if not is_copy:
            _store_as(do, packed, across.name, formula.reduce_axes[-1].name)
            others = _gather(do, packed, across, formula.reduce_axes[-1])
            nbytes, reads = do.state.buffer(packed).nbytes, (left if across is row else top).extent
            is_slow = aligned_run(do.state[packed].formula.body, formula.reduce_axes[-1:]) == 1
            name = "PACK_ROWS" if across is row else "PACK_COLUMNS"
            is_usual = is_slow and reads > 1 and nbytes <= _USUAL_PACKED_BYTES
            is_copy = nbytes <= _MOST_PACKED_BYTES and (not has_copy or knobs.flag(name, is_usual))
            if is_copy:
                if others:
                    do(bind, packed, do(fuse, packed, *others), "blockIdx.x")
                packed, has_copy = do(cache_read, packed, tile), True
        do(set_scope, packed, "shared")
        if is_copy:
            do(tensor_copy, packed)
        do(swizzle, packed)
        do(keep_whole, packed)
        do(compute_at, packed, tile, turn)


def schedule_warpgroups(do: Recorder, knobs: Knobs, gpu: Gpu, head: str, tile: str) -> None:
    state, formula = do.state, do.state[tile].formula
    dtype = (narrowed(factor := operands(formula)[0]) or factor).dtype
    places = [[moving(formula.axes).index(axis) for axis in its] for its in tiling_of(formula)]
    sizes = _sizes(knobs, gpu, formula, state[head].formula, dtype)
    thread = _epilogue(do, knobs, gpu, head, places, sizes)

    blocks, rows, columns = _tiles(do, tile, places, sizes)
    turn, depth = do(split, tile, do(fuse, tile, *names(formula.reduce_axes)), sizes.depth)
    do(keep_whole, tile)
    do(layout, tile)
    do(layout_reduction, tile)
    _operands(do, knobs, tile, turn)
    threads, elements = _by_lanes(do, tile, rows, columns, sizes)
    do(layout, tile)
    products, outer = tile, [*blocks, *threads, turn]
    if dtype in QUARTERS and state[tile].extents()[turn] > 1:
        # wgmma keeps fewer bits of these sums than float32 has, so it sums only one tile's depth.
        products = do(rfactor, tile, turn)
        do(reorder, tile, *outer, *elements)
        for loop in elements:
            do(unroll, tile, loop)
        do(keep_whole, products)
        do(compute_at, products, tile, turn)
    step, depth = do(split, products, depth, DEPTH_BYTES // size_of(dtype))
    do(reorder, products, *outer, step, *elements, depth)
    for loop in (step, *elements):
        do(unroll, products, loop)
    do(tensorize_warpgroups, products, step)
    do(ring, tile, turn, sizes.stages)
    do(compute_at, tile, head, thread)
