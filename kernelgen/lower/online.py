"""The sum of an online softmax. Each part comes with the shift of its exponentials, and the sum follows the largest."""

from typing import NamedTuple

import numpy as np

from kernelgen.errors import ScheduleError
from kernelgen.expr.nodes import Buffer, Expr, const, load
from kernelgen.expr.simplify import make
from kernelgen.ir.statements import GPU_AXES, Stmt, Store, seq
from kernelgen.lower.nest import Level, Nest


class Rescaling(NamedTuple):
    """The parts of such a sum. `start` and `advance` run once for each row, and `term` is an element's next sum."""

    rows: list[Level]  # the loops within the reduction loop along which the shift differs
    buffers: list[Buffer]
    start: Stmt
    advance: Stmt
    term: Expr


def rescaling(nest: Nest, total: Expr, part: Expr, shift: Expr) -> Rescaling:
    first, name = nest.first_reduction, nest.stage.name
    if any(level.loop.reduces for level in nest.own[first + 1 :]) or nest.own[first].loop.kind not in (
        "serial",
        "unrolled",
    ):
        raise ScheduleError(f"{name} is the sum of an online softmax, so it must have one reduction loop, a serial one")
    rows = [
        level for level in nest.own[first + 1 :] if level.var in shift.variables and level.loop.kind not in GPU_AXES
    ]
    shape = tuple(level.var.extent for level in rows) or (1,)
    buffers = [Buffer(f"{name}.{role}", total.dtype, shape, "local") for role in ("shift", "old", "new")]
    top, old, new = (load(buffer, [level.var for level in rows] or [0]) for buffer in buffers)
    higher = make("max", top, shift)
    factors = [Store(factor, make("exp", make("sub", its, higher))) for factor, its in ((old, top), (new, shift))]
    # The least finite number, since minus infinity less itself would be NaN.
    start = Store(top, const(np.finfo(total.dtype).min, total.dtype))
    term = make("add", make("mul", total, old), make("mul", part, new))
    return Rescaling(rows, buffers, start, seq([*factors, Store(top, higher)]), term)
