"""Which formulas share a kernel. A kernel has one output: a product with its epilogue, or a run of lighter work."""

import itertools
from collections.abc import Mapping

from kernelgen.compute.operator import Formula
from kernelgen.derive.structure import is_aligned, is_contraction, streams
from kernelgen.expr.nodes import Buffer
from kernelgen.graph.flow import Flow, is_padding

_LARGEST_GROUP = 12


def _feeder(formula: Formula, heavy: Mapping[Buffer, Formula], places: Mapping[Buffer, int]) -> Formula | None:
    """The last product of which it can be the epilogue."""
    fed = [heavy[buffer] for buffer in formula.body.buffers if buffer in heavy]
    fit = [each for each in fed if not formula.reducer and is_aligned(formula, each)]
    return max(fit, key=lambda each: places[each.buffer], default=None)


def _ends_of_tiles(flow: Flow, readers: Mapping[Buffer, set[Buffer]]) -> set[Buffer]:
    """Each result of Winograd's method, or its epilogue. In the loops of any other reader it would lose its vectors."""
    formulas, ends = {each.buffer: each for each in flow.formulas}, set()
    for buffer in flow.tiled:
        its = [formulas[each] for each in readers[buffer]]
        has_epilogue = len(its) == 1 and not its[0].reducer and is_aligned(its[0], formulas[buffer])
        ends.add(its[0].buffer if has_epilogue else buffer)
    return ends


def fused_groups(flow: Flow, settled: Mapping[Buffer, Buffer]) -> list[list[Formula]]:
    """`settled` has the output of each formula whose group is known already, and takes no others."""
    pinned = flow.pinned | settled.keys() | _ends_of_tiles(flow, readers := flow.readers())
    heavy = {each.buffer: each for each in flow.formulas if is_contraction(each) or streams(each)}
    private = {buffer: each for buffer, each in heavy.items() if len(readers[buffer]) == 1 and buffer not in pinned}
    places = {buffer: at for at, buffer in enumerate(private)}
    paddings = {each.buffer for each in flow.formulas if is_padding(each)}
    reductions = {each.buffer for each in flow.formulas if each.reducer}
    groups: dict[Buffer, list[Formula]] = {}  # by their output, which comes first in each
    homes: dict[Buffer, Buffer] = {}
    anchors: dict[Buffer, Buffer] = {}  # the product of each group that has one
    for formula in reversed(flow.formulas):
        buffer = formula.buffer
        if buffer in settled:
            groups.setdefault(homes.setdefault(buffer, settled[buffer]), []).append(formula)
            continue
        around = {homes[reader] for reader in readers[buffer]}
        home = around.pop() if len(around) == 1 and buffer not in pinned and around.isdisjoint(settled) else None
        anchor = formula if buffer in heavy else _feeder(formula, private, places)
        if home in anchors:
            joins = anchors[home] == buffer or (readers[buffer] == {anchors[home]} and buffer in paddings)
        else:
            # One reduction's results are stored before the windows of the next begin.
            is_seam = readers[buffer] & paddings and (formula.reducer or formula.body.buffers & reductions)
            joins = home is not None and anchor is None and not is_seam and len(groups[home]) < _LARGEST_GROUP
        homes[buffer] = home if home is not None and joins else buffer
        groups.setdefault(homes[buffer], []).append(formula)
        if anchor and not joins:
            anchors[buffer] = anchor.buffer
    return [group[::-1] for group in reversed(groups.values())]


def unfused_groups(flow: Flow) -> list[list[Formula]]:
    """One for each node."""
    by_node = itertools.groupby(flow.formulas, lambda each: flow.origins[each.buffer] or each.buffer)
    return [list(group) for _, group in by_node]
