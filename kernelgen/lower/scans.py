"""A scan keeps its running values in a buffer of their own, while its loops go along its axis in order."""

from collections.abc import Sequence

from kernelgen.errors import ScheduleError
from kernelgen.expr.nodes import Buffer, Expr, Load, Op, Var, load, terms_of
from kernelgen.expr.simplify import make
from kernelgen.ir.statements import GPU_AXES, Stmt, Store, seq
from kernelgen.lower.nest import Level
from kernelgen.schedule.stage import Stage


def scanning(stage: Stage, own: Sequence[Level], axes: dict[Var, Expr], on_cpu: bool) -> list[Level]:
    """The loops along its axis. `axes` are in terms of the loops."""
    along, what = stage.formula.ordered_axis, f"{stage.name} is a scan along {stage.formula.ordered_axis.name}"
    levels = [level for level in own if level.var in axes[along].variables]
    terms, _ = terms_of(axes[along])
    is_mixed = any(value.variables & axes[along].variables for axis, value in axes.items() if axis is not along)
    strides = [terms.get(level.var, 0) for level in levels]
    if is_mixed or len(terms) != len(levels) or 0 in strides or strides != sorted(set(strides), reverse=True):
        raise ScheduleError(f"{what}, whose loops must stay in their order, and cannot be fused with others")
    for _, loop, _ in levels:
        if loop.kind not in ("serial", "unrolled", *["vector"] * (on_cpu and bool(stage.formula.running_term))):
            raise ScheduleError(
                f"{what}, so the iterations of {loop.name} depend on each other, and cannot be {loop.kind}"
            )
    return levels


def carry_of(stage: Stage, own: Sequence[Level], along: Sequence[Level]) -> Load:
    """One running value for each iteration of the other loops that lie within the first loop `along` the axis."""
    inside = own[own.index(along[0]) :] if along else ()
    others = [level.var for level in inside if level not in along and level.loop.kind not in GPU_AXES]
    shape = tuple(var.extent for var in others) or (1,)
    return load(Buffer(f"{stage.name}.carry", stage.formula.buffer.dtype, shape, "local"), others or [0])


def advance(target: Load, carry: Load, value: Expr, last: Level) -> Stmt:
    """With its lanes along the axis, a vector of terms is scanned by shuffles."""
    if last.loop.kind != "vector":
        return seq([Store(carry, value), Store(target, carry)])
    assert isinstance(value, Op)
    term = value.args[value.args[0] is carry]
    within = make(f"running_{value.name}", term, last.var)  # a vector, even if the term is the same in all lanes
    return seq([Store(target, make(value.name, carry, within)), Store(carry, make(value.name, carry, term))])
