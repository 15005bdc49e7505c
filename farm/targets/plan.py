"""A plan: what is left to do in each call, once its layouts have been checked."""

import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from farm.records.kernel import Arg
from farm.targets.binding import Call, Given
from farm.workers.arrays import as_array

# It takes a call's two lists, which go by slot: the objects, and their addresses or numbers.
Step = Callable[[list[Any], list[Any]], None]

# What the slots after the caller's start with, in both lists; the steps; and what takes the result from the objects.
# It keeps nothing of a call, so threads may run it at once. A plain tuple is the quickest to unpack.
Plan = tuple[list[Any], Sequence[Step], Callable[[list[Any]], Any]]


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
        return self._own, self.steps, operator.itemgetter(*slots) if slots else lambda values: ()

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
                    if given.layout.gpu is None:  # on a GPU it is refused, or copied before anything is written
                        self.steps.append(_sharing_check(target.slot, given.slot, complaint))
                    continue
                # An `inout` array may be its own `out`.
                limits = -args[other].nbytes, args[name].nbytes, 0 if other == name else None
                pairs[frozenset((target.slot, given.slot))] = (target.slot, given.slot, *limits, complaint)
        if pairs:
            self.steps.append(_overlap_check(list(pairs.values())))
        for name, given in self.call.arrays:
            if given.layout.kind == "torch" and given in written.values():
                self.steps.append(_tensor_check(given, name, is_out=given in self.call.outs.values()))
            elif given.layout.kind == "torch" and "complex" in given.layout.dtype:
                self.steps.append(_conjugating(given.slot))


def _tensor_check(given: Given, name: str, is_out: bool) -> Step:
    """Of one that is written. Layouts leave out these flags, which would cost every call."""
    slot, is_complex = given.slot, "complex" in given.layout.dtype
    increment_version = sys.modules["torch"].autograd.graph.increment_version

    def check(values: list[Any], words: list[Any]) -> None:
        tensor = values[slot]
        if is_out and tensor.requires_grad:
            raise ValueError(f"{name} must not require grad")
        if is_complex and tensor.is_conj():
            raise ValueError(f"{name} must not be a conjugate view")
        increment_version((tensor,))  # or autograd would not notice that a tensor which it has saved is changed

    return check


def _conjugating(slot: int) -> Step:
    """`conj()` only sets a flag, and leaves the memory as it was."""

    def resolve(values: list[Any], words: list[Any]) -> None:
        values[slot] = values[slot].resolve_conj()
        words[slot] = values[slot].data_ptr()

    return resolve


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
