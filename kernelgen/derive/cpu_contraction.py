"""The rule for a contraction on a CPU: a tile in registers, within blocks whose operands are packed to stay in cache.

Up to three stages share the work. The tile reduces over one block of the depth, the collector adds up the tiles, and
the head applies the epilogue, or transposes, a block at a time. The collector is the head itself where it can be.
"""

import math

from kernelgen.derive.cpu_decoding import schedule_decoding
from kernelgen.derive.cpu_forms import (
    ROWS,
    VECTORS,
    forms_of,
    most_rows,
    reads_in_place,
    takes_far_elements,
    usual_tile,
)
from kernelgen.derive.cpu_packing import pack_along_depth, pack_columns
from kernelgen.derive.cpu_reduction import along_depth
from kernelgen.derive.cpu_registers import keep_in_registers
from kernelgen.derive.cpu_rows import WORTH_THREADS
from kernelgen.derive.knobs import Knobs, evened, up_to
from kernelgen.derive.placement import Loops, fused_loops, inline_operands, with_cheap_producers
from kernelgen.derive.structure import (
    Tiling,
    cost,
    decoded_panel,
    is_dense_along,
    is_in_panels,
    least_volume,
    moving,
    names,
    products_in,
    volume,
    widest,
)
from kernelgen.expr.nodes import Load, loads_in
from kernelgen.machine import Cpu
from kernelgen.schedule.loops import fuse, parallel, partition, prefetch, reorder, split, unroll, vectorize
from kernelgen.schedule.steps import Recorder
from kernelgen.schedule.storage import cache_write, compute_at, layout, operands, pack, rfactor

_LEAST_STREAMED_BYTES, _MOST_STREAMED_ROWS = 128 << 10, 1024
_AHEAD_BYTES, _SHARED_TILES = 2048, 8
_CROSSING_COST = 4  # of reading what another core has written, over reading a constant


