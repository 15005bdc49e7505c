"""Prepares workloads' data on the coordinator's machine, where the user's reference and its imports are."""

import contextlib
import dataclasses
import shutil
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from farm.records.digest import FileDigests
from farm.records.errors import FarmError, PassingError
from farm.records.kernel import Workload
from farm.records.measurement import WorkerError
from farm.workers import sandboxed
from farm.workers.data_source import DataSource
from farm.workers.sandbox.forkserver import ForkServer
from farm.workers.sandbox.sandbox import ChildError, Sandbox

T = TypeVar("T")

REFERENCE_TIMEOUT_S = 600.0
_LEAST_TIMEOUT_S, _TIMEOUT = 3.0, 10  # with another data set; the second in multiples of the usual one's time


class Made(NamedTuple):
    """The usual data."""

    workload: Workload
    read: FileDigests  # by the reference
    seconds: float


class Varied(NamedTuple):
    """Another data set."""

    workload: Workload
    ranges: str | None  # that would rule it out; None if it cannot be used
    objection: str | None = None  # why the reference has no answer for it


class DataMaker:
    """Writes workloads' inputs and expected outputs to a folder, running the reference in a sandbox."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._server = ForkServer(["farm.workers.sandboxed", "farm.workers.workload"])

    def make(self, workload: Workload, source: DataSource) -> Made:
        """Write the workload's folder. It blocks, and `close` from another thread ends it."""
        began = time.monotonic()
        with contextlib.closing(Sandbox(self._server)) as sandbox:
            arguments = (workload, source, self._folder / workload.key)
            read = self._call(sandbox, sandboxed.write_data, arguments, REFERENCE_TIMEOUT_S)
        return Made(workload, read, time.monotonic() - began)

    def vary(self, usual: Made, wanted: Sequence[tuple[str, int]], source: DataSource) -> list[Varied]:
        """Write a folder for each data set and jitter."""
        found, timeout_s = [], min(max(_LEAST_TIMEOUT_S, _TIMEOUT * usual.seconds), REFERENCE_TIMEOUT_S)
        with contextlib.closing(Sandbox(self._server)) as sandbox:
            for name, jitter in wanted:
                workload = dataclasses.replace(usual.workload, key=uuid.uuid4().hex, data_set=name, jitter=jitter)
                folders = (self._folder / usual.workload.key, self._folder / workload.key)
                try:
                    arguments = (workload, source._replace(supplied={}, expected=None, verify=None), *folders)
                    found.append(Varied(workload, self._call(sandbox, sandboxed.write_data_set, arguments, timeout_s)))
                except FarmError as error:
                    if isinstance(error.__context__, WorkerError):
                        raise
                    found.append(Varied(workload, None, str(error)))
                if found[-1].ranges is None:
                    shutil.rmtree(folders[1], ignore_errors=True)
        return found

    def close(self) -> None:
        self._server.close()

    def _call(self, sandbox: Sandbox, function: Callable[..., T], arguments: Sequence[Any], timeout_s: float) -> T:
        source: DataSource = arguments[1]
        try:
            return sandbox.call(function, *arguments, timeout_s=timeout_s, yielding=True)
        except ChildError as error:
            kind = PassingError if error.killed else FarmError
            theirs = " or ".join(key for key in ("inputs", "reference") if getattr(source, key))
            work = f"{theirs}: it" if theirs else "op: evaluating it" if source.operator else "args: making their data"
            raise kind(f"{work} {error}") from None
        except WorkerError as error:
            raise PassingError(f"args: cannot write their data under {self._folder}: {error}") from None
