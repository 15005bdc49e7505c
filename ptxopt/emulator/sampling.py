"""Which blocks of a large launch are run. They are numbered with x fastest."""

import itertools
import math
import random
from collections.abc import Container

Extent = tuple[int, int, int]


def _number(grid: Extent, x: int, y: int, z: int) -> int:
    return x + grid[0] * (y + grid[1] * z)


def sampled_blocks(grid: Extent) -> list[int]:
    """The first and the last, the other corners, the middle of each edge and face, and the centre."""
    axes = [sorted({0, length // 2, length - 1}) for length in grid]
    return sorted(_number(grid, *place) for place in itertools.product(*axes))


def weight(number: int, grid: Extent) -> int:
    """How many blocks a sampled one stands for: along each axis, an end for itself and the middle for the rest."""
    place = (number % grid[0], number // grid[0] % grid[1], number // grid[0] // grid[1])
    return math.prod(1 if at in (0, length - 1) else length - 2 for at, length in zip(place, grid, strict=True))


def neighbours(grid: Extent) -> list[int]:
    """The block before the centre along each axis, unless that is sampled."""
    centre = _number(grid, *(length // 2 for length in grid))
    return [centre - math.prod(grid[:axis]) for axis in range(3) if grid[axis] > 3]


def scattered(grid: Extent, done: Container[int]) -> list[int]:
    """So many that, if each block has a partner, they fail to hold a pair once in e ** 8 draws."""
    total = math.prod(grid)
    drawn = random.Random(0).sample(range(total), min(total, 4 * math.isqrt(total) + 4))
    return [number for number in drawn if number not in done]
