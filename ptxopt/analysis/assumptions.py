"""What a proof may take for granted of a kernel's arguments and its launch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Assumptions:
    """What the caller guarantees of a kernel's pointers and block size."""

    aligned: int = 1  # every pointer argument is a multiple of this many bytes
    no_alias: bool = False  # no two pointer arguments reach the same bytes
    pointers: frozenset[int] | None = None  # which parameters are pointers; None: those that are used as such
    threads: int | None = None  # in a block; None: what the kernel's directives say, if anything
