"""How many threads a multiprocessor's registers hold."""

# It has four register files, each of which holds whole warps and hands out registers in eights.
_FILES, _REGISTERS_IN_A_FILE, _GRANULE = 4, 16384, 8
MAX_THREADS = 1024


def warps_that_fit(registers: int) -> int:
    return _FILES * (_REGISTERS_IN_A_FILE // (32 * -(-max(registers, 1) // _GRANULE) * _GRANULE))


def most_threads(registers: int) -> int:
    """The largest block that can be launched when each thread has so many registers."""
    return min(MAX_THREADS, 32 * warps_that_fit(registers))
