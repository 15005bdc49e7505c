"""One machine's worker: it builds on the free cores and measures on the devices, all in sandboxes."""

import collections
import contextlib
import dataclasses
import os
import queue
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from farm.records.device import Device, NodeReport
from farm.records.digest import FileDigests, file_digests
from farm.records.errors import FarmError
from farm.records.job import Build, BuildJob, CheckJob, DigestJob, MeasureJob
from farm.records.kernel import Workload
from farm.records.measurement import CandidateError, Measurement, Status, WorkerError
from farm.workers import locks, sandboxed
from farm.workers.cache import cached_build, keep_build
from farm.workers.sandbox.child import NOBODY
from farm.workers.sandbox.forkserver import ForkServer
from farm.workers.sandbox.sandbox import ChildError, Sandbox
from farm.workers.sandboxed import DeviceFunction
from farm.workers.scratch import Scratch
from farm.workers.target import Target
from ptxopt.file_cache import FileCache

T = TypeVar("T")

_PROBE_TIMEOUT_S = 120.0
# A process that is killed from outside is tried again. One that is killed every time brings it on itself,
# most likely by running out of memory.
_KILLS = 3
_CANCELLED = 4096  # the latest that are remembered, since a job may arrive after its cancellation
_HARMLESS: tuple[Status, ...] = ("wrong_result", "launch_error")  # to a context that is kept between candidates


class _Failed(Exception):
    def __init__(self, owner: int, measurement: Measurement) -> None:
        self.owner, self.measurement = owner, measurement


