"""The loops of a contraction's register tile, on a CPU."""

from kernelgen.derive.knobs import Knobs
from kernelgen.derive.structure import cost, moving, names, stride_along, volume
from kernelgen.expr.nodes import Expr, Op, Var, length_of, loads_in, walk
from kernelgen.schedule.loops import fuse, reorder, unroll, vectorize
from kernelgen.schedule.steps import Recorder

_UNROLLED_PRODUCTS, _LONG_LOOP = 200, 12


def _is_one_loop(body: Expr, axes: list[Var]) -> bool:
    """Whether they can be fused at no cost: every read moves by a fixed step, and only the first axis is tested."""
    tested = {
        var for node in walk(body) if isinstance(node, Op) and node.name == "select" for var in node.args[0].variables
    }
    is_plain = tested.isdisjoint(axes[1:]) and not any(length_of(axis).variables for axis in axes)
    return not axes[1:] or (is_plain and all(stride_along(each, axes) is not None for each in loads_in(body)))


def keep_in_registers(do: Recorder, knobs: Knobs, tile: str, sums: int) -> str | None:
    """Unrolls the tile's `sums` vectors within its loops over the depth. Returns the innermost that is left.

    A longer loop takes the place of a short window, since gcc spills the sums where that is unrolled.
    """
    formula = do.state[tile].formula
    (*spatial, lane), depth = names(formula.axes), moving(formula.reduce_axes)
    do(reorder, tile, *names(axis for axis in formula.reduce_axes if axis not in depth), *names(depth), *spatial, lane)
    for loop in spatial:
        do(unroll, tile, loop)
    do(vectorize, tile, lane)
    times, work = knobs.choose("UNROLL", 2, (1, 2, 4, 8)), sums * cost(formula.body)
    if not depth:
        return None
    run = next(depth[at:] for at in range(len(depth)) if _is_one_loop(formula.body, depth[at:]))
    extents = {axis.name: axis.extent for axis in depth[: -len(run)]} | {do(fuse, tile, *names(run)): volume(run)}
    loops, longest = list(extents), max(reversed(extents), key=extents.__getitem__)
    if loops[1:] and extents[loops[-1]] < _LONG_LOOP:
        if knobs.flag("UNROLL_WINDOW", 2 * extents[longest] < _LONG_LOOP):
            while loops[1:] and (work := work * extents[loops[-1]]) <= _UNROLLED_PRODUCTS:
                do(unroll, tile, loops.pop())
            return loops[-1]
        do(reorder, tile, *(loops := sorted(loops, key=longest.__eq__)))
    if work * times <= _UNROLLED_PRODUCTS:
        do(unroll, tile, loops[-1], times)
    return loops[-1]
