"""How a contraction's packed operands are laid out, and the loops that fill them, on a CPU."""

from kernelgen.compute.operator import Formula
from kernelgen.derive.structure import dense_tail, is_dense_along, moving, names, stride_along, volume
from kernelgen.expr.nodes import loads_in
from kernelgen.schedule.loops import fuse, partition, reorder, split, unroll, vectorize
from kernelgen.schedule.steps import Recorder
from kernelgen.schedule.storage import compute_at, layout, pad_rows

_UNROLLED_WINDOW = 27


def pack_columns(do: Recorder, packed: str, tile: Formula, vectors: int, host: tuple[str, str]) -> None:
    """Into panels as wide as the tile, each in the order that the tile reads it."""
    formula, (across, lane) = do.state[packed].formula, tile.axes[-2:]
    depth = [axis for axis in formula.axes if axis in tile.reduce_axes]
    others = names(axis for axis in formula.axes if axis not in (*depth, across, lane))
    panel, vector = ([its] for its in do(split, packed, across.name, vectors)) if across in formula.axes else ([], [])
    do(reorder, packed, *others, *panel, *names(depth), *vector, lane.name)
    is_dense, run = is_dense_along(formula.body, [lane]), dense_tail(formula.body, depth)
    is_turned = all(abs(stride_along(each, [lane]) or 0) > 2 for each in loads_in(formula.body)) and is_dense_along(
        formula.body, run
    )
    do(layout, packed)
    if is_turned:
        tiles, column = do(split, packed, do(fuse, packed, *names(run)), lane.extent)
        do(reorder, packed, *panel, *vector, *names(depth[: -len(run)]), tiles, column)
        do(unroll, packed, column)
        do(partition, packed, *vector, tiles)
    elif is_dense and not depth[1:]:
        # A few rows at a time, so that both the reads and the writes run along cache lines.
        top, row = do(split, packed, depth[0].name, 8)
        do(reorder, packed, top, *panel, row, *vector)
        for loop in vector:
            do(unroll, packed, loop)
        do(partition, packed, *panel or [top])
    elif volume(depth[1:]) <= _UNROLLED_WINDOW:  # the masks and offsets then stay the same along the first axis
        do(reorder, packed, *vector, *names(depth))
        for axis in depth[1:]:
            do(unroll, packed, axis.name)
    else:
        do(reorder, packed, *vector, *names(depth[1:]), depth[0].name)
    do(vectorize, packed, lane.name)
    do(compute_at, packed, *host)


def pack_along_depth(do: Recorder, packed: str, host: tuple[str, str], lanes: int) -> None:
    """Row by row. The gap keeps rows whose length is a power of two out of each other's cache sets."""
    formula = do.state[packed].formula
    axes = moving(formula.axes) or [formula.axes[-1]]
    vector, lane = do(split, packed, axes[-1].name, lanes)
    across = next(
        (
            axis
            for axis in axes[:-1]
            if not is_dense_along(formula.body, axes[-1:]) and is_dense_along(formula.body, [axis])
        ),
        None,
    )
    if across is not None:
        tile, row = do(split, packed, across.name, lanes)
        do(
            reorder,
            packed,
            *names(axis for axis in formula.axes if axis not in (across, axes[-1])),
            tile,
            vector,
            row,
            lane,
        )
        do(unroll, packed, row)
    do(vectorize, packed, lane)
    do(partition, packed, vector)
    if axes[-1].extent % (8 * lanes) == 0:
        do(pad_rows, packed, lanes)
    do(compute_at, packed, *host)
