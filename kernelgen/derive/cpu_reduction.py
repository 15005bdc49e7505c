"""A reduction whose lanes run along its reduction axes, on a CPU."""

from kernelgen.derive.structure import dense_tail, moving, names, volume
from kernelgen.schedule.loops import fuse, partition, reorder, split, unroll, vectorize
from kernelgen.schedule.steps import Recorder
from kernelgen.schedule.storage import compute_at, rfactor


def along_depth(do: Recorder, stage: str, lanes: int, vectors: int, tile: tuple[str, str] | None) -> None:
    """Several vectors of partial results hide the latency. At a `tile`, all of its elements share one pass."""
    formula = do.state[stage].formula
    run = dense_tail(formula.body, moving(formula.reduce_axes))
    do(reorder, stage, *names(axis for axis in formula.reduce_axes if axis not in run), *names(run))
    depth, vectors = do(fuse, stage, *names(run)), min(vectors, -(-volume(run) // lanes))
    if volume(formula.reduce_axes) == volume(run) <= lanes:
        do(vectorize, stage, do(split, stage, depth, lanes)[1])
        return
    outer, inner = do(split, stage, depth, lanes * vectors)
    part = do(rfactor, stage, inner)
    host = tile or (stage, formula.axes[-1].name)
    if vectors > 1:
        vector, inner = do(split, stage, inner, lanes)
        joined = do(rfactor, stage, inner)
        do(reorder, joined, vector, inner)
        do(unroll, joined, vector)
        do(vectorize, joined, inner)
        do(compute_at, joined, stage, formula.axes[-1].name)
    do(vectorize, stage, inner)
    *spatial, last = names(do.state[part].formula.axes)
    vector, lane = do(split, part, last, lanes)
    do(reorder, part, *names(do.state[part].formula.reduce_axes), *spatial, vector, lane)
    for loop in (*spatial, vector):
        do(unroll, part, loop)
    do(vectorize, part, lane)
    do(partition, part, outer)
    do(compute_at, part, *host)
