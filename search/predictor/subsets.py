"""Which trials a process holds, where there are more than it can solve for."""

import dataclasses
import random
from collections.abc import Sequence

import numpy as np

from farm.records.log import Log
from farm.search.surrogate.encoding import Array

_FEWEST_TASKS = 40  # large tasks are cut short to leave room for so many


def cut(log: Log, most: int, generator: random.Random) -> Log:
    """Its fastest trials for a third of `most`, and others at random."""
    if len(log.observations) <= most:
        return log
    ranked, kept = log.fastest_first, -(-most // 3)
    return dataclasses.replace(log, observations=[*ranked[:kept], *generator.sample(ranked[kept:], most - kept)])


def _shares(sizes: Sequence[int], total: int) -> list[int]:
    """Equal shares of `total`, but that what the small ones leave goes to the others."""
    shares = [0] * len(sizes)
    for done, number in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shares[number] = min(sizes[number], total // (len(sizes) - done))
        total -= shares[number]
    return shares


def first(logs: Sequence[Log], trials: int, of_a_task: int) -> list[Log]:
    """The first logs of each device, with so many trials in all. A device with few trials keeps all of them."""
    devices: dict[str, list[Log]] = {}
    for log in logs:
        devices.setdefault(log.subject.device, []).append(log)
    sizes = [[min(len(log.observations), of_a_task) for log in its] for its in devices.values()]
    found, generator = [], random.Random(0)
    for its, its_sizes, room in zip(devices.values(), sizes, _shares(list(map(sum, sizes)), trials), strict=True):
        most = max(24, *_shares(its_sizes[:_FEWEST_TASKS], room))
        for log, size in zip(its, its_sizes, strict=True):
            if (kept := min(size, most, room)) >= min(size, 2):
                found.append(cut(log, kept, generator))
                room -= kept
    return found


def regions(logs: Sequence[Log], places: Array, trials: int) -> list[list[int]]:
    """The numbers of the logs, in groups of near shapes that have about so many trials at most."""
    sizes = np.array([len(log.observations) for log in logs])

    def split(numbers: list[int]) -> list[list[int]]:
        if sizes[numbers].sum() <= 1.1 * trials or len(numbers) == 1:
            return [numbers]
        along = places[numbers, places[numbers].std(0).argmax()] if places.shape[1] else np.zeros(len(numbers))
        ordered = [numbers[at] for at in np.argsort(along, kind="stable")]
        ends = sizes[ordered].cumsum()
        half = 1 + int(np.abs(ends[:-1] - ends[-1] / 2).argmin())
        return [*split(ordered[:half]), *split(ordered[half:])]

    return split(list(range(len(logs)))) if logs else []


def nearest_first(places: Array, region: Sequence[int]) -> list[int]:
    distances = np.min([((places - places[member]) ** 2).sum(1) for member in region], axis=0)
    order: list[int] = np.argsort(distances, kind="stable").tolist()
    return order
