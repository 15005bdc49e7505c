"""Shows that a model treats each sample of a batch on its own, so that any batch can be run a few samples at a time."""

import copy
from typing import NamedTuple

import numpy as np

from kernelgen.compute.evaluator import Array, dtype_named, tensor_of
from kernelgen.compute.operator import Formula
from kernelgen.expr.nodes import Buffer, Var, load, loads_in
from kernelgen.expr.simplify import replace_loads
from kernelgen.graph.flow import Flow
from kernelgen.graph.nodes import Graph, ModelError

SAMPLES = 3  # in the batch that is compared with a single sample


class BatchAxes(NamedTuple):
    """For each tensor, the axis that grows with the batch, or None if none does."""

    inputs: list[int | None]
    outputs: list[int | None]


def _grown(one: tuple[int, ...], several: tuple[int, ...], subject: str) -> int | None:
    differing = [at for at, pair in enumerate(zip(one, several, strict=False)) if pair[0] != pair[1]]
    if len(one) != len(several) or differing[1:] or any(several[at] != SAMPLES * one[at] for at in differing):
        raise ModelError(f"{subject} has the shape {one} for one sample and {several} for {SAMPLES}")
    return differing[0] if differing else None


def _batch_axis(formula: Formula, axes: dict[Buffer, int]) -> Var | None:
    """The axis that picks the sample in all that it reads of the batch, and does nothing else."""
    picks = {read.indices[axes[read.buffer]] for read in loads_in(formula.body) if read.buffer in axes}
    if len(picks) != 1 or not isinstance(axis := picks.pop(), Var) or axis not in formula.axes:
        return None
    rest = replace_loads(
        formula.body,
        lambda read: load(read.buffer, (0 if at == axes.get(read.buffer) else i for at, i in enumerate(read.indices))),
    )
    return axis if axis.extent == SAMPLES and axis not in rest.variables else None


def _is_evident(one: Flow, several: Flow, batch: BatchAxes) -> bool:
    """Whether the formulas alone show it. They do unless samples are merged with another axis, or numbered."""
    if len(one.constants) != len(several.constants) or len(one.formulas) != len(several.formulas):
        return False
    axes = {buffer: at for buffer, at in zip(several.inputs, batch.inputs, strict=True) if at is not None}
    for single, (buffer, values) in zip(one.constants.values(), several.constants.items(), strict=True):
        grown = [at for at, pair in enumerate(zip(single.shape, values.shape, strict=False)) if pair[0] != pair[1]]
        if grown and single.shape[grown[0]] == 1:
            axes[buffer], single = grown[0], single.repeat(SAMPLES, grown[0])
        if not np.array_equal(single, values):
            return False
    for single_formula, formula in zip(one.formulas, several.formulas, strict=True):
        if formula.body.buffers.isdisjoint(axes):
            if single_formula.buffer.shape != formula.buffer.shape:
                return False
        elif (axis := _batch_axis(formula, axes)) is None:
            return False
        else:
            axes[formula.buffer] = formula.axes.index(axis)
    return [axes.get(buffer) for buffer in several.outputs] == batch.outputs


def _evaluated(flow: Flow, inputs: list[Array]) -> list[Array]:
    tensors = {
        buffer.name: values for buffer, values in (*flow.constants.items(), *zip(flow.inputs, inputs, strict=True))
    }
    last_use = {buffer: formula for formula in flow.formulas for buffer in formula.body.buffers}
    for formula in flow.formulas:
        tensors[formula.buffer.name] = tensor_of(formula, tensors)
        for buffer in formula.body.buffers:
            if last_use[buffer] is formula and buffer not in flow.outputs:
                del tensors[buffer.name]
    return [tensors[each.name].astype(np.float64) if each.size else np.empty(each.shape) for each in flow.outputs]


def _require_agreement(one: Flow, several: Flow, batch: BatchAxes) -> None:
    generator = np.random.default_rng(0)
    inputs = [generator.uniform(0.25, 1.75, each.shape).astype(dtype_named(each.dtype)) for each in several.inputs]
    together = _evaluated(several, inputs)
    subjects = [f"the output {name!r}" for name in one.graph.outputs]
    subjects += [f"an input of {one.graph.nodes[call.node]}" for call in one.calls for _ in call.inputs]
    for sample in range(SAMPLES):

        def part(values: Array, at: int | None, sample: int = sample) -> Array:
            return values if at is None else np.split(values, SAMPLES, at)[sample]

        alone = _evaluated(one, list(map(part, inputs, batch.inputs)))
        for subject, single, whole, at in zip(subjects, alone, together, batch.outputs, strict=True):
            size = float(np.abs(single[np.isfinite(single)]).max(initial=0))
            if not np.allclose(single, part(whole, at), rtol=2e-3, atol=1e-4 * size, equal_nan=True):
                raise ModelError(f"{subject} of one sample depends on the others, or on their number")


def _without_calls(flow: Flow) -> Flow:
    """What a user's function takes becomes an output, and what it gives an input."""
    cut = copy.copy(flow)
    cut.inputs = [*flow.inputs, *(buffer for call in flow.calls for buffer in call.outputs)]
    cut.outputs = [*flow.outputs, *(buffer for call in flow.calls for buffer in call.inputs)]
    return cut


def batch_axes(one: Flow, several: Flow) -> BatchAxes:
    """The flows are for 1 and for `SAMPLES` samples. A user's function is taken to keep samples apart."""

    def grown(kind: str, names: tuple[str, ...], a: Graph = one.graph, b: Graph = several.graph) -> list[int | None]:
        return [_grown(a.types[name].shape, b.types[name].shape, f"the {kind} {name!r}") for name in names]

    batch = BatchAxes(grown("input", one.graph.inputs), grown("output", one.graph.outputs))
    whole = BatchAxes(list(batch.inputs), list(batch.outputs))
    for single, call in zip(one.calls, several.calls, strict=True):
        subject = f"a tensor of {one.graph.nodes[single.node]}"
        taken, given = (
            [_grown(a.shape, b.shape, subject) for a, b in zip(*pair, strict=True)]
            for pair in ((single.inputs, call.inputs), (single.outputs, call.outputs))
        )
        if None in given and set(taken) - {None}:
            raise ModelError(f"{subject} is made from the whole batch")
        whole.inputs.extend(given)
        whole.outputs.extend(taken)
    if not _is_evident(*(flows := (_without_calls(one), _without_calls(several))), whole):
        _require_agreement(*flows, whole)
    return batch
