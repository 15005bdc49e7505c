"""Rolling buffers: a producer whose window slides keeps the overlap, and computes only what the last window lacked.

Going outwards from where it is computed, each loop may slide one more axis. The outermost of them wraps round in a
buffer of the window's size. The other axes are kept whole, since the next turn of that loop comes back to them.
"""

from collections.abc import Mapping, Sequence

from kernelgen.expr.conditions import all_of, at_most, below, negation
from kernelgen.expr.facts import NO_FACTS
from kernelgen.expr.intervals import Interval
from kernelgen.expr.nodes import ZERO, Expr, Op, Var, const, terms_of
from kernelgen.expr.simplify import simplify, substitute
from kernelgen.expr.windows import Window
from kernelgen.lower.nest import Dimension, Level, Nest


def _never_falls(index: Expr, var: Var) -> bool:
    def rises(term: Expr) -> bool:
        if isinstance(term, Op) and term.name in ("floordiv", "min", "max"):
            is_divided = term.name != "floordiv" or not term.args[1].variables
            return is_divided and all(_never_falls(arg, var) for arg in term.args)
        return term is var

    return all(factor > 0 and rises(term) for term, factor in terms_of(index)[0].items() if var in term.variables)


def _sliding(windows: Sequence[Window], outer: Sequence[Level]) -> dict[int, int]:
    """For each axis that slides, the place of its loop. The innermost comes first."""
    sliding: dict[int, int] = {}
    for at, (_, loop, var) in reversed(list(enumerate(outer))):
        moved = [axis for axis, each in enumerate(windows) if var in each.start.variables]
        if loop.kind not in ("serial", "unrolled") or loop.slots:
            break
        if var.extent > 1:
            if len(moved) != 1 or moved[0] in sliding or not _never_falls(windows[moved[0]].start, var):
                break
            sliding[moved[0]] = at
    for axis, at in reversed(
        list(sliding.items())
    ):  # to store outside a loop whose windows never overlap gains nothing
        start, var = windows[axis].start, outer[at].var
        if NO_FACTS.bounds(start - substitute(start, {var: var - 1})).low < windows[axis].size:
            break
        del sliding[axis]
    return sliding


def roll(
    needed: Sequence[tuple[Window, Interval]],
    coordinates: Sequence[Expr],
    outer: Sequence[Level],
    nests: Mapping[str, Nest],
) -> tuple[tuple[Dimension, ...], int, Expr]:
    """The buffer's dimensions, how many loops are around it, and whether an element is yet to be computed."""
    sliding = _sliding([its for its, _ in needed], outer)
    stored_at = min(sliding.values(), default=len(outer))
    reached = []  # the guards between the buffer and the stage: where one fails, nothing is computed
    for level in outer[stored_at:]:
        nest = nests[level.stage]
        at = nest.own.index(level)
        reached += [*nest.guards.get(at, []), *(nest.guards.get(-1, []) if at == 0 else [])]
    dimensions, conditions = [], []
    for axis, (its, hull) in enumerate(needed):
        if axis not in sliding:
            dimensions.append(Dimension(*its))
            continue
        wraps, var = sliding[axis] == stored_at, outer[sliding[axis]].var
        dimensions.append(Dimension(ZERO, its.size, True) if wraps else Dimension(const(hull.low), hull.size))
        before = {var: var - 1}
        ran = all_of([at_most(1, var), substitute(all_of(reached), before)])
        known = NO_FACTS.assuming(all_of(reached))
        held = all_of([simplify(ran, known), below(coordinates[axis], substitute(its.start, before) + its.size)])
        conditions.append(negation(held))
    return tuple(dimensions), stored_at, all_of(conditions)
