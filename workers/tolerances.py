"""The tolerances of each data set, and the expected outputs that they go with.

The usual data judges a kernel's precision. The other sets look for gross mistakes, so they allow more: enough for any
order of summing.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from farm.records.data_sets import DATA_SETS, USUAL
from farm.records.kernel import Arg, Method, Workload, is_inexact
from farm.workers.arrays import Array, dtype_of, expected_path, map_file, tolerance_path, unknown_path
from farm.workers.compare import RTOL, Expectation, large_size, widened
from farm.workers.user_check import write_scale
from farm.workers.variation import growth

_LENIENCY, _MOST_LENIENT = 4, 0.05  # a factor on rtol, and how far that may raise it
_MOST_FOR_SUMS = 0.1
_EPSILON = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float64": 2.0**-52, "complex128": 2.0**-52}
_SINGLE_EPSILON = 2.0**-23
_LEAST_NORMAL = {"float16": 2.0**-14, "float64": 2.0**-1022, "complex128": 2.0**-1022}


def _values(folder: Path, arg: Arg) -> Array:
    return map_file(expected_path(folder, arg)).view(dtype_of(arg.dtype))


def _method_for(arg: Arg, workload: Workload) -> Method:
    """Beside floats, an integer output is an index or a count, and a tolerance is not meant for it."""
    if not is_inexact(arg.dtype) and any(is_inexact(other.dtype) for other in workload.compared):
        return dataclasses.replace(workload.method, rtol=None, atol=None)
    return workload.method


def _rtol(arg: Arg, workload: Workload) -> float:
    method = _method_for(arg, workload)
    rtol = RTOL.get(arg.dtype, 0.0) if method.rtol is None else method.rtol
    if workload.data_set == USUAL or not is_inexact(arg.dtype) or not (rtol or method.atol):
        return rtol
    rtol = max(rtol, min(_LENIENCY * rtol, _MOST_LENIENT))
    if not DATA_SETS[workload.data_set].is_lopsided:
        return rtol
    terms = max(math.prod(other.shape or ()) for other in workload.args if other.role != "scratch")
    return max(rtol, min(terms * _EPSILON.get(arg.dtype, _SINGLE_EPSILON) / 8, _MOST_FOR_SUMS))


@functools.lru_cache(maxsize=256)
def _atol(arg: Arg, method: Method, folder: Path) -> float:
    """Working it out may take a sort of the whole output."""
    if (tolerance := tolerance_path(folder, arg)).exists():
        return float(tolerance.read_text())
    return Expectation(arg, map_file(expected_path(folder, arg)), method).atol


def scale_tolerances(workload: Workload, folder: Path, usual_folder: Path) -> bool:
    """Write the `atol` of each output of a data set. False if the set has no finite answer where the usual one has."""
    if workload.method.has_verify:
        return write_scale(workload, folder, usual_folder)
    for arg in workload.compared:
        atol = usual_atol = _atol(arg, _method_for(arg, workload), usual_folder)
        if is_inexact(arg.dtype):
            values, usual = _values(folder, arg), _values(usual_folder, arg)
            settled = np.ones(values.size, bool)
            if (path := unknown_path(folder, arg)).exists():
                settled = ~map_file(path).view(bool)[:: values.itemsize]
            if (settled & ~np.isfinite(values) & np.isfinite(usual)).any():
                return False
            if (rtol := _rtol(arg, workload)) or usual_atol:
                size, usual_size = large_size(values[settled]), large_size(usual)
                if workload.data_set == "small" and size and workload.method.atol is None:
                    atol = min(atol, _MOST_LENIENT * size)
                epsilon = min(_EPSILON.get(arg.dtype, _SINGLE_EPSILON), _SINGLE_EPSILON)
                atol = max(
                    atol,
                    rtol * size,
                    usual_atol * size / usual_size if usual_size else 0,
                    8 * epsilon * usual_size * growth(workload.data_set),  # large terms may cancel to a small output
                    _LEAST_NORMAL.get(arg.dtype, 2.0**-126),  # a kernel may flush subnormals
                )
        tolerance_path(folder, arg).write_text(repr(atol))
    return True


def _slack(arg: Arg, workload: Workload, folder: Path, jittered: Sequence[Path]) -> Array | None:
    """How far each element moves when the inputs move by the tolerance: where terms cancel, or at a step."""
    method = _method_for(arg, workload)
    if not jittered or (is_inexact(arg.dtype) and method.rtol == 0 and not method.atol):
        return None
    expected, slack = widened(_values(folder, arg)), None
    with np.errstate(all="ignore"):
        for other in jittered:
            gap = np.abs(widened(_values(other, arg)) - expected)
            slack = gap if slack is None else np.fmax(slack, gap)
        assert slack is not None
        factor = _rtol(arg, workload) / RTOL[arg.dtype] if is_inexact(arg.dtype) else 1
        return np.asarray(np.nan_to_num(slack, posinf=0) * max(factor, 1))


def expectations(workload: Workload, folder: Path, jittered: Sequence[Path] = ()) -> dict[str, Expectation]:
    """`folder` has the workload's expected outputs, and `jittered` are those of its jittered copies."""

    def of(arg: Arg) -> Expectation:
        unknown = map_file(path).view(bool) if (path := unknown_path(folder, arg)).exists() else None
        method, expected = _method_for(arg, workload), expected_path(folder, arg)
        method = dataclasses.replace(method, rtol=_rtol(arg, workload), atol=_atol(arg, method, folder))
        slack = _slack(arg, workload, folder, jittered)
        return Expectation(arg, map_file(expected), method, unknown, expected, slack)

    return {arg.name: of(arg) for arg in workload.compared}
