"""The tensor compiler. State what to compute, and it derives the schedules that the farm searches.

The names in `__all__` are its whole Python interface; docs/operators.md describes them.
"""

from kernelgen.compute.external import external
from kernelgen.compute.functions import (
    abs,
    all,
    any,
    cast,
    erf,
    exp,
    log,
    max,
    maximum,
    min,
    minimum,
    sqrt,
    sum,
    tanh,
    where,
)
from kernelgen.compute.tensor import Tensor, compute, placeholder, reduce_axis

__all__ = [
    "Tensor",
    "abs",
    "all",
    "any",
    "cast",
    "compute",
    "erf",
    "exp",
    "external",
    "log",
    "max",
    "maximum",
    "min",
    "minimum",
    "placeholder",
    "reduce_axis",
    "sqrt",
    "sum",
    "tanh",
    "where",
]
