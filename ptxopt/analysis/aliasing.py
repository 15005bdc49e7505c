"""Whether two accesses of one basic block can touch the same byte."""

from dataclasses import dataclass

from ptxopt.analysis.effects import Reach
from ptxopt.analysis.known_bits import LowBits, trailing_zeros

# Where a pointer may come from: parameters by their number, variables by their name, or anywhere.
Origins = frozenset[int | str]
ANYWHERE = "any pointer"


@dataclass(frozen=True, slots=True)
class Access:
    """A load or store at the address `base + offset`. Bases can be compared only within a basic block."""

    reach: Reach
    base: tuple[tuple[int, int], ...]
    offset: int
    low_bits: LowBits
    origins: Origins

    @property
    def alignment(self) -> int:
        """The largest power of two that is proved to divide the address."""
        return 1 << trailing_zeros(self.low_bits)


def may_alias(a: Access, b: Access, no_alias: bool) -> bool:
    if a.reach.space != b.reach.space:
        if a.reach.space is not None and b.reach.space is not None:
            return False
    elif a.base == b.base:
        # Modulo 2^32, since an address in shared or local memory may have only that many bits.
        apart = (b.offset - a.offset) % 2**32
        return apart < a.reach.nbytes or 2**32 - apart < b.reach.nbytes
    if ANYWHERE in a.origins or ANYWHERE in b.origins or not a.origins.isdisjoint(b.origins):
        return True
    if a.reach.space not in ("global", None) or b.reach.space not in ("global", None):
        return True  # all dynamic shared arrays are one
    return not no_alias


def conflict(a: Access, b: Access, no_alias: bool) -> bool:
    """Whether their order can matter."""
    return (a.reach.stores or b.reach.stores) and may_alias(a, b, no_alias)
