"""What the packing, the definition and the kernel agree on."""

from kernelgen.errors import DefinitionError

LEAST, MOST = -32, 31
TILE_ROWS, TILE_DEPTH = 16, 128
_CHUNKS = [first + 4 * second for second in range(4) for first in range(second)]
VALID_PLACES = tuple(low + 16 * high for high in _CHUNKS for low in _CHUNKS)  # as bytes


def passes_of_places(pattern: str) -> int:
    """A tile is two passes of 64 columns. In pairs, those are its even and its odd columns, with the same places."""
    if pattern not in ("2:4", "4:8"):
        raise DefinitionError(f'the pattern is "2:4" or "4:8", not {pattern!r}')
    return 2 if pattern == "2:4" else 1
