"""Starts and calls the actor on one Ray node."""

import contextlib
import dataclasses
import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from farm.records.measurement import WorkerError
from farm.workers.executors.cluster.actor import RemoteWorker
from farm.workers.executors.cluster.runtime_env import failure_in
from farm.workers.executors.messages import Start
from farm.workers.executors.placement import declared_share
from farm.workers.executors.worker import WorkerDiedError, WorkerStartError
from farm.workers.version import code_key

_CHUNK_BYTES = 16 << 20
_REPORT_TIMEOUT_S, _INSTALL_S = 300, 1800
_threads = ThreadPoolExecutor(4096)  # one for each call that is under way; they are made as needed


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
        self._is_shipped = bool(packages)
        self._has_data: set[str] = set()
        self._sending = threading.Lock()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        return _threads.submit(self._call, method, *arguments)

    def stop(self) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(self._actor.close.remote(), timeout=2)
        self.kill()

    def kill(self) -> None:
        ray.kill(self._actor)

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            if method == "report":
                calls = [self._actor.report.remote(), self._actor.visible_gpus.remote()]
                report, visible = ray.get(calls, timeout=_REPORT_TIMEOUT_S + _INSTALL_S * self._is_shipped)
                gpu_ids = (visible or list(map(str, range(self._gpus))))[: self._gpus]
                return declared_share(dataclasses.replace(report, name=self.name), self._cores, gpu_ids)
            if method in ("measure", "verify"):
                for workload in arguments[0].workloads:
                    self._send_data(workload.key)
            elif method == "forget":
                self._has_data.discard(arguments[0])
            return ray.get(getattr(self._actor, method).remote(*arguments))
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

    def _send_data(self, key: str) -> None:
        with self._sending:
            if key in self._has_data:
                return
            for path in (self._folder / key).iterdir():
                with path.open("rb") as file:
                    while chunk := file.read(_CHUNK_BYTES):
                        ray.get(self._actor.receive.remote(key, path.name, file.tell() - len(chunk), chunk))
            self._has_data.add(key)
