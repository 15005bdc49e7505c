"""How a kernel cuts a shape into blocks, which run in waves. One block more than fills a device costs a whole wave.

No spec or table says which parameter tiles which size, and a table does not say how large its GPU is. Both are found
from the times.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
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
_MOST_FACTORS, _MOST_TRIED, _STARTS = 4, 96, 3
_EVIDENCE = 4.0  # in log likelihood, for each thing that is chosen
_SLOPE_VARIANCE = 1.0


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


def _gains(evidence: Sequence[Evidence], trends: Sequence[Array]) -> Array:
    """For each column of the trends, the log likelihood that a positive slope on it adds."""
    whitened = [each.whitening @ trend.astype(np.float32) for each, trend in zip(evidence, trends, strict=True)]
    fit = sum(each.whitened @ trend for each, trend in zip(evidence, whitened, strict=True))
    precision = sum((trend * trend).sum(0) for trend in whitened) + 1 / _SLOPE_VARIANCE
    gains: Array = (np.maximum(fit, 0) ** 2 / precision - np.log(precision * _SLOPE_VARIANCE)) / 2
    return gains


def _best_units(
    evidence: Sequence[Evidence], factors: Sequence[Factor], units: Mapping[str, int], device: str, tried: Array
) -> tuple[float, int]:
    """The gain at the likeliest size of one device, given the `units` of others, and that size."""
    trends = []
    for geometry in (each.geometry for each in evidence):
        found = np.array([units.get(name, 0) for name in geometry.devices.tolist()])
        known, blocks = np.where(geometry.units > 0, geometry.units, found), geometry.blocks(factors)
        trend = np.repeat((_idle(blocks, np.maximum(known, 1)) * (known > 0))[:, None], len(tried), axis=1)
        distinct, which = np.unique(blocks[own := geometry.devices == device], return_inverse=True)
        trend[own] = _idle(distinct[:, None], tried)[which]
        trends.append(trend)
    gains = _gains(evidence, trends)
    return float(gains.max()), int(tried[gains.argmax()])


def _possible_factors(geometries: Sequence[Geometry]) -> list[Factor]:
    def varies(values: Sequence[Array]) -> bool:
        return bool(np.ptp(np.concatenate(values)))

    sizes = sorted(geometries[0].sizes, key=lambda name: not varies([each.sizes[name] for each in geometries]))
    tiles = [name for name in geometries[0].tiles if varies([each.tiles[name] for each in geometries])]
    pairs: list[Factor] = [*itertools.product(sizes, tiles)]
    return [*pairs[:_MOST_TRIED], *((None, tile) for tile in tiles), *((size, None) for size in sizes)]


def find(evidence: Sequence[Evidence], devices: Sequence[str]) -> Tiling:
    """The tiling that explains most, or none if none explains enough. The device with the most trials is first."""
    geometries, first = [each.geometry for each in evidence], devices[0]
    possible = _possible_factors(geometries)
    stated = {
        name: int(count)
        for each in geometries
        for name, count in zip(each.devices.tolist(), each.units.tolist(), strict=True)
        if count
    }
    tried = np.array([stated[first]]) if first in stated else _UNITS

    def rated(factors: tuple[Factor, ...], tried: Array) -> tuple[float, int, tuple[Factor, ...]]:
        gain, units = _best_units(evidence, factors, {}, first, tried)
        return gain - _EVIDENCE * (len(factors) + 1), units, factors

    def grown(start: tuple[float, int, tuple[Factor, ...]]) -> tuple[float, int, tuple[Factor, ...]]:
        gain, units, factors = start
        used = {name for factor in factors for name in factor if name}
        unused = [factor for factor in possible if used.isdisjoint(factor)] * (len(factors) < _MOST_FACTORS)
        # A factor that was missing may have made the device look smaller than it is.
        near = tried[np.isin(tried, [units, 2 * units, 4 * units])]
        wider = max((rated((*factors, each), near) for each in unused), key=lambda found: found[0], default=start)
        return grown(rated(wider[2], tried)) if wider[0] > gain else start

    starts = sorted((rated((each,), tried) for each in possible if all(each)), key=lambda found: -found[0])
    gain, count, factors = max(map(grown, starts[:_STARTS]), key=lambda found: found[0], default=(-math.inf, 0, ()))
    if gain <= 0:
        return Tiling()
    units = {first: count}
    for device in (name for name in devices[1:] if name not in stated):
        likely = _UNITS[np.abs(np.log2(_UNITS / count)) <= 2]
        without, _ = _best_units(evidence, factors, units, "", likely[:1])
        gain, its = _best_units(evidence, factors, units, device, likely)
        units |= {device: its} if gain > without + _EVIDENCE else {}
    return Tiling(factors, units)
