"""Where a workload's inputs and expected outputs come from."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from farm.records.candidate import Shape
from farm.records.user_function import UserFunction

if TYPE_CHECKING:
    from farm.workers.arrays import Array


class DataSource(NamedTuple):
    """The user's data and reference. An input that is not `supplied` comes from `inputs`, is filled, or is random."""

    supplied: "Mapping[str, Array | Path]"
    reference: UserFunction | None = None
    operator: str | None = None  # a generated kernel's, as JSON; it is the reference if there is no other
    inputs: UserFunction | None = None
    verify: UserFunction | None = None
    shape: Shape | None = None  # for `inputs`
    expected: "Mapping[str, Array] | None" = None  # outputs of the usual data, which the user knows
