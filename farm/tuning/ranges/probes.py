"""The untuned shapes at which a binary is checked: those at which a kernel is likeliest to be wrong."""

import ast
import itertools
import math
from collections.abc import Callable, Collection, Iterable

from farm.records.candidate import Config
from farm.records.decision_tree import Box, Sizes
from farm.records.job import Build
from farm.records.ranges import Sizing
from farm.runtime.sizing import parsed
from farm.spec.ranges import ShapeRange

_MOST_TILES, _MOST_CORNERS, _LARGEST_PRIME = 16, 8, 2**31 - 1
_UNSEEN_TILES = (32, 256)  # they stand for any power of two that the source itself fixes


def _first_prime(numbers: Iterable[int]) -> list[int]:
    primes = (each for each in numbers if each > 1 and all(each % by for by in range(2, math.isqrt(each) + 1)))
    return list(itertools.islice(primes, 1))


def written_tiles(config: Config, sizing: Sizing, build: Build) -> list[int]:
    """What may be a tile's size in a hand-written kernel: a number of its config or its launch, or a product of two."""
    numbers = [*config.values(), *(size for each in build.launches if each.geometry for size in each.geometry.block)]
    nodes = (node for text in sizing.formulas.values() for node in ast.walk(parsed(text).tree))
    numbers += [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, int)]
    sizes = sorted(each for each in numbers if type(each) is int and each > 1)
    products = sorted(a * b for a, b in itertools.combinations(sizes, 2))
    return [*list(dict.fromkeys([*sizes, *products]))[: max(_MOST_TILES, len(set(sizes)))], *_UNSEEN_TILES]


def edge_sizes(low: int, high: int, tiles: Collection[int]) -> list[int]:
    """The ends, 1, small, middling and large primes, and the first whole number of each tile with one less and more."""
    top, middle = min(high, _LARGEST_PRIME), math.isqrt(max(low, 1) * high)
    found = {low, high, 1, *_first_prime(range(top, low, -1))}
    found.update(prime for start in (low, max(low + 1, 7), middle) for prime in _first_prime(range(start, top + 1)))
    for tile, step in itertools.product(tiles, (-1, 0, 1)):
        found.add(max(1, -(-(low - step) // tile)) * tile + step)
    return sorted(size for size in found if low <= size <= high)


def probes(shapes: ShapeRange, part: Box, tiles: Collection[int], serves: Callable[[Sizes], bool]) -> list[Sizes]:
    """Where the binary does not serve such a shape, the nearest that it does takes its place. The cheapest come first.

    Each variable takes each of its edge sizes, though not with each of the others'.
    """
    edges = [edge_sizes(low, high, tiles) for low, high in part.values()]
    count = max(map(len, edges))
    # The variables are out of step, so that no two are always equal, and small ones go with large ones.
    rows = [tuple(its[(at + 2 * axis) % len(its)] for axis, its in enumerate(edges)) for at in range(count)]
    corners = list(itertools.product(*part.values()))
    rows += [*corners[: _MOST_CORNERS - 1], corners[-1]]
    moved = (shapes.near(dict(zip(part, row, strict=True)), part, serves) for row in dict.fromkeys(rows))
    distinct = {tuple(each.values()): each for each in moved if each}
    return [distinct[key] for key in sorted(distinct, key=math.prod)]
