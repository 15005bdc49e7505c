"""Intervals of integers, and sets of them. Both ends belong to an interval."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class Interval(NamedTuple):
    """The integers from `low` to `high`, both included."""

    low: int
    high: int

    @property
    def size(self) -> int:
        return max(0, self.high - self.low + 1)

    def plus(self, other: "Interval", factor: int = 1) -> "Interval":
        low, high = other if factor >= 0 else (other.high, other.low)
        return Interval(self.low + factor * low, self.high + factor * high)

    def times(self, other: "Interval") -> "Interval":
        products = [a * b for a in self for b in other]
        return Interval(min(products), max(products))

    def meet(self, other: "Interval") -> "Interval":
        return Interval(max(self.low, other.low), min(self.high, other.high))

    def hull(self, other: "Interval") -> "Interval":
        return Interval(min(self.low, other.low), max(self.high, other.high))


@dataclass(frozen=True)
class IntervalSet:
    """A set of integers, as sorted intervals of which no two touch."""

    intervals: tuple[Interval, ...] = ()

    @classmethod
    def of(cls, intervals: Iterable[Interval]) -> "IntervalSet":
        merged: list[Interval] = []
        for interval in sorted(each for each in intervals if each.size):
            if merged and interval.low <= merged[-1].high + 1:
                merged[-1] = merged[-1].hull(interval)
            else:
                merged.append(interval)
        return cls(tuple(merged))

    def __or__(self, other: "IntervalSet") -> "IntervalSet":
        return IntervalSet.of(self.intervals + other.intervals)

    def __and__(self, other: "IntervalSet") -> "IntervalSet":
        return IntervalSet.of(a.meet(b) for a in self.intervals for b in other.intervals)

    def complement(self, within: Interval) -> "IntervalSet":
        lows = [within.low, *(each.high + 1 for each in self.intervals)]
        highs = [*(each.low - 1 for each in self.intervals), within.high]
        return IntervalSet.of(Interval(*ends).meet(within) for ends in zip(lows, highs, strict=True))

    @property
    def hull(self) -> Interval | None:
        return self.intervals[0].hull(self.intervals[-1]) if self.intervals else None
