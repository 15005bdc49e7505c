"""Takes the default config's outputs as the expected ones, for a spec with no reference."""

import shutil
from pathlib import Path

import numpy as np

from farm.records.device import Device
from farm.records.job import Build
from farm.records.kernel import Arg, Workload, is_inexact
from farm.records.measurement import CandidateError
from farm.workers.arrays import (
    Bytes,
    dtype_of,
    expected_path,
    input_path,
    map_file,
    shaped,
    unknown_path,
    write_expected,
)
from farm.workers.check import poison
from farm.workers.compare import element_name
from farm.workers.runner import Runner
from farm.workers.sandbox import child
from farm.workers.session import blaming, open_session
from farm.workers.tolerances import scale_tolerances


def record_baseline(
    runner: type[Runner],
    build: Build,
    workload: Workload,
    device: Device,
    data_folder: Path,
    expected_folder: Path,
    usual_folder: Path | None,
    folder: Path,
) -> None:
    """Write a build's outputs as the expected ones, once they have passed what can be checked without any.

    `usual_folder` has its outputs on the usual data, where the workload is another data set. An output that the
    spec gives the `expected` values of keeps those.
    """
    with open_session(runner, device, workload, [build], data_folder, folder) as session:
        kernel = session.load(0, build)
        outputs = [arg for arg in workload.args if arg.is_output]
        first = {name: content.copy() for name, content in session.outputs_of(kernel, second=False).items()}
        second = session.outputs_of(kernel, second=True)
        with blaming(0), child.waiting(0):
            for arg in outputs:
                if (given := expected_path(data_folder, arg)).exists():
                    shutil.copy(given, expected_folder)
                    continue
                settled = np.ones(arg.nbytes, bool)
                if (unknown := kernel.unchecked.get(arg.name)) is not None:
                    unknown.tofile(unknown_path(expected_folder, arg))
                    settled = ~unknown
                if arg in workload.compared and not workload.method.has_verify:  # which may look at only a part of it
                    _reject_unwritten(arg, first[arg.name] * settled, second[arg.name] * settled)
                    _reject_nans(arg, first[arg.name] * settled, workload, data_folder)
                write_expected(workload, arg, shaped(arg, first[arg.name]), expected_folder)
            if usual_folder and not scale_tolerances(workload, expected_folder, usual_folder):
                raise CandidateError("wrong_result", "an output is not finite")


def _reject_unwritten(arg: Arg, first: Bytes, second: Bytes) -> None:
    if not arg.has_data:
        width = poison(arg, False).size
        untouched = (first == poison(arg, False)[0]) & (second == poison(arg, True)[0])
        if (unwritten := untouched.reshape(-1, width).all(axis=1)).any():
            also = f" ({count:,} elements in all were not)" if (count := int(unwritten.sum())) > 1 else ""
            raise CandidateError(
                "wrong_result",
                f"{element_name(arg, int(unwritten.argmax()))} was not written{also}; "
                f'if that is meant, give {arg.name} a `fill` or the role "inout"',
            )


def _reject_nans(arg: Arg, content: Bytes, workload: Workload, data_folder: Path) -> None:
    """Unless the user's own data has some, as uninitialised padding may."""
    if not is_inexact(arg.dtype) or not (nans := np.isnan(content.view(dtype_of(arg.dtype)))).any():
        return
    supplied = (each for each in workload.args if each.is_supplied and is_inexact(each.dtype))
    if not any(np.isnan(shaped(each, map_file(input_path(data_folder, each)))).any() for each in supplied):
        raise CandidateError(
            "wrong_result",
            f"{element_name(arg, int(nans.argmax()))} is NaN; if the inputs are to blame, give them a `range`",
        )