class _Rule:
    def __init__(self, do: Recorder, knobs: Knobs, cpu: Cpu, head: str, anchor: str) -> None:
        self._do, self._knobs, self._cpu, self._head, self._anchor = do, knobs, cpu, head, anchor
        formula = with_cheap_producers(do.state, anchor)
        self._size = widest(formula.body)
        self._lanes = cpu.vector_bytes // self._size
        forms = forms_of(formula, self._lanes)
        self.form = knobs.choose("ALONG", min(forms, key=lambda name: forms[name].cycles), forms)
        self._tiling: Tiling = forms[self.form].tiling
        self._places = [[moving(formula.axes).index(axis) for axis in axes] for axes in self._tiling]
        self._height, self._width = volume(self._tiling.rows), volume(self._tiling.columns)
        self._batches, self._depth = volume(self._tiling.others(formula)), volume(formula.reduce_axes)
        panels = (its for its in operands(formula) if is_in_panels(its, formula, self._tiling.columns, self._lanes))
        self._panels = [each.buffer for each in loads_in(*panels)]
        self._least = least_volume(self._tiling.others(formula)), least_volume(self._tiling.rows)
        self._keeps_rows = cpu.threads > 1 and self._are_rows_worth_keeping()
        unit = 1 if self.form == "depth" else self._lanes
        across, panel = -(-self._width // unit), max([1, *(each.shape[-1] // self._lanes for each in self._panels)])
        spare = 2 * (unit == 1 or products_in(formula.body) > 1)
        # One thread's part. With very few rows a tile is wide, and a thread gets few of them.
        own_rows = -(-self._height // cpu.threads) if self._keeps_rows else self._height
        own_vectors = -(-across // cpu.threads) if self._height <= 2 and across >= 8 * cpu.threads else across
        usual = usual_tile(own_rows, own_vectors, cpu.vector_registers - spare, panel, most_rows(formula, self._tiling))
        self._rows = min(self._height, knobs.choose("ROWS", usual[0], up_to(self._height, ROWS)))
        self._vectors = min(across, knobs.choose("VECTORS", usual[1], up_to(across, VECTORS)))
        knobs.require(f"$ROWS * $VECTORS + min($VECTORS, 8 * $ROWS - 7) + 1 <= {cpu.vector_registers}")
        knobs.require(f"$ROWS * $VECTORS >= {min(6, usual[0] * usual[1])}")
        self._panel = self._vectors * unit
        self._is_in_place = self.form == "columns" and reads_in_place(formula, self._tiling) and not self._panels
        self._is_far = self.form == "rows" and takes_far_elements(formula, self._tiling)

    def _are_rows_worth_keeping(self) -> bool:
        """A thread that keeps to its rows in each step of a model has them in its cache, but reads all the weights.

        A run-time number of rows is taken to lie in the middle of its range, on a logarithmic scale. Those rows come in
        small blocks, each of which reads the weights again.
        """
        least, weights = self._least[1], self._depth * self._width
        if not self._panels or self._height < 4 * self._cpu.threads:
            return False
        if least == self._height:
            return _CROSSING_COST * least * (self._depth + self._width) >= weights
        is_small = self._batches == 1 and 2 * weights * self._size <= self._cpu.l2_bytes
        return is_small and math.sqrt(least * self._height) * (self._depth + self._width) >= weights

    def _blocks(self, depth: int) -> tuple[int, int]:
        """In rows and columns."""
        knobs, cpu, is_staged = self._knobs, self._cpu, self.form == "rows" or self._head != self._anchor
        kibibytes = knobs.choose(
            "PANEL_KB",
            cpu.l2_bytes >> 12 if self._panels else min(512, cpu.l2_bytes >> 11),  # with room for the next panels
            up_to(self._width * self._depth * self._size / 1024, (32, 64, 128, 256, 512, 1024)),
        )
        width = evened(self._width, kibibytes * 1024 // (depth * self._size), self._panel)
        most = knobs.choose("BLOCK_ROWS", 1024 if is_staged else 4096, up_to(self._height, (64, 128, 256, 1024, 4096)))
        unit = math.lcm(self._rows, self._lanes) if self.form == "rows" else self._rows
        height = evened(self._height, most, unit)
        self._is_parallel = cpu.threads > 1 and knobs.flag(
            "PARALLEL", self._batches * self._height * self._width * self._depth >= 8 * WORTH_THREADS
        )
        return self._shared_out(height, width, unit) if self._is_parallel else (height, width)

    def _shared_out(self, height: int, width: int, unit: int) -> tuple[int, int]:
        """The blocks, made smaller so that each thread gets as many. `unit` is the least step of their height."""
        threads, (batches, least) = self._cpu.threads, self._least
        tall, wide = -(-least // height), -(-self._width // width)
        even = evened(self._height, -(-self._height // (tall + -tall % threads)) + unit - 1, unit)
        by_columns = self._width >= 2 * threads * self._panel or self._width >= self._height
        if not self._keeps_rows and batches * tall * wide % threads == 0:
            return height, width
        if not self._keeps_rows and by_columns:  # threads that share out rows each pack the same columns
            most = -(-self._width // (wide + -wide % threads))
            return height, evened(self._width, most + self._panel - 1, self._panel)
        if least < self._height:  # at any run-time size, small blocks come out nearly even
            return min(height, _SHARED_TILES * unit), width
        return even if tall % threads else height, width

    def _block_loops(self, loops: Loops, height: int, width: int) -> tuple[str, Loops]:
        """The innermost loop over blocks, and the loops within a block."""
        do, head = self._do, self._head
        rows = [do(split, head, loop, height) for loop in loops.rows]
        left, columns = do(split, head, loops.columns, width)
        tops = [its[0] for its in rows]
        outer = [*tops, *loops.others, left] if self._keeps_rows else [*loops.others, *tops, left]
        reducing = [loop.name for loop in do.state[head].loops if loop.reduces]
        do(reorder, head, *outer, *reducing, *(its[1] for its in rows), columns)
        if self._is_parallel:
            # At a run-time size the last block of rows may be a sliver, so each block's columns are shared out.
            is_uneven = self._least[1] < self._height and self._batches == 1 and not self._keeps_rows
            is_alone = is_uneven and -(-self._width // width) >= self._cpu.threads
            do(parallel, head, left := do(fuse, head, *outer[-1:] if is_alone else outer))
        return left, Loops([], [its[1] for its in rows], columns)

    def along_depth(self) -> None:
        do, head = self._do, self._head
        tile = do(cache_write, head) if head == self._anchor else self._anchor
        inline_operands(do, tile, None)
        block, loops = self._block_loops(fused_loops(do, head, self._places), *self._blocks(self._depth))
        fused_loops(do, tile, self._places)
        do(layout, tile)
        depth = moving(do.state[tile].formula.reduce_axes)
        for at in range(len(operands(do.state[tile].formula))):
            if not is_dense_along(operands(do.state[tile].formula)[at], depth[-1:]):
                pack_along_depth(do, do(pack, tile, at), (head, block), self._lanes)
        (top, row), (left, column) = (
            do(split, head, loops.rows[0], self._rows),
            do(split, head, loops.columns, self._vectors),
        )
        do(reorder, head, top, left, row, column)
        do(partition, head, top, left)
        along_depth(do, tile, self._lanes, max(1, 4 // (self._rows * self._vectors)), (head, left))
        do(compute_at, tile, head, left)

    def _stages(self) -> tuple[str, str, int]:
        """The collector, the tile, and the depth of a block."""
        do, head, total = self._do, self._head, self._anchor
        inline_operands(do, total, self._tiling.columns[-1])
        if self.form == "rows" and total == head:
            total = do(cache_write, head)
        # Where nothing is packed, a short depth lets a few rows of the operand stream by at once.
        is_flat = self._is_in_place and self._width >= 4 * self._panel
        short = 8 if self._height <= 4 else 16 if self._height <= 2 * self._rows else 64
        long = 768 if self._depth <= 768 and self._rows <= 6 else 512  # a tile's rows stay in the L1 cache
        usual = 2048 if self._panels else short if is_flat else 96 if self._is_far else long
        most = self._knobs.choose(
            "DEPTH", min(usual, self._depth), up_to(self._depth, (8, 16, 32, 64, 128, 256, 384, 512, 768, 1024, 2048))
        )
        for axis in moving(do.state[total].formula.reduce_axes)[:1]:
            rest = self._depth // axis.extent
            step = evened(axis.extent, most // rest, self._lanes if most // rest >= 4 * self._lanes else 1)
            if step < axis.extent and most < self._depth:
                return total, do(rfactor, total, do(split, total, axis.name, step)[0]), step * rest
        return (
            (total, do(cache_write, total), self._depth)
            if total == head or self.form == "rows"
            else (head, total, self._depth)
        )

    def _lay_out(self, stage: str) -> Loops:
        """With whole vectors, so that it needs no masks. Its columns are then vectors."""
        do, loops = self._do, fused_loops(self._do, stage, self._places)
        vectors, _ = do(split, stage, loops.columns, self._lanes)
        do(layout, stage)
        return loops._replace(columns=vectors)

    def along_columns(self) -> None:
        do, head = self._do, self._head
        collector, tile, depth = self._stages()
        tile_loops = self._lay_out(tile)
        height, width = self._blocks(depth)
        block, loops = self._block_loops(fused_loops(do, head, self._places), height, width)
        if collector == head:
            vectors, lane = do(split, head, loops.columns, self._lanes)
        else:
            self._epilogue(loops)
            loops = self._lay_out(collector)
            vectors, lane = loops.columns, do.state[collector].formula.axes[-1].name
            do(compute_at, collector, head, block)
        rows = [do(split, collector, loop, self._rows) for loop in loops.rows]
        left, vector = do(split, collector, vectors, self._vectors)
        tiles, inner = [*(its[0] for its in rows), left], [*(its[1] for its in rows), vector]
        usual = "rows" if self._is_in_place else "columns"
        if self._height > self._rows and self._knobs.choose("INNER", usual, ("columns", "rows")) == "rows":
            tiles.reverse()
        reducing = [loop.name for loop in do.state[collector].loops if loop.reduces]
        do(reorder, collector, *loops.others, *reducing, *tiles, *inner, lane)
        for loop in inner:
            do(unroll, collector, loop)
        do(vectorize, collector, lane)
        do(partition, collector, *tiles)
        do(compute_at, tile, collector, tiles[-1])
        around = (collector, reducing[0]) if reducing else (head, block)
        self._pack(
            tile,
            tile_loops,
            around if tiles[-1] == left else (collector, left),
            (collector, tiles[0]) if tiles[-1] == left and rows else around,
        )
        if step := keep_in_registers(do, self._knobs, tile, self._rows * self._vectors):
            self._prefetch(tile, step, width if tiles[-1] == left else self._panel)

    def _prefetch(self, tile: str, loop: str, width: int) -> None:
        """The large inputs that the lanes run along. `width` is that of a block.

        For weights in panels it is no choice for the search, which would time it with the weights in the cache.
        """
        do, formula = self._do, self._do.state[tile].formula
        reads = (each for each in loads_in(formula.body) if formula.axes[-1] in each.variables)
        for buffer in dict.fromkeys(each.buffer for each in reads):
            if buffer.name in do.state.stages or buffer.nbytes < _LEAST_STREAMED_BYTES:
                continue
            if buffer not in self._panels:  # the tile goes down its columns, where the hardware cannot follow
                if self._knobs.flag("PREFETCH", self._height > self._rows):
                    do(prefetch, tile, loop, buffer.name, 2 * self._panel, True)
            elif self._rows < self._height:
                if self._least[1] <= _MOST_STREAMED_ROWS:  # the next block arrives while this one is used
                    do(prefetch, tile, loop, buffer.name, width * self._depth)
            elif self._panel <= buffer.shape[-1]:  # the hardware keeps up with several panels at once, but not with one
                do(prefetch, tile, loop, buffer.name, _AHEAD_BYTES // self._size, True)

    def _pack(self, tile: str, loops: Loops, columns_at: tuple[str, str], rows_at: tuple[str, str]) -> None:
        do, knobs = self._do, self._knobs
        for at in range(len(operands(do.state[tile].formula))):
            formula = do.state[tile].formula
            part, depth = operands(formula)[at], moving(formula.reduce_axes)
            used, is_plain = set(names(part.variables)), isinstance(part, Load)
            if not depth or used.isdisjoint(names(depth)) or {formula.axes[-1].name, *loops.rows} <= used:
                continue
            if formula.axes[-1].name in used:
                is_ready = is_dense_along(part, formula.axes[-1:]) and cost(part) <= 1
                if not is_ready or knobs.flag("PACK_COLUMNS", not self._is_in_place and not self._panels):
                    pack_columns(do, do(pack, tile, at), formula, self._vectors, columns_at)
            elif (
                used.intersection(loops.rows)
                and is_dense_along(part, depth)
                and knobs.flag("PACK_ROWS", not is_plain and self._width > self._panel)
            ):
                pack_along_depth(do, do(pack, tile, at), rows_at, self._lanes)

    def _epilogue(self, loops: Loops) -> None:
        do, head, lanes = self._do, self._head, self._lanes
        if self.form != "rows":
            vector, lane = do(split, head, loops.columns, lanes)
        else:
            (vector, lane), (tile, column) = (
                do(split, head, loops.rows[0], lanes),
                do(split, head, loops.columns, lanes),
            )
            do(reorder, head, tile, vector, column, lane)
            do(unroll, head, column)
        do(vectorize, head, lane)
        do(partition, head, vector)


def schedule_contraction(do: Recorder, knobs: Knobs, cpu: Cpu, head: str, anchor: str) -> None:
    if decoded_panel(do.state[anchor].formula) == (lanes := cpu.vector_bytes // 4):
        schedule_decoding(do, knobs, cpu, head, anchor, lanes)
        return
    rule = _Rule(do, knobs, cpu, head, anchor)
    (rule.along_depth if rule.form == "depth" else rule.along_columns)()
