"""Runs a stored winner on this machine, if that has its device."""

import contextlib
import dataclasses
import uuid
from typing import Any

from farm.db.queries import Row, threads_of
from farm.records.device import Device
from farm.records.errors import FarmError
from farm.records.job import Build, BuildJob, MeasureJob, Sources
from farm.records.kernel import Arg, Geometry, Launch, Method, Workload
from farm.records.measurement import Measurement, WorkerError
from farm.targets import HOST, TARGETS
from farm.targets.c import toolchain as c_toolchain
from farm.targets.cuda import nvrtc
from farm.workers import host_cpu
from farm.workers.data import DataMaker
from farm.workers.data_source import DataSource
from farm.workers.node import Node
from farm.workers.scratch import Scratch


def peak_job(build: Build, toolchain: str, device: Device, blocks: int, threads: int, iterations: int) -> BuildJob:
    """For the kernel in an INT6 build's source whose operands stay in registers."""
    args = (
        Arg("random", "uint32", shape=(512,), range=(0, 2**32 - 1)),
        Arg("out", "int32", "out", (blocks * threads,)),
        Arg("iterations", "int32", value=iterations),
    )
    sources, geometry = Sources(build.files[nvrtc.SOURCE]), Geometry((blocks, 1, 1), (threads, 1, 1))
    launch = Launch("", "compute_peak", tuple(arg.name for arg in args), geometry)
    return BuildJob("cuda", toolchain, device.arch, device.name, sources, (launch,), {"PEAK": 1}, args, 120)


class SustainedRunner(contextlib.ExitStack):
    """Runs a winner under sustained load on a local device. The reason for each skipped step goes to `notes`."""

    def __init__(self, row: Row, notes: list[str]) -> None:
        super().__init__()
        self._row, self._notes = row, notes
        self._folder = self.enter_context(contextlib.closing(Scratch())).path
        self._node = self.enter_context(contextlib.closing(Node(TARGETS[row["target"]], self._folder)))
        report = self._node.report()
        fitting = sorted(filter(self._fits, report.devices), key=lambda device: device.name != row["device"])
        self._device = fitting[0] if fitting else None
        if self._device is None:
            cause = "; ".join([*(f"it has {device.name}" for device in report.devices), *report.problems])
            notes.append(f"nothing was run, since this machine has no device like {row['device']}: {cause}")

    def _fits(self, device: Device) -> bool:
        if (target := TARGETS[self._row["target"]]) is HOST:
            return not host_cpu.lacking(self._row["arch"]) and device.cores >= threads_of(self._row)
        if target.default_arch:  # its binaries are for an architecture
            return bool(device.arch == self._row["arch"])
        return device.evidence == "measured" and device.name == self._row["device"]

    def run(self, build: Build, passes: int, seconds: float) -> dict[str, Any] | None:
        if self._device is None:
            return None
        measure = self._row["spec"]["measure"]
        workload = Workload(uuid.uuid4().hex, build.args, Method(max(60.0, measure["timeout_s"]), build.threads))
        try:
            with contextlib.closing(DataMaker(self._folder)) as maker:
                maker.make(workload, DataSource({}))
            build = dataclasses.replace(
                build, support=c_toolchain.support_for(build.args) if TARGETS[build.target] is HOST else {}
            )
            result = self._node.sustain(MeasureJob(workload, (build,), None), self._device, passes, seconds)
        except (FarmError, WorkerError) as error:
            result = Measurement("launch_error", error=str(error))
        if isinstance(result, Measurement):
            self._notes.append(f"the run of {build.launches[0].function} failed: {result.status}: {result.error}")
            return None
        return result

    def run_peak(
        self, build: Build, blocks: int, threads: int, iterations: int, passes: int, seconds: float
    ) -> dict[str, Any] | None:
        if self._device is None:
            return None
        peak = self._node.build(peak_job(build, self._row["toolchain"], self._device, blocks, threads, iterations))
        if isinstance(peak, Measurement):
            self._notes.append(f"compute_peak does not build: {peak.error}")
            return None
        return self.run(peak, passes, seconds)
