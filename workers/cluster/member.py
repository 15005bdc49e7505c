"""The driver's view of one node. Its methods that call the node block, and run on the dispatcher's threads."""

import threading
import time
from collections.abc import Mapping
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from records.device import Device, NodeReport
from records.job import Build, BuildJob, MeasureJob
from records.measurement import Measurement
from workers.cluster.actor import RemoteWorker
from workers.cluster.messages import Start
from workers.version import code_key

_CHUNK_BYTES = 16 << 20
_REPORT_TIMEOUT_S = 300
_REST_S = 5.0
_EMBEDDED_THREADS = 16  # beyond one for each core: devices, pings and transfers


class Member:
    def __init__(self, start: Start, node: Mapping[str, Any], machine_cores: int) -> None:
        self.node_id: str = node["NodeID"]
        self.name = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
        self._start, self._embedded = start, start.address is None
        # On a cluster, a node gives what it has declared to Ray: a head with `--num-cpus 0` gives no core.
        self._cores = machine_cores if self._embedded else int(node["Resources"].get("CPU", 0))
        self._gpus = _EMBEDDED_THREADS if self._embedded else int(node["Resources"].get("GPU", 0))
        self._actor: Any = RemoteWorker.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(self.node_id, soft=False),
            max_concurrency=2 * self._cores + self._gpus + 4,
        ).remote(
            start.target,
            start.emulate,
            code_key(),
            start.folder if self._embedded else None,
            {"HOME": start.home} if self._embedded else {},
        )
        self.report: NodeReport | None = None
        self.free_slots = 0
        self.free_devices: list[Device] = []
        self.heard_at = time.monotonic()
        self._rests_until = 0.0
        self._has_data: set[str] = set()
        self._sending = threading.Lock()

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self._rests_until

    def rest(self) -> None:
        """It has failed at a job. For a while it gets only those that no other node can take."""
        self._rests_until = time.monotonic() + _REST_S

    def fetch_report(self) -> NodeReport:
        full: NodeReport = ray.get(self._actor.report.remote(), timeout=_REPORT_TIMEOUT_S)
        on_gpus = any(device.kind == "cuda" for device in full.devices)
        devices = full.devices[: self._gpus if on_gpus else self._cores]
        problems = full.problems
        if full.devices and not devices:
            problems += (f"it declares no {'GPU' if on_gpus else 'CPU'} to Ray",)
        return NodeReport(self.name, min(self._cores, full.cores), full.toolchain, devices, problems)

    def build(self, job: BuildJob) -> Build | Measurement:
        return ray.get(self._actor.build.remote(job))  # type: ignore[no-any-return]

    def measure(self, job: MeasureJob, device: Device) -> list[Measurement]:
        if not self._embedded:
            self._send_data(job.workload.key)
        return ray.get(self._actor.measure.remote(job, device))  # type: ignore[no-any-return]

    def ping(self) -> None:
        ray.get(self._actor.ping.remote())
        self.heard_at = time.monotonic()

    def forget(self, workload_key: str) -> None:
        self._has_data.discard(workload_key)
        self._actor.forget.remote(workload_key)

    def close(self) -> Any:
        """Ask the node to clean up, and return a reference to wait on."""
        return self._actor.close.remote()

    def kill(self) -> None:
        ray.kill(self._actor)

    def _send_data(self, key: str) -> None:
        with self._sending:
            if key in self._has_data:
                return
            for path in (self._start.folder / key).iterdir():
                with path.open("rb") as file:
                    while chunk := file.read(_CHUNK_BYTES):
                        ray.get(self._actor.receive.remote(key, path.name, file.tell() - len(chunk), chunk))
            self._has_data.add(key)
