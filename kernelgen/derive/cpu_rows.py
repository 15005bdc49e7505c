"""The rule for all but contractions on a CPU: a head is computed a strip of rows at a time, after what that needs."""

import math
from collections.abc import Collection

from kernelgen.derive.cpu_reduction import along_depth
from kernelgen.derive.knobs import Knobs, up_to
from kernelgen.derive.placement import Follows, group_of
from kernelgen.derive.structure import (
    cost,
    dense_tail,
    feeders,
    moving,
    names,
    ragged_axes,
    runs_along_depth,
    stride_along,
    volume,
    widest,
)
from kernelgen.expr.nodes import Var, loads_in
from kernelgen.machine import Cpu
from kernelgen.schedule.loops import fuse, parallel, partition, reorder, split, unroll, vectorize
from kernelgen.schedule.steps import Recorder, fuse_blocks
from kernelgen.schedule.storage import cache_write, compute_at, layout, pad_rows, rolling_buffer

_UNROLLED_WORK = 160  # instructions, about
_LINE = 1024  # elements: what stands for a row where there is only one axis
WORTH_THREADS = 20_000  # operations


class _Rule:
    def __init__(self, do: Recorder, knobs: Knobs, cpu: Cpu, head: str, apart: Collection[str]) -> None:
        self._do, self._knobs, self._cpu, self._head, state = do, knobs, cpu, head, do.state
        if state[head].formula.reducer:
            do(cache_write, head)
        group = group_of(state, head, apart)
        for name in list(group):  # a reduction by columns is kept in registers, tile by tile, by a stage that stores it
            is_fed = any(name in feeders(state, reader.name) for reader in state.readers(name))
            if state[name].formula.reducer and not runs_along_depth(state[name].formula) and not is_fed:
                do(cache_write, name)
        self.group = group_of(state, head, apart)
        self._tiles = {
            name: [
                its for its in feeders(state, name) if its in self.group and not runs_along_depth(state[its].formula)
            ]
            for name in self.group
        }
        in_tiles = {its for tiles in self._tiles.values() for its in tiles}
        self._members = [name for name in self.group if name != head and name not in in_tiles]
        self._axes = moving(state[head].formula.axes)
        self._deep = [name for name in self._members if runs_along_depth(state[name].formula)]
        self._is_by_element = any(self.group[name].depth == len(self._axes) for name in self._deep)
        formulas = [state[name].formula for name in self.group]
        self._lanes = cpu.vector_bytes // widest(*(each.body for each in formulas))
        self._work = sum(volume((*each.axes, *each.reduce_axes)) * (1 + cost(each.body)) for each in formulas)
        run = self._axes[-1:] if self._deep else self._run(head, self._axes[bool(self._members) :])
        # How many of the head's axes have loops around the strip.
        self._levels = len(self._axes) - (len(run) if len(self._axes) > 1 and not self._is_by_element else 0)
        longest = max(volume(run), *(volume(each.reduce_axes or each.axes[-1:]) for each in formulas))
        self._vectors = knobs.choose(
            "VECTORS", min(4, -(-longest // self._lanes)), up_to(longest / self._lanes, (1, 2, 3, 4, 6, 8))
        )
        self._cuts = knobs.flag("PARTITION", True)

    def _run(self, stage: str, axes: list[Var]) -> list[Var]:
        """The last axes, for the lanes to run along: several if the last alone would waste lanes and reads allow."""
        state = self._do.state
        count = len(dense_tail(state[stage].formula.body, axes))
        for tile in (state[name].formula for name in self._tiles[stage]):
            count = min(count, len(dense_tail(tile.body, moving(tile.axes))))
        is_free = not self._members and not self._tiles[stage]
        while count > 1 and not is_free and volume(axes[1 - count :]) >= self._lanes:
            count -= 1
        return axes[len(axes) - count :]

    def apply(self) -> None:
        do, head = self._do, self._head
        if self._axes:
            do(
                reorder,
                head,
                *names(axis for axis in do.state[head].formula.axes if axis.extent == 1),
                *names(self._axes),
            )
        if self._members:
            self._with_members()
        elif self._tiles[head] or not self._transposing():
            self._alone()

    def _in_parallel(self, loops: list[str]) -> list[str]:
        """Shares out these, the outermost, and returns what stands for each afterwards."""
        do, head, threads = self._do, self._head, self._cpu.threads
        if threads == 1 or not loops or not self._knobs.flag("PARALLEL", self._work >= WORTH_THREADS):
            return loops
        if do.state[head].lengths()[loops[-1]].variables:  # a run for each thread would be too long at a small size
            run = max(1, min(8, do.state[head].extents()[loops[-1]] // (64 * threads)))
            share, rest = do(split, head, loops[-1], run)
            do(parallel, head, fused := do(fuse, head, *loops[:-1], share))
            return [*[fused] * (len(loops) - 1), rest]
        # The last is cut into one run for each thread, along which buffers can still roll.
        share, rest = do(split, head, loops[-1], parts=threads)
        is_enough = volume(Var("", do.state[head].extents()[loop]) for loop in loops[:-1]) % threads == 0
        do(parallel, head, fused := do(fuse, head, *loops[:-1], *[share] * (not is_enough or not loops[:-1])))
        return [*[fused] * (len(loops) - 1), rest]

    def _alone(self) -> None:
        do, head, axes, tiles = self._do, self._head, self._axes, self._tiles[self._head]
        if not axes:
            self._columns(head, do.state[head].formula.axes[-1].name, None)
            return
        run = self._run(head, axes)
        outer, row = names(axes[: -len(run)]), None
        if tiles and outer:
            rows = self._knobs.choose(
                "ROWS", min(axes[-2].extent, max(1, 4 // self._vectors)), up_to(axes[-2].extent, (1, 2, 3, 4, 6))
            )
            self._knobs.require(f"$ROWS * $VECTORS <= {max(8, self._cpu.vector_registers * 3 // 4)}")
            outer[-1], row = do(split, head, outer[-1], rows)
        columns = do(fuse, head, *names(run))
        if not outer:
            block, columns = do(split, head, columns, self._lanes * self._vectors * 16)
            outer = [block]
        outer = self._in_parallel(outer)
        self._columns(head, columns, row, len(run))
        if self._cuts and row:
            do(partition, head, outer[-1])

    def _transposing(self) -> bool:
        """Where a read runs across the rows, square tiles let it be transposed in registers."""
        do, head, axes = self._do, self._head, self._axes
        reads = [
            each
            for each in loads_in(do.state[head].formula.body)
            if axes and abs(stride_along(each, axes[-1:]) or 0) > 2
        ]
        across = next((axis for each in reads for axis in axes[:-1] if stride_along(each, [axis]) == 1), None)
        if across is None:
            return False
        block = self._lanes * self._knobs.choose("TILES", 4, (1, 2, 8, 16))
        (top, tiles), (left, vectors) = (do(split, head, axis.name, block) for axis in (across, axes[-1]))
        (tile, row), (vector, lane) = do(split, head, tiles, self._lanes), do(split, head, vectors, self._lanes)
        outer = [*names(axis for axis in axes[:-1] if axis is not across), top]
        do(reorder, head, *outer, left, tile, vector, row, lane)
        self._in_parallel(outer)
        do(unroll, head, row)
        do(vectorize, head, lane)
        if self._cuts:
            do(partition, head, tile, vector)
        return True

    def _with_members(self) -> None:
        do, head, knobs, levels = self._do, self._head, self._knobs, self._levels
        overlaps = any(self.group[name].overlaps for name in self._members)
        rolls = overlaps and knobs.flag("ROLL", True)
        loops, last = names(self._axes[:levels]), names(self._axes or do.state[head].formula.axes)[-1]
        if self._axes[levels:]:
            last = do(fuse, head, *names(self._axes[levels:]))
        if loops:
            is_line = len(self._axes) == 1 and not self._is_by_element
            rows = knobs.choose(
                "ROWS",
                self._usual_rows(),
                up_to(self._axes[levels - 1].extent / (_LINE if is_line else 1), (1, 2, 3, 4, 6, 8, 16, 32)),
            )
            loops[-1], within = do(split, head, loops[-1], rows * (_LINE if is_line else 1))
            last = within if levels == len(self._axes) else last
            shallowest = min(levels, *(self.group[name].depth for name in self._members))
            loops[:shallowest] = self._in_parallel(loops[:shallowest])
        else:
            rows = 1
        if self._is_by_element and not self._tiles[head] and rows < self._lanes:
            do(unroll, head, last)
        else:
            self._columns(head, last, None, max(1, len(self._axes) - levels))
        for name in self._members:
            follows = self.group[name]
            depth = min(levels, follows.depth)
            host = (head, loops[depth - 1]) if depth else None
            self._member(name, follows, depth, host, rows)
            if host:
                do(compute_at, name, *host)
                if rolls and follows.overlaps and depth == levels:
                    do(rolling_buffer, name)
        if self._cuts and loops and rows > 1 and self._deep:
            do(partition, head, loops[-1])
        if self._members[1:] and knobs.flag("FUSE", True):
            do(fuse_blocks)

    def _usual_rows(self) -> int:
        """Short rows are mostly latency, which several at once hide."""
        depths = [volume(self._do.state[name].formula.reduce_axes) for name in self._deep]
        shares = (
            any(len(loads_in(self._do.state[name].formula.body)) > 1 for name in self._deep) and self._is_by_element
        )
        vectors = max(depths) / self._lanes if depths else math.inf
        return min(self._axes[self._levels - 1].extent, 4 if shares or vectors <= 16 else 2 if vectors <= 96 else 1)

    def _member(self, name: str, follows: Follows, depth: int, host: tuple[str, str] | None, rows: int) -> None:
        formula = self._do.state[name].formula
        own = [axis for axis in moving(formula.axes) if follows.axes.get(axis) not in self._axes[:depth]]
        if name in self._deep:
            is_small = not own and not follows.overlaps and rows * self._vectors <= self._cpu.vector_registers // 2
            tile = host if is_small and not ragged_axes(formula) else None
            along_depth(self._do, name, self._lanes, self._vectors, tile)
        elif own or self._tiles[name] or follows.overlaps or len(self._axes) == 1:
            axes = moving(formula.axes) or [formula.axes[-1]]
            self._do(reorder, name, *names(axis for axis in formula.axes if axis not in axes), *names(axes))
            run = self._run(name, own) if own and own == axes[-len(own) :] else axes[-1:]
            self._columns(name, self._do(fuse, name, *names(run)), None, len(run))
            is_long = axes[-1].extent > self._lanes and axes[-1] is formula.axes[-1] and axes[-1] in own
            if axes[1:] and is_long:  # so that every row begins a vector
                self._do(pad_rows, name, -axes[-1].extent % self._lanes)

    def _columns(self, stage: str, loop: str, row: str | None, fused: int = 1) -> None:
        """Vectors along a stage's last loop, which covers `fused` axes, with its reductions in registers."""
        do, tiles = self._do, self._tiles[stage]
        outer, inner = do(split, stage, loop, self._lanes * self._vectors)
        vector, lane = do(split, stage, inner, self._lanes)
        if row:
            do(reorder, stage, outer, row)
            do(unroll, stage, row)
        do(unroll, stage, vector)
        do(vectorize, stage, lane)
        if self._cuts:
            do(partition, stage, outer)
        for tile in tiles:
            self._tile(tile, fused)
            do(compute_at, tile, stage, outer)

    def _tile(self, tile: str, fused: int) -> None:
        do, formula = self._do, self._do.state[tile].formula
        run = (moving(formula.axes) or formula.axes)[-fused:]
        spatial, last = names(axis for axis in formula.axes if axis not in run), run[-1]
        do(reorder, tile, *spatial, *names(run))
        vector, lane = do(split, tile, do(fuse, tile, *names(run)), self._lanes)
        spatial.append(vector)
        if fused > 1:
            do(layout, tile)
        do(reorder, tile, *names(formula.reduce_axes), *spatial, lane)
        work = self._vectors * (1 + cost(formula.body))
        for axis in reversed(formula.reduce_axes):
            if (work := work * axis.extent) <= _UNROLLED_WORK:
                do(unroll, tile, axis.name)
        for loop in spatial:
            do(unroll, tile, loop)
        do(vectorize, tile, lane)
        if fused == 1 and last is formula.axes[-1] and last.extent < self._lanes * self._vectors:
            do(pad_rows, tile, -last.extent % self._lanes)


def schedule_rows(do: Recorder, knobs: Knobs, cpu: Cpu, head: str, apart: Collection[str]) -> set[str]:
    """Returns the stages that it has scheduled."""
    (rule := _Rule(do, knobs, cpu, head, apart)).apply()
    return set(rule.group)
