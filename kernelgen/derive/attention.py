"""The rules for attention. A block of queries passes over the keys that it can see, a block at a time.

On a CPU the lanes run along the queries, so keys and values are read as they lie, and no reduction crosses lanes. A few
queries are taken one at a time, with the lanes along each row. On a GPU each thread has one query.
"""

from collections.abc import Mapping

from kernelgen.compute.attention import Attention
from kernelgen.compute.tensor import MAX_ELEMENTS
from kernelgen.derive.cpu_reduction import along_depth
from kernelgen.derive.cpu_rows import WORTH_THREADS
from kernelgen.derive.knobs import Knobs, evened, up_to
from kernelgen.derive.structure import cost, is_dense_along, moving, names, runs_along_depth, volume
from kernelgen.expr.dtypes import size_of
from kernelgen.expr.facts import NO_FACTS
from kernelgen.expr.nodes import Op, length_of, walk
from kernelgen.machine import Cpu, Gpu, Machine
from kernelgen.schedule.attention import attentions_in, online_softmax
from kernelgen.schedule.loops import bind, fuse, parallel, partition, reorder, split, unroll, vectorize
from kernelgen.schedule.steps import Recorder
from kernelgen.schedule.storage import compute_at, layout, operands, pack

Stages = Mapping[str, str]  # by their roles
Host = tuple[str, str]

_MOST_STORED_BYTES = 1 << 30  # of scores on a GPU, whose tiled products are faster than a thread for each query
_MOST_IN_REGISTERS = 129


def is_online_by_default(attention: Attention, machine: Machine) -> bool:
    return isinstance(machine, Cpu) or max(each.buffer.nbytes for each in attention.products) >= _MOST_STORED_BYTES


def _is_too_large(attention: Attention) -> bool:
    return any(each.size > MAX_ELEMENTS for each in attention.members)


def _products(stages: Stages) -> list[str]:
    return [name for role, name in stages.items() if role.startswith("products")]


def _own_loops(do: Recorder, stage: str) -> tuple[str, str, list[str]]:
    """Its loops along the keys or the columns and along the queries, and its reduction loops."""
    formula = do.state[stage].formula
    return formula.axes[-2].name, formula.axes[-1].name, names(formula.reduce_axes)


def _key_blocks(do: Recorder, stages: Stages, host: Host) -> Host:
    """Places the sums, and what each block of keys needs as a whole. Returns the loop over those blocks."""
    column, query, (keys,) = _own_loops(do, sums := stages["sums"])
    do(reorder, sums, keys, column, query)
    do(compute_at, sums, *host)
    return sums, keys


def _place(do: Recorder, stages: Stages, block: Host) -> None:
    for role in ("scores", "top", "weights"):
        if role in stages:
            do(compute_at, stages[role], *block)


def _packed_queries(do: Recorder, product: str, host: Host) -> list[str]:
    """The operands that are the same for all keys, each with the queries along its last axis."""
    made = []
    for at in range(len(operands(do.state[product].formula))):
        formula = do.state[product].formula
        used, (*_, keys, key, query) = operands(formula)[at].variables, formula.axes
        if query in used and used.isdisjoint([keys, key]):
            made.append(packed := do(pack, product, at))
            do(reorder, packed, *names(axis for axis in formula.reduce_axes if axis in used), query.name)
            do(layout, packed)
            do(compute_at, packed, *host)
    return made


