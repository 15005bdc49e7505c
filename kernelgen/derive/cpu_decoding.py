"""The rule for a contraction on a CPU whose weights are decoded as they are read, from panels of one vector.

One step's weights fill most of the registers. So a tile is one vector wide, and its rows share them.
"""

from kernelgen.derive.cpu_rows import WORTH_THREADS
from kernelgen.derive.knobs import Knobs, evened, up_to
from kernelgen.derive.placement import fused_loops
from kernelgen.derive.structure import cost, moving, names, tiling_of, volume
from kernelgen.machine import Cpu
from kernelgen.schedule.loops import parallel, partition, reorder, split, unroll, vectorize
from kernelgen.schedule.steps import Recorder
from kernelgen.schedule.storage import cache_write, compute_at, layout


def schedule_decoding(do: Recorder, knobs: Knobs, cpu: Cpu, head: str, anchor: str, lanes: int) -> None:
    tile = do(cache_write, head) if head == anchor else anchor
    formula = do.state[tile].formula
    tiling, axes = tiling_of(formula), moving(formula.axes)
    places, height = [[axes.index(axis) for axis in its] for its in tiling], volume(tiling.rows)
    rows = knobs.choose("ROWS", min(height, 8), up_to(height, (1, 2, 3, 4, 6, 8)))
    do(split, tile, fused_loops(do, tile, places).columns, lanes)
    do(layout, tile)
    *spatial, lane = names(do.state[tile].formula.axes)
    do(reorder, tile, *names(formula.reduce_axes), *spatial, lane)
    for loop in spatial:
        do(unroll, tile, loop)
    do(vectorize, tile, lane)

    loops = fused_loops(do, head, places)
    vector, lane = do(split, head, loops.columns, lanes)
    outer, inner = [*loops.others, vector], []
    for loop in loops.rows:
        block = evened(height, knobs.choose("BLOCK_ROWS", min(height, 32), up_to(height, (16, 32, 64, 256))), rows)
        top, within = do(split, head, loop, block)
        outer.insert(-1, top)
        inner = list(do(split, head, within, rows))
    do(reorder, head, *outer, *inner, lane)
    work = volume((*formula.axes, *formula.reduce_axes)) * cost(formula.body)
    if cpu.threads > 1 and knobs.flag("PARALLEL", work >= 8 * WORTH_THREADS):
        do(parallel, head, vector)
    for loop in inner[1:]:
        do(unroll, head, loop)
    do(vectorize, head, lane)
    do(partition, head, vector, *inner[:1])
    do(compute_at, tile, head, inner[0] if inner else vector)
