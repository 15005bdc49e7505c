"""Shows that a model treats each sample of a batch on its own, so that any batch can be run a few samples at a time."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kernelgen.compute.operator import Formula
from kernelgen.compute.tensor import MAX_ELEMENTS
from kernelgen.expr.dtypes import INTEGERS
from kernelgen.expr.nodes import Buffer, walk
from kernelgen.graph.batch_equivalence import Samples, is_filled
from kernelgen.graph.flow import Define, Flow
from kernelgen.graph.inlining import LARGEST_BODY, inlined
from kernelgen.graph.nodes import Graph, ModelError, Node

_FEW, _MANY = 3, 1_000_003  # samples


class BatchAxes(NamedTuple):
    """For each tensor, the axis that grows with the batch, or None if none does."""

    inputs: list[int | None]
    outputs: list[int | None]


def _grown(one: tuple[int, ...], several: tuple[int, ...], batch: int, subject: str) -> int | None:
    differing = [at for at, pair in enumerate(zip(one, several, strict=False)) if pair[0] != pair[1]]
    if len(one) != len(several) or differing[1:] or any(several[at] != batch * one[at] for at in differing):
        raise ModelError(f"{subject} has the shape {one} for one sample and {several} for {batch}")
    return differing[0] if differing else None


def _by_node(flow: Flow) -> dict[int, list[Formula]]:
    found = collections.defaultdict(list)
    for formula in flow.formulas:
        for at in flow.origins[formula.buffer]:
            found[at].append(formula)
    return found


class _Comparison:
    """Of the flow for one sample with that for a batch, node by node."""

    def __init__(self, one: Flow, several: Flow, batch: int) -> None:
        self._batch, self._samples = batch, Samples(batch, one.constants)
        self._causes: dict[Buffer, Node] = {}  # of the batch's buffers that have no twin
        # Integers that number the samples have no twin, but may serve to index each sample's own data.
        self._numbered: dict[Buffer, tuple[Formula, Formula]] = {}
        for name, values in one.graph.constants.items():
            if several.graph.constants[name] is values:
                self._samples.pair(one.value(name), several.value(name))
        for name, single, whole in zip(one.graph.inputs, one.inputs, several.inputs, strict=True):
            self._samples.pair(single, whole, self._run(single, whole, f"the input {name!r}"))
        calls = {call.node: (call, twin) for call, twin in zip(one.calls, several.calls, strict=True)}
        singles, wholes = _by_node(one), _by_node(several)
        for at, node in enumerate(one.graph.nodes):
            if at in calls:
                self._call(node, *((its.inputs, its.outputs) for its in calls[at]))
            else:
                self._node(node, singles[at], wholes[at])
        for name in one.graph.outputs:
            self._require_apart(one.value(name), several.value(name), f"the output {name!r}")

    def _run(self, single: Buffer, whole: Buffer, subject: str) -> int | None:
        """As a caller has its samples: one after another along the axis that grows."""
        axis = _grown(single.shape, whole.shape, self._batch, subject)
        return None if axis is None else math.prod(single.shape[axis:])

    def _require_apart(self, single: Buffer, whole: Buffer, subject: str) -> None:
        run, runs = self._run(single, whole, subject), self._samples.runs.get(whole)
        if whole.size and (runs is None or (run and run not in runs)):
            cause = f", through {self._causes[whole]}" if whole in self._causes else ""
            raise ModelError(f"{subject} of one sample depends on the others, or on their number{cause}")

    def _call(self, node: Node, *tensors: tuple[Sequence[Buffer], Sequence[Buffer]]) -> None:
        (taken, given), (all_taken, all_given) = tensors
        for single, whole in zip(taken, all_taken, strict=True):
            self._require_apart(single, whole, f"an input of {node}")
        for single, whole in zip(given, all_given, strict=True):
            run = self._run(single, whole, subject := f"a tensor of {node}")
            if run is None and whole.size and any(map(self._samples.runs.get, all_taken)):
                raise ModelError(f"{subject} is made from the whole batch")
            self._samples.pair(single, whole, run)

    def _node(self, node: Node, singles: Sequence[Formula], wholes: Sequence[Formula]) -> None:
        for at, whole in enumerate(wholes):
            read = sorted(whole.body.buffers)
            cause = next((self._causes[each] for each in read if each in self._causes), node)
            if len(singles) == len(wholes):
                single = singles[at]
                for first, second in filter(None, map(self._numbered.get, read)):
                    single, whole = inlined(single, first), inlined(whole, second)
                if self._samples.match(single, whole):
                    continue
                is_small = sum(1 for _ in walk(whole.body)) <= LARGEST_BODY
                if whole.buffer.dtype in INTEGERS and not whole.reducer and is_filled(whole) and is_small:
                    self._numbered[whole.buffer] = single, whole
            self._causes[whole.buffer] = cause


def batch_axes(graph_at: Callable[[int], Graph], define: Define) -> BatchAxes:
    """The graphs fold nothing that grows with the batch. A user's C or CUDA function is taken to keep samples apart.

    A condition on a sample's number is simplified away where the whole batch meets it, so the formulas are examined at
    as large a batch as their tensors allow. A small one comes first, since a user's definition may loop over it.
    """
    one = Flow(graph_at(1), define)
    buffers = [*one.inputs, *(formula.buffer for formula in one.formulas)]
    many = min(_MANY, MAX_ELEMENTS // 2 // max([1, *(buffer.size for buffer in buffers)]))
    for batch in sorted({_FEW, max(_FEW, many)}):
        _Comparison(one, several := Flow(graph_at(batch), define), batch)

    def axes(kind: str, names: tuple[str, ...], a: Graph = one.graph, b: Graph = several.graph) -> list[int | None]:
        return [_grown(a.types[name].shape, b.types[name].shape, batch, f"the {kind} {name!r}") for name in names]

    return BatchAxes(axes("input", one.graph.inputs), axes("output", one.graph.outputs))