class _OnACpu:
    def __init__(self, do: Recorder, knobs: Knobs, cpu: Cpu, attention: Attention) -> None:
        self._do, self._knobs, self._cpu, self._attention = do, knobs, cpu, attention
        self._head, self._lanes = attention.head.buffer.name, cpu.vector_bytes // size_of(attention.score.dtype)

    def apply(self) -> None:
        do, knobs, lanes, query, key = self._do, self._knobs, self._lanes, self._attention.query, self._attention.key
        least, most = NO_FACTS.bounds(length_of(query)) if query else (1, 1)
        keys = knobs.choose("KEYS", min(96, key.extent), up_to(key.extent, (32, 48, 64, 96, 128, 192, 256, 512)))
        if most < (few := max(4, lanes * 3 // 4)):
            (stages,) = do(online_softmax, self._head, 1, evened(key.extent, max(lanes, min(keys, 1024)), lanes))
            self._singly(stages, self._query_blocks(1))
            return
        across, registers = -(-most // lanes), self._cpu.vector_registers
        vectors = min(across, 8, knobs.choose("VECTORS", min(across, registers // 8), up_to(across, (1, 2, 3, 4))))
        rows = min(16, knobs.choose("ROWS", 6, (3, 4, 5, 6, 8, 12)))
        knobs.require(f"($ROWS + 1) * $VECTORS + 1 <= {registers}")
        panels = min(8, knobs.choose("PANELS", 1, up_to(across / vectors, (1, 2, 3, 4))))
        queries = evened(most, panels * vectors * lanes, vectors * lanes)
        keys = evened(key.extent, min(keys, 1024), rows)
        stages, *singles = do(online_softmax, self._head, queries, keys, few if least < few else None)
        self._in_panels(stages, host := self._query_blocks(queries), rows, vectors)
        for its in singles:
            self._singly(its, host)

    def _query_blocks(self, size: int) -> Host:
        """The head's loops. Threads take the blocks in turn, since under a causal mask the later ones are longer."""
        do, head, attention, threads = self._do, self._head, self._attention, self._cpu.threads
        outer = names(axis for axis in attention.head.axes if axis not in (attention.query, attention.column))
        vector, lane = do(split, head, attention.column.name, self._lanes)
        work = volume((*attention.head.axes, attention.key))
        is_parallel = threads > 1 and self._knobs.flag("PARALLEL", work >= 2 * WORTH_THREADS)
        if attention.query is None:
            do(reorder, head, *outer, vector, lane)
            block, _ = do(split, head, vector, parts=1)
        else:
            block, within = do(split, head, attention.query.name, size)
            tile, row = do(split, head, within, min(size, self._lanes))
            block, turn = do(split, head, block, threads if is_parallel else 1)
            do(reorder, head, *(outer := [*outer, turn]), block, tile, vector, row, lane)
            do(unroll, head, row)
        if is_parallel and outer:
            do(parallel, head, do(fuse, head, *outer))
        do(vectorize, head, lane)
        return head, block

    def _in_lanes(self, stage: str, loop: str, vectors: int) -> tuple[str, str, str]:
        panel, within = self._do(split, stage, loop, vectors * self._lanes)
        vector, lane = self._do(split, stage, within, self._lanes)
        self._do(unroll, stage, vector)
        self._do(vectorize, stage, lane)
        return panel, vector, lane

    def _tiles(self, stage: str, tiles: list[str], rows: int, vectors: int) -> None:
        """The stage is the epilogue of these reductions, which it takes a tile in registers at a time."""
        do, (across, query, _) = self._do, _own_loops(self._do, stage)
        (top, row), (panel, *lanes) = do(split, stage, across, rows), self._in_lanes(stage, query, vectors)
        do(reorder, stage, panel, top, row, *lanes)
        do(unroll, stage, row)
        for tile in tiles:
            row, query, depth = _own_loops(do, tile)
            do(reorder, tile, *depth, row, *self._in_lanes(tile, query, vectors))
            do(unroll, tile, row)
            do(unroll, tile, depth[-1], self._knobs.choose("UNROLL", 4, (1, 2, 4, 8)))
            do(compute_at, tile, stage, top)
        if do.state[stage].formula.reducer:  # the last tile has the total
            do(partition, stage, top)

    def _pack_rows(self, stage: str, knob: str, block: Host) -> None:
        """Copies a block of keys or values, if they must be computed, or a tile of them is spread over many lines."""
        do, formula = self._do, self._do.state[stage].formula
        for at, part in enumerate(operands(formula)):
            used = [axis for axis in (formula.axes[-2], *moving(formula.reduce_axes)) if axis in part.variables]
            if formula.axes[-1] in part.variables or len(used) < 2:
                continue
            along = next((axis for axis in used if is_dense_along(part, [axis])), used[-1])
            is_computed = cost(part) > sum(isinstance(node, Op) and node.name == "select" for node in walk(part))
            if self._knobs.flag(knob, is_computed or (along is used[0]) == (knob == "PACK_KEYS")):
                packed = do(pack, stage, at)
                do(reorder, packed, *names(axis for axis in used if axis is not along), along.name)
                do(layout, packed)
                vector, lane = do(split, packed, along.name, self._lanes)
                do(vectorize, packed, lane)
                do(partition, packed, vector)
                do(compute_at, packed, *block)
            return

    def _in_panels(self, stages: Stages, host: Host, rows: int, vectors: int) -> None:
        do, block = self._do, _key_blocks(self._do, stages, host)
        for product in _products(stages):
            for packed in _packed_queries(do, product, host):
                *others, query = do.state[packed].formula.axes
                vector, lane = do(split, packed, query.name, self._lanes)
                if others and others[-1] in do.state[product].formula.reduce_axes:  # squares transpose in registers
                    tile, column = do(split, packed, others[-1].name, self._lanes)
                    do(reorder, packed, vector, tile, column, lane)
                    do(unroll, packed, column)
                do(vectorize, packed, lane)
            self._pack_rows(product, "PACK_KEYS", block)
        self._pack_rows(stages["part"], "PACK_VALUES", block)
        self._tiles(stages["scores"], _products(stages), rows, vectors)
        self._tiles(stages["sums"], [stages["part"]], rows, vectors)
        for role in (role for role in ("top", "weights") if role in stages):
            formula = do.state[stages[role]].formula
            key = (formula.reduce_axes or formula.axes[-2:])[0].name
            panel, *lanes = self._in_lanes(stages[role], formula.axes[-1].name, vectors)
            do(reorder, stages[role], panel, key, *lanes)
            do(unroll, stages[role], key, 2)
        _place(do, stages, block)
        if name := stages.get("values"):  # once for all blocks of queries
            formula, loops = do.state[name].formula, [loop.name for loop in do.state[self._head].loops]
            do(reorder, name, *names(formula.reduce_axes), formula.axes[-1].name)
            self._in_lanes(name, formula.axes[-1].name, 1)
            do(compute_at, name, self._head, loops[loops.index(host[1]) - 1])

    def _singly(self, stages: Stages, host: Host) -> None:
        do, block = self._do, _key_blocks(self._do, stages, host)
        for name in (stages["scores"], stages["weights"], *_products(stages)):
            key, query, depth = _own_loops(do, name)
            if runs_along_depth(do.state[name].formula):
                along_depth(do, name, self._lanes, 2, None)
            else:
                do(reorder, name, query, *depth, key)
                self._in_lanes(name, key, 1)
        if "top" in stages:
            self._in_lanes(stages["top"], do.state[stages["top"]].formula.reduce_axes[0].name, 1)
        column, query, (key,) = _own_loops(do, stages["part"])
        width = do.state[stages["part"]].formula.axes[-2].extent // self._lanes
        vectors = evened(width, self._cpu.vector_registers - 4)
        do(reorder, stages["part"], query, key, column)
        do(reorder, stages["sums"], query, column)
        self._in_lanes(stages["part"], column, vectors)
        do(compute_at, stages["part"], stages["sums"], tile := self._in_lanes(stages["sums"], column, vectors)[0])
        do(partition, stages["sums"], tile)
        for name in _products(stages):
            do(compute_at, name, *block)
        _place(do, stages, block)


def _on_a_gpu(do: Recorder, knobs: Knobs, gpu: Gpu, attention: Attention) -> None:
    head, query, column = attention.head.buffer.name, attention.query, attention.column
    threads = min(gpu.max_threads, knobs.choose("QUERIES", 64, (32, 64, 128)))
    keys = min(attention.key.extent, 256, knobs.choose("KEYS", 32, (16, 32, 64)))
    (stages,) = do(online_softmax, head, threads if query else 1, keys)
    outer = names(axis for axis in attention.head.axes if axis not in (query, column))
    do(reorder, head, *outer, *names([query] if query else []), column.name)
    if query:
        blocks, thread = do(split, head, query.name, threads)
        blocks = do(fuse, head, *outer, blocks)
    else:
        blocks, thread = do(
            split, head, do(fuse, head, *outer) if outer else do(split, head, column.name, parts=1)[0], threads
        )
    do(bind, head, blocks, "blockIdx.x")
    do(bind, head, thread, "threadIdx.x")
    block, short = _key_blocks(do, stages, (head, thread)), [(head, do.state[head].loops[-1].name)]
    for product in _products(stages):
        key, _, depth = _own_loops(do, product)
        for packed in _packed_queries(do, product, (head, thread)):
            short += [(packed, name) for name in depth[-1:] if name in do.state[packed].names]
        do(compute_at, product, stages["scores"], key)
        short.append((product, depth[-1]))
    columns, own_query, (key,) = _own_loops(do, stages["part"])
    do(reorder, stages["part"], key, columns, own_query)
    do(compute_at, stages["part"], *block)
    _place(do, stages, block)
    for stage, loop in (*short, (stages["part"], columns), (stages["sums"], columns)):
        if do.state[stage].extents()[loop] <= _MOST_IN_REGISTERS:
            do(unroll, stage, loop)


def schedule_attentions(do: Recorder, knobs: Knobs) -> set[str]:
    """Returns their last stages, within which all the others are computed."""
    machine, done = do.state.machine, set()
    for name in [each.head.buffer.name for each in attentions_in(do.state)]:
        (attention,) = (each for each in attentions_in(do.state) if each.head.buffer.name == name)
        its = knobs if name == list(do.state.stages)[-1] and isinstance(machine, Cpu) else knobs.of(name)
        if isinstance(machine, Cpu):
            _OnACpu(do, its, machine, attention).apply()
        elif _is_too_large(attention) or its.flag("ONLINE", is_online_by_default(attention, machine)):
            _on_a_gpu(do, its, machine, attention)
        else:
            continue
        done.add(name)
    return done