class Node:
    """Thread-safe: the caller decides how many builds run at once. `WorkerError` means "try again".

    With `emulate`, an architecture such as sm_90, its devices are emulators of that.
    """

    def __init__(
        self,
        target: Target,
        data_folder: Path | None = None,
        environment: Mapping[str, str] | None = None,
        show_output: bool = False,
        emulate: str | None = None,
    ) -> None:
        self._target, self._emulate = target, emulate
        self._scratch = Scratch()
        self._data_folder = data_folder or self._scratch.path
        self._cache = FileCache()
        preload = [
            "farm.workers.sandboxed",
            "farm.workers.record_baseline",
            "farm.workers.measure",
            "farm.workers.verify",
            self._target.toolchain_module,
            target.runner_module_for(emulate),
            *self._target.preload,
        ]
        own = {name: value.format(scratch=self._scratch.path) for name, value in self._target.environment.items()}
        self._server = ForkServer(preload, {**own, **(environment or {}), "TMPDIR": str(self._scratch.path)})
        self._builders: queue.LifoQueue[Sandbox] = queue.LifoQueue()
        self._measurers: dict[tuple[str, bool], Sandbox] = {}
        self._cancelled = collections.deque[int](maxlen=_CANCELLED)
        self._show_output = show_output
        self._name = socket.gethostname()

    def ping(self) -> set[str]:
        """Who keeps it waiting, if anybody does."""
        return locks.awaited_holders()

    def report(self) -> NodeReport:
        problems = []

        def probe(function: Callable[..., T], *arguments: Any) -> T | None:
            sandbox = Sandbox(self._server)
            try:
                return sandbox.call(function, *arguments, timeout_s=_PROBE_TIMEOUT_S)
            except FarmError as error:
                problems.append(str(error))
            except ChildError as error:
                problems.append(f"looking for the toolchain and the devices {error}")
            finally:
                sandbox.discard()
            return None

        devices = tuple(probe(sandboxed.find_devices, self._target, self._emulate) or ())
        toolchain = probe(sandboxed.identify_toolchain, self._target)
        threading.Thread(target=self._cache.prune, daemon=True).start()
        return NodeReport(self._name, len(os.sched_getaffinity(0)), toolchain, devices, tuple(problems))

    def build(self, job: BuildJob) -> Build | Measurement:
        """The build, or the failure that stands in for its measurement."""
        if cached := cached_build(self._cache, job):
            return cached
        try:
            sandbox = self._builders.get_nowait()
        except queue.Empty:
            sandbox = Sandbox(self._server)
        try:
            built = self._call(sandbox, sandboxed.build, self._target, job, timeout_s=job.timeout_s, yielding=True)
        except ChildError as error:
            status: Status = "timeout" if error.status == "timeout" else "compile_error"
            conditions = {"node": self._name, "build_timeout_s": job.timeout_s}
            return Measurement(status, error=f"the compiler {error}", conditions=conditions)
        finally:
            self._builders.put(sandbox)
        if isinstance(built, Measurement):
            limit = {"build_timeout_s": job.timeout_s} if built.status == "timeout" else {}
            return dataclasses.replace(built, conditions={**built.conditions, "node": self._name, **limit})
        keep_build(self._cache, job, built)
        return built

    def measure(self, job: MeasureJob, device: Device) -> list[Measurement]:
        """One measurement for each build. A build that fails is taken out, and the others start again."""
        sandbox = self._sandbox(device, self._show_output)
        data = self._data_folder / job.workload.key
        results: dict[int, Measurement] = {}
        with locks.device_lock(device.uid):
            began = time.monotonic()
            try:
                expected = self._expected_folder(self._sandbox(device, show_output=False), job, device, job.workload)
            except _Failed as failed:
                if job.baseline not in job.builds:
                    raise WorkerError(f"the default, which is the reference, {failed.measurement.error}") from None
                return [self._placed(failed.measurement, job, device, began) for _ in job.builds]
            while left := [index for index in range(len(job.builds)) if index not in results]:
                rest = dataclasses.replace(job, builds=tuple(job.builds[index] for index in left), baseline=None)
                try:
                    measured = self._run(sandbox, job, device, "measure", rest, device, data, expected)
                    results.update(zip(left, measured, strict=True))
                except _Failed as failed:
                    results[left[failed.owner]] = failed.measurement
        return [self._placed(results[index], job, device, began) for index in range(len(job.builds))]

    def verify(self, job: CheckJob, device: Device) -> dict[str, Measurement]:
        """By data set. Where the default has no output to compare with, `conditions` has `no_reference`."""
        sandbox = self._sandbox(device, show_output=False)
        expected: dict[str, Path] = {}
        results: dict[str, Measurement] = {}
        with locks.device_lock(device.uid):
            for check in job.checks:
                for workload in (check.workload, *check.jittered):
                    try:
                        expected[workload.key] = self._expected_folder(sandbox, job, device, workload)
                    except _Failed as failed:
                        if workload is check.workload:
                            conditions = {"no_reference": True}
                            results[check.data_set] = dataclasses.replace(failed.measurement, conditions=conditions)
                            break
            while left := tuple(check for check in job.checks if check.data_set not in results):
                arguments = (dataclasses.replace(job, checks=left), device, self._data_folder, expected)
                try:
                    found = self._run(sandbox, job, device, "verify", *arguments)
                except _Failed as failed:
                    results[left[failed.owner].data_set] = failed.measurement
                    if left[failed.owner].is_decisive:
                        break
                else:
                    results.update(zip((check.data_set for check in left), found, strict=False))
                    break
        return results

    def cancel(self, serial: int) -> None:
        """Have a `measure` or a `verify` let go of its device, and fail."""
        self._cancelled.append(serial)

    def record(self, job: MeasureJob, device: Device) -> Path | Measurement:
        """The folder with the outputs of the job's baseline, or its failure."""
        with locks.device_lock(device.uid):
            try:
                return self._expected_folder(self._sandbox(device, self._show_output), job, device, job.workload)
            except _Failed as failed:
                return failed.measurement

    def digest(self, job: DigestJob) -> FileDigests:
        return file_digests(job.paths)

    def sustain(self, job: MeasureJob, device: Device, passes: int, seconds: float) -> dict[str, Any] | Measurement:
        """Keep the device busy with the job's one build. Returns the record of that, or the build's failure."""
        sandbox = self._sandbox(device, self._show_output)
        with locks.device_lock(device.uid):
            try:
                data = self._data_folder / job.workload.key
                return dict(self._run(sandbox, job, device, "sustain", job, device, data, passes, seconds))
            except _Failed as failed:
                return failed.measurement

    def receive(self, workload_key: str, name: str, offset: int, chunk: bytes) -> None:
        """Take part of a file of a workload's data."""
        path = self._data_folder / workload_key / name
        path.parent.mkdir(exist_ok=True)
        with path.open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(chunk)

    def forget(self, workload_key: str) -> None:
        for folder in self._scratch.path.glob(f"{workload_key}*"):
            shutil.rmtree(folder, ignore_errors=True)

    def release(self, only: str | None = None) -> None:
        """End the processes that hold the devices' memory, or that of one `uid`. The next job starts another."""
        for (uid, _), sandbox in list(self._measurers.items()):
            if only in (None, uid):
                with locks.device_lock(uid):
                    sandbox.discard()

    def close(self) -> None:
        self._server.close()
        while not self._builders.empty():
            self._builders.get().discard()
        for sandbox in self._measurers.values():
            sandbox.discard()
        self._scratch.close()

    def _sandbox(self, device: Device, show_output: bool) -> Sandbox:
        return self._measurers.setdefault((device.uid, show_output), Sandbox(self._server, show_output))

    def _placed(self, measurement: Measurement, job: MeasureJob, device: Device, began: float) -> Measurement:
        place = {"node": self._name, "device": device.uid, "timeout_s": job.workload.method.timeout_s}
        place["held_s"] = round((time.monotonic() - began) / len(job.builds), 6)
        return dataclasses.replace(measurement, conditions={**measurement.conditions, **place})

    def _expected_folder(
        self, sandbox: Sandbox, job: MeasureJob | CheckJob, device: Device, workload: Workload
    ) -> Path:
        data = self._data_folder / workload.key
        if job.baseline is None:
            return data
        expected = self._scratch.path / f"{workload.key}.{job.baseline.code}.{device.index}"
        if not expected.exists():
            is_usual = workload.key == job.workload.key
            usual = None if is_usual else self._expected_folder(sandbox, job, device, job.workload)
            with self._temporary_folder() as partial:
                arguments = (job.baseline, workload, device, data, partial, usual)
                self._run(sandbox, job, device, "record_baseline", *arguments)
                partial.rename(expected)
        return expected

    def _run(
        self, sandbox: Sandbox, job: MeasureJob | CheckJob, device: Device, function: DeviceFunction, *arguments: Any
    ) -> Any:
        """Call a function that runs candidates. Raise `_Failed` for the one that is to blame."""
        try:
            options: dict[str, Any] = {"timeout_s": job.workload.method.timeout_s, "yielding": device.is_simulated}
            options["is_cancelled"] = lambda: job.serial in self._cancelled
            call = (sandboxed.on_device, function, self._target, self._emulate)
            return self._call(sandbox, *call, *arguments, harmless=_HARMLESS, **options)
        except CandidateError as error:
            failed = _Failed(error.owner, error.measurement())
        except ChildError as error:
            if error.owner == NOBODY:
                raise WorkerError(f"the runner {error}") from None
            failed = _Failed(error.owner, Measurement(error.status, error=str(error)))
        finally:
            if not self._target.can("reuse_sandbox") or device.kind == "cpu":
                sandbox.discard()
        # A GPU that falls off the bus in the middle of a kernel looks like a crash or a hang of that kernel.
        if device.is_gpu and failed.measurement.status not in _HARMLESS:
            try:
                sandbox.call(sandboxed.require_health, self._target, device, timeout_s=_PROBE_TIMEOUT_S)
            except (ChildError, FarmError) as error:
                raise WorkerError(f"the GPU failed: {error}") from None
        raise failed

    def _call(self, sandbox: Sandbox, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Call `function(*arguments, folder)` with an empty folder."""
        kills = 0
        while True:
            try:
                with self._temporary_folder() as folder:
                    return sandbox.call(function, *arguments, folder, **options)
            except ChildError as error:
                kills += 1
                if not error.killed or kills == _KILLS:
                    raise

    @contextlib.contextmanager
    def _temporary_folder(self) -> Iterator[Path]:
        folder = Path(tempfile.mkdtemp(dir=self._scratch.path))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
