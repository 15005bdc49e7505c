"""From a graph to the steps that run it: the passes in their order, and each group of formulas as an operator."""

import dataclasses
from collections.abc import Mapping, Sequence

from kernelgen.compute.definition import given_name
from kernelgen.compute.external import External
from kernelgen.compute.operator import Argument, Formula, Operator, unused
from kernelgen.compute.tensor import too_large
from kernelgen.compute.tracing import too_large_to_store
from kernelgen.compute.value import Value
from kernelgen.derive.structure import cost, decoded_panel, evaluated_axes, products_in
from kernelgen.expr.lengths import product
from kernelgen.expr.nodes import ZERO, Buffer, Expr, Load, Var, length_of, loads_in, weighted
from kernelgen.graph import inlining, int8, layouts
from kernelgen.graph.attention import attention_homes, prepare_attention
from kernelgen.graph.batch_norm import fold_batch_norms
from kernelgen.graph.block_products import lower_block_products
from kernelgen.graph.byte_products import lower_byte_products
from kernelgen.graph.constants import hoist_constants
from kernelgen.graph.flow import Define, ExternalCall, Flow, with_loads
from kernelgen.graph.fusion import fused_groups, unfused_groups
from kernelgen.graph.half_precision import widen_halves
from kernelgen.graph.index_checks import add_index_checks
from kernelgen.graph.merged_axes import with_merged_axes
from kernelgen.graph.nodes import Graph, ModelError, Node
from kernelgen.graph.quantized_products import find_quantized_products
from kernelgen.graph.size_arguments import with_size_arguments
from kernelgen.graph.winograd import filter_minimally
from kernelgen.machine import Cpu, Machine


@dataclasses.dataclass(frozen=True)
class Step:
    """One fused operator of a model, with the buffers that it reads and writes."""

    operator: Operator | External  # steps that do the same to other buffers have equal operators
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    nodes: tuple[Node, ...]
    flops: int  # a product and its addition count as two, and any other operation as one
    sizes: tuple[Expr, ...] = ()  # the values of the operator's run-time sizes, from the model's symbolic dimensions
    sized_flops: Expr = ZERO  # at any of those, where `flops` is at the usual ones


def prepared(graph: Graph, define: Define, level: int, usual: Mapping[Var, int] | None = None) -> Flow:
    """After the passes that are alike for all machines. `usual` has the run-time sizes to optimize for."""
    flow = Flow(fold_batch_norms(graph) if level else graph, define)
    flow.usual.update(usual or {})
    add_index_checks(flow)
    if level:
        inlining.inline_movements(flow)
        find_quantized_products(flow)
        hoist_constants(flow)
    if level >= 2:
        layouts.put_channels_last(flow)
    return flow


def steps_of(
    flow: Flow, level: int, machine: Machine, grids: Mapping[str, int8.Grid], is_direct: bool = False
) -> list[Step]:
    """It changes the flow. `grids` names the products that are to be done in integers.

    With `is_direct`, convolutions are summed as they are defined.
    """
    if grids:
        int8.quantize(flow, grids, is_unsigned=isinstance(machine, Cpu))
    if level and isinstance(machine, Cpu):
        widen_halves(flow)
        lower_block_products(flow, machine)
    if level or grids:
        lower_byte_products(flow, machine)
    if level >= 2 and isinstance(machine, Cpu) and not is_direct:
        filter_minimally(flow, machine)
    if level:
        prepare_attention(flow, machine)
        inlining.merge_elementwise(flow)
        inlining.share_memory(flow)
    if level >= 2:
        layouts.pack_weights(flow, machine)
    flow.prune()
    readers, pinned = flow.readers(), flow.pinned
    groups = fused_groups(flow, attention_homes(flow, machine)) if level else unfused_groups(flow)
    steps = [_step(flow, group, readers, pinned) for group in groups]
    return _in_order(flow, [*steps, *(_call(flow, call) for call in flow.calls)])


