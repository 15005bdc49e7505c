"""The data sets that a winner must pass. Each is made to expose a usual mistake."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

USUAL = "usual"  # the one that the search checks and times every candidate on

JITTERS = 4  # copies of a data set that are slightly moved: in two random directions, each taken both ways

Guard = Literal["usual", "high", "low", "zero"]
Fence = Literal["before", "after"]


@dataclass(frozen=True)
class DataSet:
    """One choice of input values that a winner must pass."""

    description: str
    varies: Literal["all", "floats", "integers", "inputs"] | None = None  # None: it has the usual data
    guard: Guard = "usual"  # what the guard zones of the inputs hold
    fence: Fence | None = None  # the side of each buffer on which any access faults
    is_lopsided: bool = False  # whether sums over it may grow with every term, and so round worse
    is_spare: bool = False  # tried only if an output is all zeros on the others

    @property
    def is_required(self) -> bool:
        """Whether a candidate that fails it is wrong even if no other passes it."""
        return self.varies is None and self.fence is None


# In the order of the calls.
DATA_SETS: Mapping[str, DataSet] = {
    "fresh": DataSet("fresh random values in the same loaded binary", "all"),
    USUAL: DataSet("the usual data, after a call on other data"),
    "guard_high": DataSet("the usual data with huge values around the inputs", guard="high"),
    "guard_low": DataSet("the usual data with very low values around the inputs", guard="low"),
    "guard_zero": DataSet("the usual data with zeros around the inputs", guard="zero"),
    "moderate": DataSet("moderately large floats", "floats"),
    "large": DataSet("large floats", "floats"),
    "small": DataSet("small floats", "floats"),
    "negative": DataSet("all negative floats", "floats", is_lopsided=True),
    "large_negative": DataSet("large negative floats", "floats", is_lopsided=True),
    "positive": DataSet("all positive floats", "floats", is_lopsided=True),
    "large_positive": DataSet("large positive floats", "floats", is_lopsided=True),
    "zero": DataSet("floats that are all zero", "floats", is_lopsided=True),
    "sparse": DataSet("floats of which half are zero", "floats"),
    "first": DataSet("floats with the greatest first and the least last", "floats"),
    "last": DataSet("floats with the least first and the greatest last", "floats"),
    "huge": DataSet("huge floats", "floats", is_spare=True),
    "int_whole": DataSet("integers over their whole range", "integers"),
    "int_moderate": DataSet("integers of up to 16 bits", "integers"),
    "int_high": DataSet("integers near the top of their range", "integers", is_lopsided=True),
    "int_low": DataSet("integers near the bottom of their range", "integers", is_lopsided=True),
    "int_zero": DataSet("integers that are all zero", "integers", is_lopsided=True),
    "int_first": DataSet("integers with the greatest first and the least last", "integers"),
    "int_last": DataSet("integers with the least first and the greatest last", "integers"),
    **{f"inputs_{number}": DataSet("another draw of the `inputs` function", "inputs") for number in range(1, 5)},
    "fence_after": DataSet("the usual data with no memory after each buffer", fence="after"),
    "fence_before": DataSet("the usual data with no memory before each buffer", fence="before"),
}


@dataclass(frozen=True)
class Coverage:
    """What a winner was checked on."""

    passed: tuple[str, ...]
    set_aside: Mapping[str, str]  # the reason, by a data set's name
