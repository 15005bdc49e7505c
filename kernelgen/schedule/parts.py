"""The step that takes the long rows of a scan or a top-k in parts, which can be computed side by side."""

from collections.abc import Sequence

from kernelgen.compute.operator import Formula, unused
from kernelgen.errors import ScheduleError
from kernelgen.expr.conditions import at_most, below
from kernelgen.expr.division import floordiv, mod
from kernelgen.expr.dtypes import INDEX, identity_of
from kernelgen.expr.lengths import axis_for
from kernelgen.expr.nodes import ZERO, Expr, Load, Op, Var, buffer_over, const, length_of, load
from kernelgen.expr.simplify import cast, kept_in_bounds, make, maximum, minimum, select, substitute
from kernelgen.schedule.stage import Stage
from kernelgen.schedule.state import State


class _Parts:
    def __init__(self, state: State, formula: Formula, size: int) -> None:
        self._state, self._formula, self._size = state, formula, size
        self._row = formula.reduce_axes[0] if formula.reduce_axes else formula.ordered_axis
        self._part = self._axis("part", floordiv(length_of(self._row) + size - 1, size))
        self._within = self._axis("within", const(size))

    def _axis(self, name: str, length: Expr) -> Var:
        return axis_for(unused(name, [axis.name for axis in (*self._formula.axes, self._row)]), length)

    def _add(self, role: str, own: Sequence[Var], body: Expr, reducer: str, *over: Var) -> Load:
        """A stage with its `own` axes in the place of the ordered one."""
        formula, place = self._formula, self._formula.axes.index(self._formula.ordered_axis)
        axes = (*formula.axes[:place], *own, *formula.axes[place + 1 :])
        buffer = buffer_over(self._state.new_name(f"{formula.buffer.name}.{role}"), formula.buffer.dtype, axes)
        self._state.insert(Stage.of(Formula(buffer, axes, kept_in_bounds(body), reducer, over)), formula.buffer.name)
        return load(buffer, (axis if axis.extent > 1 else ZERO for axis in axes))

    def _padded(self, term: Expr, at: Expr, reducer: str) -> Expr:
        identity = const(identity_of(reducer, term.dtype), term.dtype)
        return select(below(at, length_of(self._row)), substitute(term, {self._row: at}), identity)

    def scanned(self, reducer: str, term: Expr) -> Expr:
        """Each part's scan starts from the totals of the parts before it."""
        part, within, dtype = self._part, self._within, term.dtype

        def running(initial: Expr, axis: Var, each: Expr) -> Expr:
            return make(reducer, Op("previous", (initial, axis), dtype), each)

        term = self._padded(term, part * self._size + within, reducer)
        totals = substitute(self._add("totals", [part], term, reducer, within), {part: part - 1})
        earlier = select(at_most(1, part), totals, const(identity_of(reducer, dtype), dtype))
        starts = self._add("starts", [part], running(self._formula.ordering.args[0], part, earlier), "scan")
        parts = self._add("parts", [part, within], running(starts, within, term), "scan")
        return substitute(parts, {part: floordiv(self._row, self._size), within: mod(self._row, self._size)})

    def ranked(self, key: Expr) -> Expr:
        """The largest of all are among the largest of each part."""
        part, ranks = self._part, self._formula.ordered_axis
        count, first = ranks.extent, self._padded(key, part * self._size + self._within, "max")
        place = self._axis("place", const(count))
        parts = self._add("parts", [part, place], Op("ranked", (first, place), key.dtype), "rank", self._within)

        def clamped(data: Expr, length: Expr) -> Expr:
            return minimum(maximum(cast(data, INDEX), 0), length - 1)

        def index(candidate: Expr) -> Expr:
            its = substitute(parts, {part: floordiv(candidate, count), place: mod(candidate, count)})
            return floordiv(candidate, count) * self._size + clamped(its, const(self._size))

        among = self._axis("among", length_of(part) * count)
        second = Op("ranked", (self._padded(key, index(among), "max"), ranks), key.dtype)
        return cast(index(clamped(self._add("best", [ranks], second, "rank", among), length_of(among))), "int32")


def in_parts(state: State, stage: str, size: int) -> str:
    """Take a top-k, or a running sum, maximum or minimum, in parts of `size`. Returns the stage that joins them."""
    formula = state[stage].formula
    if not formula.is_ordered or (formula.reducer == "scan" and formula.running_term is None):
        raise ScheduleError(f"{stage} is neither a top-k nor a running sum, maximum or minimum")
    if state[stage] != Stage.of(formula) or state.guests(stage):
        raise ScheduleError(f"{stage} is scheduled already; make this its first step")
    least = max(2, formula.ordered_axis.extent if formula.reducer == "rank" else 0)
    length = (formula.reduce_axes or [formula.ordered_axis])[0].extent
    if not least <= size < length:
        raise ScheduleError(f"a part must have at least {least} elements, and fewer than the row's {length}")
    parts = _Parts(state, formula, size)
    joining = state.new_name(f"{stage}.{'starts' if formula.reducer == 'scan' else 'best'}")
    if formula.reducer == "scan" and isinstance(formula.body, Op) and formula.running_term is not None:
        body = parts.scanned(formula.body.name, formula.running_term)
    else:
        body = parts.ranked(formula.ordering.args[0])
    state.put(Stage.of(Formula(formula.buffer, formula.axes, kept_in_bounds(body))))
    return joining