def _call(flow: Flow, call: ExternalCall) -> Step:
    sizes = tuple(each.node for each in call.function.arguments if isinstance(each, Value))
    return Step(call.function, call.inputs, call.outputs, (flow.graph.nodes[call.node],), 0, sizes)


def _flops(formula: Formula) -> Expr:
    points = product(*map(length_of, evaluated_axes(formula)))
    if formula.reducer and products_in(formula.body) and not decoded_panel(formula):
        return points * 2 * products_in(formula.body)
    return points * (cost(formula.body, each=1) + bool(formula.reducer))


def _check_sizes(flow: Flow, group: Sequence[Formula], outputs: Sequence[Buffer]) -> None:
    if large := too_large_to_store(group, outputs):
        of = "".join(f" of {flow.graph.nodes[at]}" for at in flow.origins[large][:1])
        hint = "; give --dim lower limits" * bool(large.lengths)
        raise ModelError(f"{too_large(f'a stored result{of}', large.shape)}{hint}")


def _step(flow: Flow, group: Sequence[Formula], readers: Mapping[Buffer, set[Buffer]], pinned: set[Buffer]) -> Step:
    own = dict.fromkeys(formula.buffer for formula in group)
    read = dict.fromkeys(each.buffer for formula in group for each in loads_in(formula.body))
    inputs = [buffer for buffer in read if buffer not in own]
    outputs = [buffer for buffer in own if buffer in pinned or readers[buffer] - own.keys()]
    _check_sizes(flow, group, outputs)
    names: dict[Buffer, Buffer] = {}
    for buffer in (*inputs, *own):
        wanted = (
            "y" if buffer in outputs else given_name(buffer.name) if buffer in own else "xw"[buffer in flow.constants]
        )
        names[buffer] = buffer._replace(name=unused(wanted, [each.name for each in names.values()]))
    formulas = (
        dataclasses.replace(
            with_loads(each, lambda at: Load(names[at.buffer], at.indices, at.mask)), buffer=names[each.buffer]
        )
        for each in group
    )
    arguments = [Argument(names[each], each.dtype, False, flow.ranges.get(each)) for each in inputs]
    arguments += [Argument(names[each], each.dtype, True) for each in outputs]
    nodes = tuple(flow.graph.nodes[at] for at in sorted({at for buffer in own for at in flow.origins[buffer]}))
    operator, sizes = with_size_arguments(with_merged_axes(Operator(tuple(arguments), tuple(formulas))))
    flops = weighted((_flops(each), 1) for each in group)
    return Step(operator, tuple(inputs), tuple(outputs), nodes, flow.usual_size(flops), sizes, flops)


def base_of(flow: Flow, buffer: Buffer) -> Buffer:
    """The buffer that owns its memory."""
    while buffer in flow.views:
        buffer = flow.views[buffer]
    return buffer


def screens_of(flow: Flow, steps: Sequence[Step]) -> list[list[Buffer]]:
    """The buffers to screen before each step, which is the first to read them."""
    reads = [{base_of(flow, buffer) for buffer in step.inputs} for step in steps]
    screens: list[list[Buffer]] = [[] for _ in steps]
    for buffer in flow.screened:
        next(its for its, read in zip(screens, reads, strict=True) if base_of(flow, buffer) in read).append(buffer)
    return screens


def _in_order(flow: Flow, steps: Sequence[Step]) -> list[Step]:
    """As listed, but each after those that it reads."""
    writers = {buffer: at for at, step in enumerate(steps) for buffer in step.outputs}
    done: dict[int, Step] = {}
    stack = list(reversed(range(len(steps))))
    while stack:
        needed = (writers.get(base_of(flow, buffer)) for buffer in steps[stack[-1]].inputs)
        if waiting := [at for at in needed if at is not None and at not in done]:
            stack += waiting
        else:
            done.setdefault(at := stack.pop(), steps[at])
    return list(done.values())
