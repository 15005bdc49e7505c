"""Compares a call's outputs with the expected ones by the spec's `verify` function."""

import functools
import math
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from farm.records.errors import FarmError
from farm.records.kernel import Workload, is_inexact
from farm.records.measurement import CandidateError, WorkerError
from farm.records.user_function import UserFunction
from farm.workers.arrays import Array, Bytes, expected_path, shaped
from farm.workers.compare import widened
from farm.workers.user_code import place_of, unpickled

FUNCTION_FILE = "verify.pickle"  # in a workload's folder, so that it travels to a node with the data
_SCALE_FILE = "verify.scale"


def _expected(workload: Workload, folder: Path) -> dict[str, Array]:
    return {arg.name: pickle.loads(expected_path(folder, arg).read_bytes()) for arg in workload.args if arg.is_output}


def _is_float(values: Array) -> bool:
    return is_inexact(values.dtype.name)


def _largest(values: Array) -> float:
    return float(np.abs(widened(values[np.isfinite(values)])).max(initial=0))


def write_scale(workload: Workload, folder: Path, usual_folder: Path) -> bool:
    """Write by what factor a data set's outputs shrink to the usual ones' size. False if they are not finite."""
    usual, ratios = _expected(workload, usual_folder), [1.0]
    for name, values in _expected(workload, folder).items():
        if _is_float(values):
            if np.isfinite(usual[name]).all() and not np.isfinite(values).all():
                return False
            if (size := _largest(values)) and (usual_size := _largest(usual[name])):
                ratios.append(usual_size / size)
    (folder / _SCALE_FILE).write_text(repr(2.0 ** math.floor(math.log2(min(ratios)))))
    return True


@functools.lru_cache(maxsize=64)
def _function(path: Path) -> tuple[UserFunction, Callable[..., Any]]:
    described = pickle.loads(path.read_bytes())
    try:
        return described, unpickled(described)
    except Exception as error:
        raise WorkerError(f"verify: this node cannot load it: {type(error).__name__}: {error}") from None


class UserCheck:
    """The spec's `verify` function, with one data set's expected outputs."""

    def __init__(self, workload: Workload, data_folder: Path, expected_folder: Path) -> None:
        self._described, self._function = _function((data_folder / FUNCTION_FILE).resolve())
        self._args, self._expected = workload.args, _expected(workload, expected_folder)
        self._scale = float(path.read_text()) if (path := expected_folder / _SCALE_FILE).exists() else 1.0

    def require_agreement(self, outputs: Mapping[str, Bytes]) -> None:
        """The function's tolerance was chosen for the usual data. So larger outputs get a second try at that size."""
        got = {arg.name: shaped(arg, outputs[arg.name]) for arg in self._args if arg.is_output}
        if (objection := self._objection(got, 1)) and (self._scale == 1 or self._objection(got, self._scale)):
            raise CandidateError("wrong_result", objection)

    def require_sense(self) -> None:
        """Raises `FarmError` if it rejects the expected outputs themselves, where those could be a kernel's."""
        outputs = [arg for arg in self._args if arg.is_output]
        is_alike = all(self._expected[arg.name].shape == arg.shape for arg in outputs)
        if is_alike and (objection := self._objection(self._expected, 1)):
            raise FarmError(f"{objection}, even when it is given the expected outputs twice")

    def _objection(self, got: Mapping[str, Array], scale: float) -> str | None:
        def copies(arrays: Mapping[str, Array]) -> dict[str, Array]:
            scaled = ((name, each * scale if _is_float(each) else each) for name, each in arrays.items())
            return {name: np.array(each, arrays[name].dtype) for name, each in scaled}

        try:
            with np.errstate(all="ignore"):
                agree = self._function(copies(got), copies(self._expected))
            if agree is None:
                return f"verify: {self._described.name} returns None, and must return whether the outputs agree"
            return None if np.all(agree) else f"verify: {self._described.name} finds that the outputs disagree"
        except (Exception, SystemExit) as error:  # a wrong output may well be an index out of range
            return f"verify: {place_of(error, self._described.path)}: {type(error).__name__}: {str(error).strip()}"
