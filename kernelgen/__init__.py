"""The tensor compiler. State what to compute, and it derives the schedules that the farm searches.

The names in `__all__` are its whole Python interface; docs/operators.md describes them.
"""

from kernelgen.compute.external import external
from kernelgen.compute.functions import (
    abs,
    all,
    any,
    cast,
    ceil,
    cos,
    erf,
    exp,
    floor,
    log,
    max,
    maximum,
    min,
    minimum,
    pow,
    round,
    sin,
    sqrt,
    sum,
    tanh,
    trunc,
    where,
)
from kernelgen.compute.scans import cumsum, scan, top_k
from kernelgen.compute.tensor import Tensor, compute, placeholder, reduce_axis

__all__ = [
    "Tensor",
    "abs",
    "all",
    "any",
    "cast",
    "ceil",
    "compute",
    "cos",
    "cumsum",
    "erf",
    "exp",
    "external",
    "floor",
    "log",
    "max",
    "maximum",
    "min",
    "minimum",
    "placeholder",
    "pow",
    "reduce_axis",
    "round",
    "scan",
    "sin",
    "sqrt",
    "sum",
    "tanh",
    "top_k",
    "trunc",
    "where",
]
