"""How a kernel cuts a shape into blocks, which run in waves. One block more than fills a device costs a whole wave.

No spec or table says which parameter tiles which size, and a table does not say how large its GPU is. Both are found
from the times.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from farm.search.surrogate.encoding import Array

# A size and the parameter that tiles it. A size alone has a block for each element, and a parameter alone multiplies
# the blocks, as a split of K does.
Factor = tuple[str | None, str | None]

_RESIDENT = (1, 2, 4)  # blocks that a multiprocessor may hold at once
_UNITS = np.array([*range(1, 16), *range(16, 200, 2), *range(200, 321, 4)])
_UNKNOWN_UNITS = np.geomspace(0.7, 1.4, 9)  # of those of the device with the most trials
_BEAM = (4, 1, 0)  # of the tilings with one, two and three factors, how many get another
_MOST_TRIED, _MOST_DEVICES, _FACTORS_KEPT, _SIZES_KEPT = 48, 8, 3, 4
_EVIDENCE = 4.0  # in log likelihood, for each thing that is chosen
_SLOPE_VARIANCE = 0.25


@dataclass(frozen=True)
class Geometry:
    """For some trials: their sizes and whole-number parameters, their devices, and the multiprocessors, if known."""

    sizes: Mapping[str, Array]
    tiles: Mapping[str, Array]
    devices: NDArray[np.str_]
    units: Array  # 0 where it is not known

    def count(self, factor: Factor) -> Array:
        size, tile = factor
        if size is None:
            return self.tiles[tile or ""]
        return self.sizes[size] if tile is None else np.ceil(self.sizes[size] / self.tiles[tile])

    def blocks(self, factors: Sequence[Factor]) -> Array:
        blocks: Array = np.prod([np.ones(len(self.units)), *map(self.count, factors)], axis=0)
        return blocks


def _waves(blocks: Array, units: Array) -> Array:
    waves: Array = np.log(np.ceil(blocks / units))
    return waves


def _idle(blocks: Array, units: Array) -> Array:
    """The log of the time that the waves take, over the time that they would take if the last one were full."""
    idle: Array = np.log(np.ceil(share := blocks / units) / share)
    return idle


@dataclass(frozen=True)
class Tiling:
    """The factors of a kernel's number of blocks, and the multiprocessors that each device seems to have."""

    factors: tuple[Factor, ...] = ()
    units: Mapping[str, int] = field(default_factory=dict)  # the device with the most trials is first

    def __call__(self, geometry: Geometry) -> tuple[Array, Array]:
        """The logs of the blocks, of the waves and of each factor; and how idle the last wave is."""
        if not self.factors:
            return np.zeros((len(geometry.units), 0)), np.zeros((len(geometry.units), 0))
        found = np.array([self.units.get(device, 0) for device in geometry.devices.tolist()])
        known = np.where(geometry.units > 0, geometry.units, found)[:, None]
        # Of a device whose size is not known, it is the mean over likely sizes, which has no steps.
        units = np.where(known > 0, known, _UNKNOWN_UNITS * next(iter(self.units.values())))
        blocks = geometry.blocks(self.factors)[:, None]
        counts = [np.log(geometry.count(factor)) for factor in self.factors]
        shares = np.log(blocks / units).mean(1)
        idle = [_idle(blocks, units * resident).mean(1) for resident in _RESIDENT]
        return np.column_stack([shares, _waves(blocks, units).mean(1), *counts]), np.column_stack(idle)


@dataclass(frozen=True)
class Evidence:
    """Some trials, and what a model without a tiling makes of them."""

    geometry: Geometry
    whitening: Array
    whitened: Array  # their targets


