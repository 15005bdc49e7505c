"""A plan: what is left to do in each call, once its layouts have been checked."""

import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from farm.records.kernel import Arg
from farm.targets.binding import Call, Given
from farm.workers.arrays import as_array

# It takes a call's two lists, which go by slot: the objects, and their addresses or numbers.
Step = Callable[[list[Any], list[Any]], None]


class Plan(NamedTuple):
    """It keeps nothing of a call, so threads may run it at once."""

    own: list[Any]  # what the slots after the caller's start with, in both lists
    steps: Sequence[Step]
    result: Callable[[list[Any]], Any]  # from the objects


def picker(slots: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """Unlike `itemgetter`, it gives a sequence for any number of slots."""
    return operator.itemgetter(*slots) if slots[1:] else lambda items: [items[slot] for slot in slots]


class Planner:
    """Collects a plan's slots and steps, and has the steps that all targets share."""

    def __init__(self, call: Call) -> None:
        self.call, self.export = call, call.export
        self.steps: list[Step] = []
        self._own: list[Any] = []

    def slot(self, initial: Any = None) -> int:
        self._own.append(initial)
        return self.call.slots + len(self._own) - 1

    def plan(self, results: Mapping[str, int]) -> Plan:
        """`results` has the slot of each output."""
        slots = [results[arg.name] for arg in self.export.args if arg.is_output]
        return Plan(self._own, self.steps, operator.itemgetter(*slots) if slots else lambda values: ())

    def guard(self, written: Mapping[str, Given]) -> None:
        """For the caller's arrays that the kernel writes, by their args' names."""
        args, pairs = {arg.name: arg for arg in self.export.args}, {}
        for name, target in written.items():
            label = f"{name} in out=" if name in self.call.outs else name
            others = [*self.call.inputs.items(), *self.call.outs.items()]
            for other, given in others:
                if given is target or not given.layout.is_array or given.layout.gpu != target.layout.gpu:
                    continue
                complaint = f"{label} and {other} must not overlap"
                if not given.layout.is_dense:
                    self.steps.append(_sharing_check(target.slot, given.slot, complaint))
                    continue
                # An `inout` array may be its own `out`.
                limits = -args[other].nbytes, args[name].nbytes, 0 if other == name else None
                pairs[frozenset((target.slot, given.slot))] = (target.slot, given.slot, *limits, complaint)
        if pairs:
            self.steps.append(_overlap_check(list(pairs.values())))
        if tensors := [given.slot for given in written.values() if given.layout.kind == "torch"]:
            # Or autograd would not notice that a tensor which it has saved was changed.
            increment, pick = sys.modules["torch"].autograd.graph.increment_version, picker(tensors)
            self.steps.append(lambda values, words: increment(pick(values)))


def _overlap_check(pairs: Sequence[tuple[int, int, int, int, int | None, str]]) -> Step:
    def check(values: list[Any], words: list[Any]) -> None:
        for first, second, below, above, allowed, complaint in pairs:
            if below < (apart := words[second] - words[first]) < above and apart != allowed:
                raise ValueError(complaint)

    return check


def _sharing_check(first: int, second: int, complaint: str) -> Step:
    def check(values: list[Any], words: list[Any]) -> None:
        if np.shares_memory(as_array(values[first]), as_array(values[second])):
            raise ValueError(complaint)

    return check


def torch_dtype(arg: Arg) -> Any:
    return getattr(sys.modules["torch"], arg.dtype)
