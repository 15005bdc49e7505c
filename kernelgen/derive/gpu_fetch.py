"""How a block's threads fill a contraction's tiles of its operands in shared memory."""

from collections.abc import Sequence

from kernelgen.derive.structure import aligned_run, is_dense_along, names
from kernelgen.expr.dtypes import size_of
from kernelgen.expr.nodes import Expr, Var
from kernelgen.schedule.loops import bind, fuse, reorder, split, unroll, vectorize
from kernelgen.schedule.steps import Recorder
from kernelgen.schedule.storage import compute_at, layout


def is_dense_in_depth(do: Recorder, packed: str, depth: Sequence[Var]) -> bool:
    formula = do.state[packed].formula
    return depth[-1] in formula.axes and is_dense_along(formula.body, depth[-1:])


def lies_along_depth(operand: Expr, across: Sequence[Var], depth: Sequence[Var]) -> bool:
    """Whether it is better copied in runs along the depth than across it."""
    along, other = aligned_run(operand, depth), aligned_run(operand, across)
    return along > other or (along == other and (along > 1 or is_dense_along(operand, depth)))


def fetch(
    do: Recorder, packed: str, across: Var, depth: Var, is_depth_last: bool, threads: int, host: tuple[str, str]
) -> None:
    """The tile's axes are `across` and `depth`. Neighbouring threads read neighbouring memory, whatever the layout."""
    formula = do.state[packed].formula
    tile = [axis for axis in ((across, depth) if is_depth_last else (depth, across)) if axis in formula.axes]
    others = names(axis for axis in formula.axes if axis not in tile)
    do(reorder, packed, *others, *names(tile))
    do(layout, packed)
    is_dense, run = is_dense_along(formula.body, tile[-1:]), aligned_run(formula.body, tile[-1:])
    if not is_dense and run == 1 and is_dense_along(formula.body, tile[:1]):
        tile.reverse()
        do(reorder, packed, *names(tile))
    lanes = 16 // size_of(formula.buffer.dtype) if is_dense and run == 1 else run
    while lanes > 1 and (tile[-1].extent % lanes or across.extent * depth.extent < threads * lanes):
        lanes //= 2
    turn, within = do(split, packed, do(fuse, packed, *others, *names(tile)), threads * lanes)
    thread, lane = do(split, packed, within, lanes)
    do(unroll, packed, turn, None if across.extent * depth.extent <= 16 * threads * lanes else 8)
    do(bind, packed, thread, "threadIdx.x")
    do(vectorize, packed, lane)
    do(compute_at, packed, *host)
