"""An operator's space of schedules on one machine."""

import collections
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from kernelgen.compute.operator import Formula, Operator
from kernelgen.derive import cpu_contraction, cpu_rows, gpu_contraction, gpu_rows, scans
from kernelgen.derive.attention import schedule_attentions
from kernelgen.derive.gpu_alignment import align_operands
from kernelgen.derive.gpu_warpgroups import suits_warpgroups
from kernelgen.derive.knobs import Knobs, Value
from kernelgen.derive.placement import inline_producers, share_out_reductions
from kernelgen.derive.recomputation import often_repeated
from kernelgen.derive.structure import feeders, is_contraction, moving, streams
from kernelgen.ir.statements import GPU_AXES
from kernelgen.lower.bounds import infer
from kernelgen.machine import Cpu, Gpu, Machine
from kernelgen.schedule.state import State
from kernelgen.schedule.steps import Recorder, lift_attributes

_RESHAPING = ("PARTS", "SPLIT_DEPTH", "STAGES", "ITEMS", "ONLINE")  # numbers that decide what else there is to choose


@dataclass(frozen=True)
class DerivedSpace:
    """The parameters and constraints of an operator's schedules on one machine."""

    parameters: Mapping[str, tuple[Value, ...]]  # the first values are the default
    constraints: tuple[str, ...]


def _next_head(state: State, done: set[str]) -> str | None:
    """The last stage that is neither scheduled nor computed within another."""
    roots = (stage for stage in reversed(state.stages.values()) if not stage.host and stage.name not in done)
    return next((stage.name for stage in roots if not any(loop.kind in GPU_AXES for loop in stage.loops)), None)


def _anchor(state: State, head: str, suits: Callable[[Formula], bool]) -> str | None:
    return next((name for name in (head, *feeders(state, head)) if suits(state[name].formula)), None)


def _on_a_cpu(do: Recorder, knobs: Knobs, cpu: Cpu, apart: set[str]) -> None:
    state, done = do.state, schedule_attentions(do, knobs)
    apart |= done
    apart |= inline_producers(do, knobs) | share_out_reductions(do, knobs, (cpu.threads, 16_384), (cpu.threads, 16_384))
    apart |= {name for name, stage in state.stages.items() if streams(stage.formula) or stage.formula.is_ordered}
    while head := _next_head(state, done):
        its = knobs.of(head) if done else knobs
        if state[head].formula.is_ordered:
            scans.schedule_on_a_cpu(do, its, cpu, head)
            done.add(head)
        elif anchor := _anchor(state, head, lambda formula: is_contraction(formula) or streams(formula)):
            cpu_contraction.schedule_contraction(do, its, cpu, head, anchor)
            done.add(head)
        else:
            done |= cpu_rows.schedule_rows(do, its, cpu, head, apart)
    if sum(loop.kind == "parallel" for stage in state.stages.values() for loop in stage.loops) > 1 and knobs.flag(
        "ONE_TEAM", True
    ):
        do(lift_attributes)


def _on_a_gpu(do: Recorder, knobs: Knobs, gpu: Gpu, apart: set[str], may_tile: bool) -> None:
    state, units = do.state, gpu.multiprocessors
    apart |= schedule_attentions(do, knobs)
    scans.share_out_rows(do, knobs, gpu)
    apart |= inline_producers(do, knobs) | share_out_reductions(do, knobs, (4 * units, 8192), (512 * units, 64))
    done: set[str] = set()
    contractions = [name for name, stage in state.stages.items() if is_contraction(stage.formula) and not stage.host]
    by_warpgroups = {name for name in contractions if suits_warpgroups(state, gpu, name)}
    for name in contractions:
        its = knobs if name == list(state.stages)[-1] else knobs.of(name)
        if name not in by_warpgroups or moving(state[name].formula.reduce_axes)[1:]:  # that rule packs its own matrices
            done |= align_operands(do, knobs if name == contractions[-1] else its, gpu, name)
        apart |= {part := gpu_contraction.split_depth(do, its, gpu, name) or "", *done}
        by_warpgroups |= {part} if name in by_warpgroups else set()
    apart |= {name for name, stage in state.stages.items() if stage.formula.is_ordered}
    is_first = True
    while head := _next_head(state, done):
        if state[head].formula.is_ordered:
            scans.schedule_on_a_gpu(do, knobs.of(head) if done else knobs, gpu, head)
            done.add(head)
        elif anchor := _anchor(state, head, is_contraction):
            its = knobs if is_first else knobs.of(head)
            gpu_contraction.schedule_contraction(do, its, gpu, head, anchor, anchor in by_warpgroups)
            done, is_first = done | {head}, False
        else:
            # Whether or not its depth is split, a contraction's parameters keep their names.
            is_named = done or any(is_contraction(stage.formula) for stage in state.stages.values())
            done |= gpu_rows.schedule_rows(do, knobs.of(head) if is_named else knobs, gpu, head, apart, may_tile)


def _shared_memory_fits(state: State, gpu: Gpu) -> bool:
    """Only bound inference can tell how large the tiles of producers are."""
    totals: collections.Counter[str] = collections.Counter()
    nests = infer(state).values()
    contractions = {nest.outer[0].stage for nest in nests if nest.outer and is_contraction(nest.stage.formula)}
    for nest in nests:
        if nest.buffer.scope == "shared" and nest.outer[0].stage not in contractions:
            totals[nest.outer[0].stage] += nest.buffer.nbytes + 16
    return max(totals.values(), default=0) <= gpu.shared_bytes


def _by_the_rules(
    operator: Operator, machine: Machine, config: Mapping[str, Value], apart: Collection[str]
) -> tuple[Recorder, Knobs]:
    do, knobs = Recorder(operator, machine), Knobs(config)
    if isinstance(machine, Cpu):
        _on_a_cpu(do, knobs, machine, set(apart))
        return do, knobs
    _on_a_gpu(do, knobs, machine, set(apart), may_tile=True)
    if any(name.endswith("TILE_COLUMNS") for name in knobs.declared) and not _shared_memory_fits(do.state, machine):
        _on_a_gpu(do := Recorder(operator, machine), Knobs(config), machine, set(apart), may_tile=False)
    return do, knobs


def _derive(operator: Operator, machine: Machine, config: Mapping[str, Value]) -> tuple[Recorder, Knobs]:
    apart: list[str] = []
    while True:
        do, knobs = _by_the_rules(operator, machine, config, apart)
        if not (wasteful := [name for name in often_repeated(do.state) if name not in apart]):
            return do, knobs
        apart.append(wasteful[-1])  # its producers may then follow it well enough


def derive_schedule(operator: Operator, machine: Machine, config: Mapping[str, Value]) -> Recorder:
    return _derive(operator, machine, config)[0]


def derive_space(operator: Operator, machine: Machine) -> DerivedSpace:
    """The parameters that the default asks for, and those that another form or split brings in.

    A producer that the config computes on its own gets the default schedule.
    """
    _, usual = _derive(operator, machine, {})
    parameters = {name: dict.fromkeys(values) for name, values in usual.declared.items()}
    for name, values in usual.declared.items():
        others = values[1:] if name.endswith("ALONG") else [min(values), max(values)] * name.endswith(_RESHAPING)
        for value in (value for value in dict.fromkeys(others) if value != values[0]):
            for other, its in _derive(operator, machine, {name: value})[1].declared.items():
                parameters.setdefault(other, {}).update(dict.fromkeys(its))
    return DerivedSpace(
        {name: tuple(values) for name, values in parameters.items()}, tuple(dict.fromkeys(usual.constraints))
    )
