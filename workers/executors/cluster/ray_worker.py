"""Starts and calls the actor on one Ray node."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from farm.records.device import Device, NodeReport
from farm.records.job import CheckJob, MeasureJob
from farm.records.measurement import WorkerError
from farm.workers.executors.calls import THREADS
from farm.workers.executors.cluster.actor import RemoteWorker
from farm.workers.executors.cluster.exchange import Exchange
from farm.workers.executors.cluster.runtime_env import failure_in
from farm.workers.executors.messages import Start
from farm.workers.executors.placement import declared_share
from farm.workers.executors.worker import WorkerDiedError, WorkerStartError
from farm.workers.version import code_key

_CHUNK_BYTES = 16 << 20
_REPORT_TIMEOUT_S, _INSTALL_S = 300, 1800
_threads = ThreadPoolExecutor(THREADS)


class RayWorker:
    """The dispatcher's handle on one node's actor. With `packages`, Ray installs those for it."""

    def __init__(self, start: Start, node: Mapping[str, Any], packages: list[str] | None) -> None:
        self.name, self._folder = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})", start.folder
        self._cores, self._gpus = (int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU"))
        self._actor: Any = RemoteWorker.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
            max_concurrency=2 * self._cores + self._gpus + 4,  # the four are for pings and transfers
            runtime_env={"pip": packages, "config": {"setup_timeout_seconds": _INSTALL_S}} if packages else None,
        ).remote(start.target, start.emulate, code_key())
        self._is_shipped, self._exchange = bool(packages), Exchange(self._actor, _threads)
        self._has_data: set[str] = set()
        self._sending = threading.Lock()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        if method == "report":
            return _threads.submit(self._report)
        if method in ("measure", "verify") and not all(each.key in self._has_data for each in arguments[0].workloads):
            return _threads.submit(self._call_with_data, method, *arguments)
        if method == "forget":
            self._has_data.discard(arguments[0])
        return self._exchange.call(method, *arguments)

    def stop(self) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(self._actor.close.remote(), timeout=2)
        self.kill()

    def kill(self) -> None:
        ray.kill(self._actor)

    def _report(self) -> NodeReport:
        try:
            calls = [self._actor.report.remote(), self._actor.visible_gpus.remote()]
            report, visible = ray.get(calls, timeout=_REPORT_TIMEOUT_S + _INSTALL_S * self._is_shipped)
        except ray.exceptions.RayActorError as error:
            if not error.actor_init_failed:
                raise WorkerDiedError from None
            cause = str(error).strip().splitlines()[-1].removeprefix("farm.records.errors.FarmError: ")
            remedy = "install the same kernelfarm on every node, or give --runtime-env"
            raise WorkerStartError(cause if self._is_shipped else f"{cause}; {remedy}") from None
        except ray.exceptions.RuntimeEnvSetupError as error:
            raise WorkerStartError(f"its runtime environment was not installed: {failure_in(str(error))}") from None
        except ray.exceptions.RayTaskError as error:
            raise WorkerError(str(error.cause) or type(error.cause).__name__) from None
        gpu_ids = (visible or list(map(str, range(self._gpus))))[: self._gpus]
        return declared_share(dataclasses.replace(report, name=self.name), self._cores, gpu_ids)

    def _call_with_data(self, method: str, job: MeasureJob | CheckJob, device: Device) -> Any:
        with self._sending:
            self._send_data(keys := {each.key for each in job.workloads} - self._has_data)
            self._has_data |= keys
        return self._exchange.call(method, job, device).result()

    def _send_data(self, keys: Iterable[str]) -> None:
        """Small files travel together. A full chunk has arrived before the next is sent."""
        unanswered, size = list[Future[None]](), 0
        for path in [each for key in keys for each in (self._folder / key).iterdir()]:
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    place = path.parent.name, path.name, file.tell() - len(chunk)
                    unanswered.append(self._exchange.call("receive", *place, chunk))
                    size += len(chunk)
                    while size >= _CHUNK_BYTES and unanswered:
                        unanswered.pop().result()
                    size *= bool(unanswered)
        for call in unanswered:
            call.result()
