"""The rule for a contraction on a GPU: a tile in each thread's registers, fed from tiles in shared memory."""

import math

from kernelgen.compute.tensor import MAX_ELEMENTS
from kernelgen.derive.gpu_fetch import fetch, is_dense_in_depth
from kernelgen.derive.gpu_tensor_cores import factors_of, operand_type, schedule_tensor_cores
from kernelgen.derive.gpu_warpgroups import schedule_warpgroups
from kernelgen.derive.knobs import Knobs, up_to
from kernelgen.derive.placement import fused_loops, inline_operands
from kernelgen.derive.structure import is_sum_of_products, least_volume, moving, names, tiling_of, volume
from kernelgen.expr.dtypes import size_of
from kernelgen.machine import Gpu
from kernelgen.schedule.loops import bind, fuse, partition, pipeline, reorder, split, unroll, vectorize
from kernelgen.schedule.steps import Recorder
from kernelgen.schedule.storage import (
    cache_write,
    compute_at,
    layout,
    layout_reduction,
    operands,
    pack,
    pad_rows,
    rfactor,
)

_GAP_BYTES = 16


def split_depth(do: Recorder, knobs: Knobs, gpu: Gpu, anchor: str) -> str | None:
    """Where there are too few tiles to fill the GPU, blocks share the depth out. Returns the stage of the parts."""
    formula = do.state[anchor].formula
    rows, columns = tiling_of(formula)
    others = [axis for axis in formula.axes if axis not in (*rows, *columns)]
    fewest, tiles = (of(others) * -(-of(rows) // 64) * -(-of(columns) // 64) for of in (least_volume, volume))
    room = MAX_ELEMENTS // formula.buffer.size
    most = min(volume(formula.reduce_axes) // 128, 8 * gpu.multiprocessors // fewest, room)
    usual = 1 << max(0, min(most, gpu.multiprocessors // tiles).bit_length() - 1)
    if (
        most < 2
        or (parts := min(most, knobs.choose("SPLIT_DEPTH", usual, up_to(most, (1, 2, 3, 4, 6, 8, 16, 32))))) == 1
    ):
        return None
    inline_operands(do, anchor, None)
    depth = do(fuse, anchor, *names(formula.reduce_axes))
    share, _ = do(split, anchor, depth, -(-volume(formula.reduce_axes) // parts // 64) * 64)
    part = do(rfactor, anchor, share)
    do(reorder, part, share, *names(formula.axes))
    do(layout, part)
    return part


def _usual_side(extent: int, is_large: bool, gpu: Gpu) -> tuple[int, int]:
    """Threads, and elements for each."""
    threads = min(16, 1 << (gpu.max_threads.bit_length() - 1) // 2, 1 << (extent - 1).bit_length())
    return threads, min(8 if is_large else 4, 1 << (-(-extent // threads) - 1).bit_length())


def _thread_loops(do: Recorder, head: str, loop: str, threads: int, each: int, run: int) -> tuple[str, str, str, str]:
    """For blocks, virtual threads, threads, and a thread's run of neighbouring elements."""
    block, within = do(split, head, loop, threads * each)
    virtual, within = do(split, head, within, threads * run)
    return (block, virtual, *do(split, head, within, run))


def schedule_contraction(do: Recorder, knobs: Knobs, gpu: Gpu, head: str, anchor: str, by_warpgroups: bool) -> None:
    state = do.state
    tile = do(cache_write, head) if head == anchor else anchor
    tiling, axes = tiling_of(state[tile].formula), moving(state[tile].formula.axes)
    places = [[axes.index(axis) for axis in its] for its in tiling]
    inline_operands(do, tile, None)
    formula = state[tile].formula
    if by_warpgroups and factors_of(formula):
        schedule_warpgroups(do, knobs, gpu, head, tile)
        return
    if dtype := operand_type(formula, gpu):
        schedule_tensor_cores(do, knobs, gpu, head, tile, dtype)
        return
    is_large = volume(formula.axes) >= 128 * 128 * gpu.multiprocessors and size_of(formula.buffer.dtype) <= 4
    sides = []
    for name, extent in zip(("ROW", "COLUMN"), map(volume, tiling), strict=True):
        threads, each = _usual_side(extent, is_large, gpu)
        threads = min(32, knobs.choose(f"{name}_THREADS", threads, up_to(extent, (2, 4, 8, 16, 32))))
        sides.append((threads, min(16, knobs.choose(f"{name}S", each, up_to(extent / 2, (1, 2, 4, 8))))))
    (down, rows), (along, columns) = sides
    least = min(32, math.prod(_usual_side(volume(its), is_large, gpu)[0] for its in tiling))
    knobs.require(f"{least} <= $ROW_THREADS * $COLUMN_THREADS <= {min(512, gpu.max_threads)}")
    knobs.require("$ROW_THREADS * $COLUMN_THREADS * ($ROWS * $COLUMNS + 48) <= 65536")
    total = volume(formula.reduce_axes)
    depth = min(64, knobs.choose("DEPTH", 16 if total > 8 else 8, up_to(total, (4, 8, 16, 32))))
    stages = min(4, knobs.choose("STAGES", 2 if total > 32 else 1, up_to(total / 8, (1, 2, 3, 4))))
    is_spread = knobs.flag("VIRTUAL_THREADS", True)
    size = sum(size_of(part.dtype) for part in operands(formula))
    while (max(down * rows, along * columns) + 4) * (
        depth + 16
    ) * size * stages > gpu.shared_bytes and depth * stages > 1:
        depth, stages = (depth, stages - 1) if stages > 1 else (depth // 2, 1)

    loops = fused_loops(do, head, places)
    run = 4 if is_spread and columns % 4 == 0 else 1 if is_spread else columns
    y = _thread_loops(do, head, loops.rows[0], down, rows, 1 if is_spread else rows)
    x = _thread_loops(do, head, loops.columns, along, columns, run)
    do(reorder, head, *(loop for pair in zip(y, x, strict=True) for loop in pair))
    block, thread = do(fuse, head, *loops.others, y[0], x[0]), do(fuse, head, y[2], x[2])
    for loop, axis in ((block, "blockIdx.x"), (y[1], "vthread"), (x[1], "vthread"), (thread, "threadIdx.x")):
        do(bind, head, loop, axis)
    do(unroll, head, y[3])
    if run > 4:
        do(unroll, head, x[3])
    else:
        do(vectorize, head, x[3])
    has_edges = any(
        extent % side for extent, side in zip(map(volume, tiling), (down * rows, along * columns), strict=True)
    )
    if has_edges and gpu.may_branch_to_barriers and knobs.flag("PARTITION", False):
        do(partition, head, block)

    loops = fused_loops(do, tile, places)
    (top, row), (left, column) = (
        do(split, tile, loops.rows[0], down * rows),
        do(split, tile, loops.columns, along * columns),
    )
    do(reorder, tile, top, left, row, column)
    turn, step = do(split, tile, do(fuse, tile, *names(formula.reduce_axes)), depth)
    do(layout, tile)
    do(layout_reduction, tile)
    do(reorder, tile, *loops.others, top, left, turn, step, row, column)
    for loop in (step, row, column):
        do(unroll, tile, loop)
    do(compute_at, tile, head, thread)
    formula = state[tile].formula
    packs = 0
    for at, part in enumerate(operands(formula)):
        used = [axis for axis in formula.axes[-2:] if axis in part.variables]
        if len(used) == 1 and formula.reduce_axes[-1] in part.variables and packs < 4:
            packed, packs = do(pack, tile, at, "shared"), packs + 1
            is_dense = is_dense_in_depth(do, packed, formula.reduce_axes)
            fetch(
                do,
                packed,
                used[0],
                formula.reduce_axes[-1],
                is_dense and used[0].name == row,
                down * along,
                (tile, turn),
            )
            if is_dense:
                do(pad_rows, packed, _GAP_BYTES // size_of(part.dtype))
    if not is_sum_of_products(formula) and total % depth:
        do(partition, tile, turn)
    if stages > 1 and packs:
        is_asynchronous = gpu.capability >= 80 and knobs.flag("ASYNCHRONOUS", True)
        # The products come first, so that one barrier serves both to publish a tile and to free an old one.
        do(pipeline, tile, turn, (*[0] * packs, stages - 1), (*range(1, packs + 1), 0), (0,) * is_asynchronous)