def _gains(evidence: Sequence[Evidence], tiling: Tiling, device: str, tried: NDArray[np.int_]) -> Array:
    """For each size that `device` may have, the log likelihood that trends in the last wave's idleness add."""
    fit, precision = np.zeros((len(tried), len(_RESIDENT))), np.eye(len(_RESIDENT)) / _SLOPE_VARIANCE
    slots = np.outer(tried, _RESIDENT).ravel().astype(float)
    for each in evidence:
        blocks, own = each.geometry.blocks(tiling.factors), each.geometry.devices == device
        distinct, which = np.unique(blocks[own], return_inverse=True)
        idle = _idle(distinct[:, None], slots).astype(np.float32)
        whitened = ((each.whitening[:, own] @ np.eye(len(distinct), dtype=np.float32)[which]) @ idle).astype(float)
        whitened = whitened.reshape(len(own), len(tried), -1)
        if tiling.units:
            whitened += (each.whitening[:, ~own] @ tiling(each.geometry)[1][~own])[:, None]
        fit += np.tensordot(each.whitened, whitened, 1)
        precision = precision + whitened.transpose(1, 2, 0) @ whitened.transpose(1, 0, 2)
    slopes = np.linalg.solve(precision, fit[..., None])[..., 0]
    # Idle multiprocessors speed nothing up.
    gains: Array = (fit * slopes).sum(1) * (slopes.sum(1) > 0) - np.linalg.slogdet(precision * _SLOPE_VARIANCE)[1]
    return gains / 2


def _possible_factors(geometries: Sequence[Geometry]) -> list[Factor]:
    sizes = list(geometries[0].sizes)
    tiles = [name for name in geometries[0].tiles if np.ptp(np.concatenate([its.tiles[name] for its in geometries]))]
    pairs: list[Factor] = [*itertools.product(sizes, tiles)]
    pairs.sort(key=lambda pair: _surprise([pair]))
    return [*pairs[:_MOST_TRIED], *((None, tile) for tile in tiles), *((size, None) for size in sizes)]


def _surprise(factors: Sequence[Factor]) -> float:
    """The evidence that it takes to believe in them. It is less where the names agree, as `N` and `BLOCK_N` do."""
    agree = [bool(size and tile and tile.lower().endswith(size.lower())) for size, tile in factors]
    return _EVIDENCE * (len(factors) - 0.75 * sum(agree))


def _shortlist(evidence: Sequence[Evidence], device: str, tried: NDArray[np.int_]) -> list[Tiling]:
    """By a beam search that adds a factor at a time."""
    possible = _possible_factors([each.geometry for each in evidence])
    rated: dict[tuple[Factor, ...], dict[int, float]] = {}
    level: list[tuple[Factor, ...]] = [(each,) for each in possible if all(each)]
    for width in _BEAM:
        for factors in level:
            gains = _gains(evidence, Tiling(factors), device, tried) - _surprise(factors)
            rated[factors] = {int(tried[at]): gains[at] for at in np.argsort(-gains)[:_SIZES_KEPT]}
        beam = sorted(level, key=lambda factors: -max(rated[factors].values()))[:width]
        level = list(
            dict.fromkeys(
                tuple(sorted((*factors, each), key=possible.index))
                for factors in beam
                for each in possible
                if {name for factor in factors for name in factor if name}.isdisjoint(each)
            )
        )
    best = sorted(rated, key=lambda factors: -max(rated[factors].values()))[:_FACTORS_KEPT]
    return [Tiling(factors, {device: units}) for factors in best for units, gain in rated[factors].items() if gain > 0]


def find(evidence: Sequence[Evidence], devices: Sequence[str], likelihood: Callable[[Tiling], float]) -> Tiling:
    """The likeliest tiling, or none if none explains enough. The device with the most trials is first in `devices`.

    `likelihood` is the whole model's, which is too costly for any but a shortlist.
    """
    stated = {
        name: int(count)
        for each in evidence
        for name, count in zip(each.geometry.devices.tolist(), each.geometry.units.tolist(), strict=True)
        if count
    }

    def merit(tiling: Tiling) -> float:
        return likelihood(tiling) - _surprise(tiling.factors) - _EVIDENCE * len(tiling.units)

    tried = np.array([stated[devices[0]]]) if devices[0] in stated else _UNITS
    shortlist = _shortlist(evidence, devices[0], tried)
    found = max([Tiling(), *shortlist], key=merit) if shortlist else Tiling()
    for device in (name for name in devices[1:_MOST_DEVICES] if found.factors and name not in stated):
        tried = _UNITS[np.abs(np.log2(_UNITS / found.units[devices[0]])) <= 2]
        sizes = tried[np.argsort(-_gains(evidence, found, device, tried))[:_SIZES_KEPT]].tolist()
        found = max([found, *(Tiling(found.factors, {**found.units, device: size}) for size in sizes)], key=merit)
    return found
