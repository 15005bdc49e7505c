"""The configs of the kernels in `triton_kernels.py`. Each list starts with a modest one, as a user's would."""

import itertools

from farm.records.candidate import Config

_VALUES = {
    "matmul": {"BM": (64, 32, 128, 256), "BN": (64, 32, 128, 256), "BK": (32, 64, 128), "GROUP": (8, 1, 32)},
    "moe": {"BM": (32, 16, 64, 128), "BN": (64, 32, 128, 256), "BK": (32, 64, 128), "GROUP": (8, 1, 32)},
}
_OPTIONS = {"num_warps": (4, 8), "num_stages": (3, 2, 4, 5)}
KERNELS = tuple(_VALUES)


def configs_of(kernel: str, is_small: bool) -> list[Config]:
    """1,152 of them, or two."""
    if is_small:
        return [{"BM": rows, "BN": 16, "BK": 16, "GROUP": 8, "num_warps": 1, "num_stages": 1} for rows in (16, 32)]
    values = _VALUES[kernel] | _OPTIONS
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]
