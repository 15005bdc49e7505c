"""Ends a reduction loop early where data gives its extent. The terms keep their test, so this only saves time."""

from collections.abc import Collection

from kernelgen.expr.division import floordiv
from kernelgen.expr.facts import NO_FACTS
from kernelgen.expr.nodes import Expr, const, separate, stride_of
from kernelgen.expr.simplify import kept_in_bounds, minimum
from kernelgen.lower.nest import Nest
from kernelgen.schedule.stage import data_limits


def stop_of(nest: Nest, at: int, hosted: Collection[str]) -> Expr:
    """Of one of its loops. The `hosted` tensors change as loops run, so they cannot end one."""
    _, loop, var = nest.own[at]
    stops: list[Expr] = [const(var.extent)]
    is_shared = nest.meets_at is not None and nest.meets_at >= at  # all threads must reach its barriers
    if loop.reduces and loop.kind == "serial" and not loop.slots and not is_shared and nest.stage.formula.is_reduction:
        for over in data_limits(nest.body, nest.stage.formula.reducer):
            inner, rest = separate(over, (level.var for level in nest.own[at + 1 :]))
            stride = stride_of(rest, var) or 0
            is_steady = (
                not inner.buffers and var not in inner.variables and all(its.name not in hosted for its in rest.buffers)
            )
            if stride > 0 and is_steady:
                stops.append(kept_in_bounds(floordiv(var * stride - rest - NO_FACTS.bounds(inner).low, stride) + 1))
    return minimum(*stops)
