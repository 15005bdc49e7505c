"""Chooses a few of many candidates, and a small tree that gives each shape one that is nearly its best."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from farm.records.decision_tree import Leaf, Node, Sizes, Split

Array = npt.NDArray[np.float64]
Rows = npt.NDArray[np.intp]

MOST_BINARIES = 8  # unless it takes more to serve every shape
_WORTH_A_BINARY, _WORTH_A_LEAF = 0.001, 0.001  # in mean log time
_UNSERVED = 1000.0  # the loss of a shape that no candidate takes
_DEEPEST, _MOST_CUTS = 6, 48


@dataclass(frozen=True)
class Losses:
    """For each shape (a row) and candidate: the log of its time over the best, or inf if it cannot run."""

    shapes: Sequence[Sizes]
    values: Array
    weights: Array  # of the shapes; they add up to 1
    measured: int  # so many of the first shapes. Each leaf has one, so that none rests on predictions alone


def _portfolio(losses: Losses) -> list[int]:
    """Greedily, and after each addition with any member exchanged for a better one."""
    values = np.minimum(losses.values, _UNSERVED)

    def best_beside(others: Sequence[int]) -> tuple[float, int]:
        have = values[:, list(others)].min(1, initial=_UNSERVED)
        totals = losses.weights @ np.minimum(values, have[:, None])
        return float(totals.min()), int(totals.argmin())

    chosen, total = list[int](), math.inf
    while len(chosen) < 3 * MOST_BINARIES:
        better, new = best_beside(chosen)
        serves_more = bool((np.isinf(losses.values[:, chosen]).all(1) & np.isfinite(losses.values[:, new])).any())
        if not serves_more and (len(chosen) >= MOST_BINARIES or total - better < _WORTH_A_BINARY):
            break
        chosen.append(new)
        for at in range(len(chosen)):
            total, chosen[at] = best_beside(chosen[:at] + chosen[at + 1 :])
    return list(dict.fromkeys(chosen))


class _Grower:
    def __init__(self, losses: Losses, columns: Sequence[int]) -> None:
        own = losses.values[:, list(columns)]
        kept = np.isfinite(own).any(1)
        self._columns, self._weights, own = columns, losses.weights[kept], own[kept]
        self._runs = np.isfinite(own)
        self._excess = np.where(self._runs, own - own.min(1, keepdims=True, initial=math.inf), 0)
        self._sizes = {name: np.array([each[name] for each in losses.shapes])[kept] for name in losses.shapes[0]}
        self._is_measured, self.rows = np.flatnonzero(kept) < losses.measured, np.arange(len(own))

    def leaf(self, rows: Rows) -> tuple[float, Leaf]:
        """Its loss, and its candidates: each is the best at the shapes that it takes and the earlier ones do not."""
        loss, order = 0.0, []
        while len(rows):
            totals, shares = self._weights[rows] @ self._excess[rows], self._weights[rows] @ self._runs[rows]
            # Of equals, the one that takes the most.
            best = int(np.where(shares > 0, (totals + 1e-9) / np.maximum(shares, 1e-300), math.inf).argmin())
            loss, rows = loss + totals[best], rows[~self._runs[rows, best]]
            order.append(self._columns[best])
        return loss, tuple(order)

    def grown(self, rows: Rows, depth: int = 0) -> tuple[float, Node]:
        """It splits while anything is lost, since a poor split may lead to a good one, and then prunes."""
        (loss, leaf), measured = self.leaf(rows), rows[self._is_measured[rows]]
        cuts = [(name, cut) for name, sizes in self._sizes.items() for cut in _cuts(sizes[rows], sizes[measured])]
        if loss < _WORTH_A_LEAF or depth == _DEEPEST or not cuts:
            return loss, leaf

        def sides(name: str, cut: int) -> tuple[Rows, Rows]:
            is_low = self._sizes[name][rows] <= cut
            return rows[is_low], rows[~is_low]

        def merit(each: tuple[str, int]) -> tuple[float, int]:
            low, high = sides(*each)
            return round(self.leaf(low)[0] + self.leaf(high)[0], 9), abs(len(low) - len(high))

        name, cut = min(cuts, key=merit)
        (first, then), (second, otherwise) = (self.grown(side, depth + 1) for side in sides(name, cut))
        split = first + second + _WORTH_A_LEAF
        return (split, Split(name, cut, then, otherwise)) if split < loss else (loss, leaf)


def _cuts(sizes: npt.NDArray[np.int64], measured: npt.NDArray[np.int64]) -> list[int]:
    """Halfway between neighbours, in ratios, with a measured size on either side."""
    between = sizes[(sizes >= measured.min()) & (sizes <= measured.max())] if len(measured) else measured
    values: list[int] = np.unique(between).tolist()
    cuts = [max(low, math.isqrt(low * high)) for low, high in itertools.pairwise(values)]
    return cuts[:: -(-len(cuts) // _MOST_CUTS) or 1]


def fit_tree(losses: Losses) -> Node:
    """Its leaves hold the numbers of columns. A leaf has just those that the shapes of `losses` within it need."""
    grower = _Grower(losses, _portfolio(losses))
    return grower.grown(grower.rows)[1]
