"""Arithmetic on the known low bits of an integer, which prove an address's alignment."""

LowBits = tuple[int, int]  # how many are known, and their value
NOTHING_KNOWN: LowBits = (0, 0)
MAX_KNOWN = 16  # enough for any alignment, and no wider than any register that an address is made in


def trailing_zeros(bits: LowBits) -> int:
    return (bits[1] & -bits[1]).bit_length() - 1 if bits[1] else bits[0]


def known(count: int, value: int) -> LowBits:
    count = min(count, MAX_KNOWN)
    return count, value & ((1 << count) - 1)


def add(a: LowBits, b: LowBits) -> LowBits:
    return known(min(a[0], b[0]), a[1] + b[1])


def multiply(a: LowBits, b: LowBits) -> LowBits:
    return known(min(a[0] + trailing_zeros(b), b[0] + trailing_zeros(a)), a[1] * b[1])
