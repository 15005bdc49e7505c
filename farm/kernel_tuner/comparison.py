"""Compares outputs where tolerances alone cannot: by a script's `verify`, as partial results, or field by field."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from farm.kernel_tuner.arguments import Buffer
from farm.records.digest import digest
from farm.records.kernel import Arg, Method
from farm.workers.arrays import Array, as_bytes
from farm.workers.compare import RTOL, Expectation, widened

# An array's elements must agree, or else the fold of those that were written.
Rule = Literal["elements", "sum", "max", "min"]

ANSWER_RTOL = 1e-5  # of numpy.allclose, with which Kernel Tuner compares


def are_close(got: Array, expected: Array, rtol: float | None = None, atol: float | None = None) -> bool:
    """By default within the farm's tolerances."""
    if got.dtype.names:
        return all(are_close(got[name], expected[name], rtol, atol) for name in got.dtype.names)
    method = Method(rtol=rtol, atol=atol) if got.dtype.name in RTOL else Method(atol=atol)
    return Expectation(Arg("", got.dtype.name), as_bytes(expected), method).mismatch(as_bytes(got)) is None


def agree(buffer: Buffer, rule: Rule, got: Array, expected: Array) -> bool:
    if rule == "elements":
        return are_close(buffer.as_given(got), buffer.as_given(expected))
    rtol, fill = RTOL.get(got.dtype.name, 0), buffer.fill or 0
    ours, theirs = (widened(each[each != fill]) for each in (got, expected))
    if rule == "sum":
        return bool(abs(ours.sum() - theirs.sum()) <= rtol * max(np.abs(ours).sum(), np.abs(theirs).sum()))
    ours, theirs = (getattr(each if each.size else np.array([fill]), rule)() for each in (ours, theirs))
    return bool(abs(ours - theirs) <= rtol * abs(theirs))


@dataclass(frozen=True)
class Answer:
    """What a script says of the right outputs for its own arguments."""

    entries: Sequence[Array | None] | None
    atol: float
    verify: Callable[..., Any] | None
    buffers: Sequence[Buffer]
    count: int  # of the arguments

    @property
    def checked(self) -> list[Buffer]:
        """The arrays that it looks at."""
        if self.entries is None:
            return list(self.buffers) if self.verify else []
        return [each for each in self.buffers if self.entries[each.index] is not None]

    def expected(self, buffer: Buffer) -> Array:
        assert self.entries is not None
        return buffer.as_data(np.asarray(self.entries[buffer.index]))

    def listed(self, outputs: Mapping[str, Array]) -> list[Array | None]:
        """As `verify` takes them."""
        found = {each.index: each.as_given(outputs.get(each.name, each.data).copy()) for each in self.checked}
        return [found.get(index) for index in range(self.count)]

    def verifies(self, entries: Sequence[Array | None] | None, outputs: Mapping[str, Array]) -> bool:
        assert self.verify is not None
        keywords = {"atol": self.atol} if "atol" in inspect.signature(self.verify).parameters else {}
        return bool(np.all(self.verify(entries and list(entries), self.listed(outputs), **keywords)))

    def wrong(self, outputs: Mapping[str, Array]) -> str | None:
        """What is wrong with a call's outputs, if anything is."""
        if self.verify:
            return None if self.verifies(self.entries, outputs) else "`verify` rejects its outputs"
        for each in self.checked:
            got, expected = each.as_given(outputs.get(each.name, each.data)), each.as_given(self.expected(each))
            if not are_close(got, expected, ANSWER_RTOL, self.atol):
                return f"{each.name} differs from answer[{each.index}] by more than atol={self.atol:g}"
        return None


def fingerprint(outputs: Mapping[str, Array]) -> str:
    return digest({name: each.tobytes() for name, each in outputs.items()})


@dataclass(frozen=True)
class Comparison:
    """A spec's `verify`. The answer judges the script's own arguments, and the default's outputs any others."""

    answer: Answer
    rules: Mapping[str, Rule]
    usual: str  # the fingerprint of the expected outputs that stand for the script's own arguments
    is_strict: bool  # whether all configs that were seen to pass `verify` also keep the rules

    @property
    def __name__(self) -> str:
        return "the comparison"

    def __call__(self, got: Mapping[str, Array], expected: Mapping[str, Array]) -> bool:
        if self.answer.checked and fingerprint(expected) == self.usual:
            return self.answer.wrong(got) is None
        compared = [each for each in self.answer.buffers if each.name in self.rules]
        if all(agree(each, self.rules[each.name], got[each.name], expected[each.name]) for each in compared):
            return True
        if self.answer.verify:
            # It may allow more, but it need not take a kernel's outputs in the place of the answer.
            with contextlib.suppress(Exception):
                if self.answer.verifies(entries := self.answer.listed(expected), expected):
                    return self.answer.verifies(entries, got)
        return not self.is_strict
