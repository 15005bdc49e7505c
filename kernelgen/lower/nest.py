"""A stage once it is known where it is computed and how much of it."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelgen.expr.conditions import all_of, conjuncts
from kernelgen.expr.facts import Facts
from kernelgen.expr.nodes import Buffer, Expr, Load, Var
from kernelgen.expr.simplify import guarded_loads
from kernelgen.expr.windows import sometimes
from kernelgen.ir.statements import THREAD_AXES
from kernelgen.schedule.stage import Loop, Stage

THREADED = (*THREAD_AXES, "vthread")


class Level(NamedTuple):
    """One loop of one stage."""

    stage: str
    loop: Loop
    var: Var


class Dimension(NamedTuple):
    """How one axis of a tensor maps to its buffer."""

    start: Expr
    size: int
    wraps: bool = False


@dataclass
class Nest:
    """A stage's loop nest, after bound inference."""

    stage: Stage
    outer: tuple[Level, ...]  # the loops around it
    own: tuple[Level, ...]
    coordinates: tuple[Expr, ...]  # of the element that an iteration computes
    body: Expr  # it still reads tensors, not buffers
    spatial_guard: Expr
    reduce_guard: Expr
    buffer: Buffer
    dimensions: tuple[Dimension, ...]
    stored_at: int  # how many of the outer loops are around its buffer
    # The innermost of its loops at which all threads of a block work together: -1 for before them all, or None.
    meets_at: int | None
    threads: frozenset[Var] = field(default_factory=frozenset)  # the variables in which a block's threads differ
    scanning: tuple[Level, ...] = ()  # a scan's loops along its axis

    @property
    def first_reduction(self) -> int:
        return next((at for at, level in enumerate(self.own) if level.loop.reduces), len(self.own))

    @functools.cached_property
    def reads(self) -> list[tuple[Load, Facts]]:
        return list(guarded_loads(self.body, Facts().assuming(all_of([self.spatial_guard, self.reduce_guard]))))

    @functools.cached_property
    def guards(self) -> dict[int, list[Expr]]:
        """Those just inside each of its loops. -1 is around them all, and the number of loops is at the store."""
        placed: dict[int, list[Expr]] = {}
        for guard, earliest in ((self.spatial_guard, -1), (self.reduce_guard, self.first_reduction)):
            for at, part in place_guards(guard, self.own):
                # A thread that has nothing to compute must still fetch for the others, and reach their barriers.
                is_divergent = self.meets_at is not None and part.variables & self.threads
                placed.setdefault(max(at, earliest, (self.meets_at or 0) + 1 if is_divergent else -1), []).append(part)
        return placed


def place_guards(guard: Expr, levels: tuple[Level, ...]) -> list[tuple[int, Expr]]:
    """Each part at the last loop that it depends on, and what it implies at the earlier ones, to shorten them."""
    placed = []
    for part in conjuncts(guard):
        depths = [at for at, level in enumerate(levels) if level.var in part.variables] or [-1]
        for at in depths:
            placed.append((at, sometimes(part, frozenset(level.var for level in levels[at + 1 :]))))
    return placed
