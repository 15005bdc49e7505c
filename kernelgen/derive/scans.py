"""The rules for a scan and for a top-k. Each row is taken in order, so vectors and threads go across the rows."""

from kernelgen.derive.cpu_rows import WORTH_THREADS
from kernelgen.derive.knobs import Knobs, evened, up_to
from kernelgen.derive.structure import cost, dense_tail, iterations, moving, names, volume, widest
from kernelgen.machine import Cpu, Gpu
from kernelgen.schedule.loops import bind, fuse, parallel, partition, reorder, split, unroll, vectorize
from kernelgen.schedule.parts import in_parts
from kernelgen.schedule.steps import Recorder

_LIGHT = 8  # instructions that are not worth gathering a vector for
_PART, _ROWS_FOR_A_UNIT = 64, 128  # on a GPU: the usual elements of a part, and the rows that occupy a multiprocessor


def _across_columns(do: Recorder, knobs: Knobs, stage: str, lanes: int, threads: int) -> list[str]:
    """A block of the columns that follow its axis advances together. Returns the loops around the blocks."""
    formula = do.state[stage].formula
    along = formula.ordered_axis
    run = dense_tail(formula.body, moving(formula.axes[formula.axes.index(along) + 1 :]))
    outer = names(axis for axis in formula.axes if axis not in (along, *run))
    do(reorder, stage, *outer, along.name, *names(run))
    most = knobs.choose("COLUMNS", 2048, up_to(volume(run), (64, 256, 1024, 2048, 8192)))
    is_alone = volume(formula.axes) == along.extent * volume(run)
    width = evened(volume(run), min(most, volume(run) // threads + lanes) if is_alone else most, lanes)
    block, within = do(split, stage, do(fuse, stage, *names(run)), width)
    vector, lane = do(split, stage, within, lanes)
    do(reorder, stage, block, along.name)
    do(vectorize if volume(run) >= lanes else unroll, stage, lane)
    do(partition, stage, vector)
    return [*outer, block]


def _across_rows(do: Recorder, knobs: Knobs, stage: str, lanes: int, others: list[str]) -> list[str]:
    """Several rows at once hide the latency of a step. Returns the loops around those."""
    formula = do.state[stage].formula
    if (count := do.state[stage].extents()[others[-1]] if others else 1) == 1:
        return others
    is_in_lanes = knobs.flag("GATHER", cost(formula.body) > _LIGHT)
    rows = lanes if is_in_lanes else min(16, knobs.choose("ROWS", min(4, count), up_to(count, (1, 2, 3, 4, 6, 8))))
    top, row = do(split, stage, others[-1], rows)
    do(reorder, stage, formula.ordered_axis.name, row)
    do(vectorize if is_in_lanes else unroll, stage, row)
    return [*others[:-1], top]


def schedule_on_a_cpu(do: Recorder, knobs: Knobs, cpu: Cpu, stage: str) -> None:
    formula = do.state[stage].formula
    along, lanes = formula.ordered_axis, cpu.vector_bytes // widest(formula.body)
    outer = names(sorted((axis for axis in formula.axes if axis is not along), key=lambda axis: axis.extent > 1))
    do(reorder, stage, *outer, along.name)
    if formula.reducer == "scan" and moving(formula.axes[formula.axes.index(along) + 1 :]):
        outer = _across_columns(do, knobs, stage, lanes, cpu.threads)
    elif formula.reducer == "scan" and formula.running_term and (along.extent >= 4 * lanes or not along.extent % lanes):
        vector, lane = do(split, stage, along.name, lanes)
        do(vectorize, stage, lane)
        do(unroll, stage, vector, knobs.choose("UNROLL", 2, (1, 2, 4)))
        do(partition, stage, vector)
    elif formula.reducer == "scan":
        outer = _across_rows(do, knobs, stage, lanes, outer)
    work = iterations(formula) * (1 + cost(formula.body))
    if cpu.threads > 1 and outer and knobs.flag("PARALLEL", work >= WORTH_THREADS):
        do(parallel, stage, do(fuse, stage, *outer))


def share_out_rows(do: Recorder, knobs: Knobs, gpu: Gpu) -> None:
    """Rows that are too few to occupy a GPU are taken in parts, and what joins those may be again."""
    waiting = [name for name, stage in do.state.stages.items() if stage.formula.is_ordered]
    while waiting:
        formula = do.state[name := waiting.pop()].formula
        length = (formula.reduce_axes or [formula.ordered_axis])[0].extent
        least = max(_PART, 4 * formula.ordered_axis.extent) if formula.reducer == "rank" else _PART
        can_share = formula.reducer == "rank" or formula.running_term is not None
        if can_share and length >= 4 * least and iterations(formula) // length < _ROWS_FOR_A_UNIT * gpu.multiprocessors:
            size = knobs.of(name).choose("PART", least, (2 * least, 4 * least, 8 * least))
            waiting.append(do(in_parts, name, max(least, min(size, length // 2))))


def schedule_on_a_gpu(do: Recorder, knobs: Knobs, gpu: Gpu, stage: str) -> None:
    """A thread for each row."""
    along = do.state[stage].formula.ordered_axis
    if outer := names(axis for axis in do.state[stage].formula.axes if axis is not along):
        do(reorder, stage, *outer, along.name)
        threads = min(gpu.max_threads, knobs.choose("THREADS", 64, (32, 64, 128, 256)))
        block, thread = do(split, stage, do(fuse, stage, *outer), threads)
        do(bind, stage, block, "blockIdx.x")
        do(bind, stage, thread, "threadIdx.x")
