"""Places a model's tensors in one arena, so that those that are never alive together share memory."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernelgen.expr.nodes import Buffer
from kernelgen.graph.flow import Flow
from kernelgen.graph.steps import Step, base_of

ALIGNMENT = 512  # the most that a device of any target asks of a buffer


class Arena(NamedTuple):
    """A model's memory plan: each tensor's offset in one allocation."""

    offsets: Mapping[Buffer, int]  # of all but constants, views too
    nbytes: int
    tensor_bytes: int  # that the tensors would take with no reuse, scratch aside
    live_bytes: Sequence[int]  # during each step


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def plan_memory(flow: Flow, steps: Sequence[Step], scratch: Sequence[Sequence[Buffer]]) -> Arena:
    """The largest goes first, into the lowest gap among those that it overlaps in time. `scratch` is each step's."""
    uses = [flow.inputs, *([*step.inputs, *step.outputs, *own] for step, own in zip(steps, scratch, strict=True))]
    lives: dict[Buffer, tuple[int, int]] = {}
    for now, used in enumerate([*uses, flow.outputs], -1):
        for buffer in (base_of(flow, each) for each in used):
            if buffer not in flow.constants:
                lives[buffer] = lives.get(buffer, (now,))[0], now
    # The host knows the fault's place, which is the same in all of a model's programs.
    offsets = dict.fromkeys((flow.fault.before, flow.fault.after) if flow.fault else (), 0)
    lives |= dict.fromkeys(offsets, (-1, len(steps)))
    for buffer in sorted((each for each in lives if each not in offsets), key=lambda each: -each.nbytes):
        (first, last), offset = lives[buffer], 0
        for other in sorted(
            (each for each in offsets if lives[each][0] <= last and lives[each][1] >= first), key=offsets.__getitem__
        ):
            if offsets[other] >= offset + buffer.nbytes:
                break
            offset = max(offset, aligned(offsets[other] + other.nbytes))
        offsets[buffer] = offset
    live = [0] * len(steps)
    for buffer, (first, last) in lives.items():
        for now in range(max(first, 0), min(last + 1, len(steps))):
            live[now] += buffer.nbytes
    tensors = lives.keys() - {buffer for own in scratch for buffer in own}
    views = {view: offsets[base] for view in flow.views if (base := base_of(flow, view)) in offsets}
    nbytes = max((aligned(offset + buffer.nbytes) for buffer, offset in offsets.items()), default=0)
    return Arena(offsets | views, nbytes, sum(buffer.nbytes for buffer in tensors), live)
