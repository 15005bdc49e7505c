"""A cluster in memory, with placement, an autoscaler and workers that sleep. It notes each use of what is not held."""

import itertools
import random
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from farm.records.device import Device, NodeReport
from farm.workers.executors.messages import Start
from farm.workers.executors.placement import declared_share
from farm.workers.executors.survey import CPU, GPU, Ask, Grant, NodeInfo, Survey, Waiter
from farm.workers.executors.worker import WorkerDiedError

_JOB_S, _IDLE_S, _MOST_NODES = 0.005, 0.1, 5


@dataclass(frozen=True)
class Machine:
    cores: int
    gpus: tuple[str, ...] = ()  # their names
    cpu: str = "cpu"


class _Lease:
    def __init__(self, cluster: "SimulatedCluster", ask: Ask, is_rival: bool) -> None:
        self._cluster, self.ask, self.is_rival = cluster, ask, is_rival
        self.granted, self.is_placed, self.grant = Future[Grant](), False, Grant("", None)

    def release(self) -> None:
        with self._cluster.lock:
            self._cluster.leases.remove(self)
            self._cluster.check()
            self._cluster.place()


class _Worker:
    def __init__(self, cluster: "SimulatedCluster", start: Start, node_id: str) -> None:
        self._cluster, self._kind, self.name = cluster, start.target.device_kind, node_id
        self.contexts, self.running = set[str](), dict[Future[Any], tuple[str, int]]()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        call = Future[Any]()
        with self._cluster.lock:
            if self not in self._cluster.workers:
                call.set_exception(WorkerDiedError())
            elif method in ("digest", "measure"):
                is_gpu = method == "measure" and arguments[1].is_gpu
                self.contexts |= {arguments[1].uid} if is_gpu else set()
                self.running[call] = method, 1 if method == "digest" else 0 if is_gpu else arguments[0].threads
                self._cluster.check()
                threading.Timer(_JOB_S, self._end, [call]).start()
            else:
                self.contexts -= set(arguments) if method == "release" else set()
                call.set_result(self._report() if method == "report" else set())
        return call

    def _end(self, call: Future[Any]) -> None:
        with self._cluster.lock:
            if self.running.pop(call, None):
                call.set_result(None)

    def _report(self) -> NodeReport:
        machine = self._cluster.nodes[self.name]
        gpus = [Device("cuda", name, "sm_80", "", 1, {}, index=at, uid=str(at)) for at, name in enumerate(machine.gpus)]
        devices = gpus if self._kind == "cuda" else [Device("cpu", machine.cpu, "", "", 1, {}, machine.cores)]
        report = NodeReport(self.name, machine.cores, "compiler", tuple(devices))
        return declared_share(report, machine.cores, [each.uid for each in gpus])

    def kill(self) -> None:
        with self._cluster.lock:
            self._cluster.workers.pop(self, None)
            while self.running:
                self.running.popitem()[0].set_exception(WorkerDiedError())

    stop = kill


class SimulatedCluster:
    """It begins with `machines`. An autoscaler adds nodes from `groups`, and removes those once they are idle."""

    def __init__(self, machines: list[Machine], groups: list[Machine] | None = None) -> None:
        self.lock, self._groups, self._ids = threading.RLock(), groups or [], map("node{}".format, itertools.count())
        self.nodes = {next(self._ids): machine for machine in machines}
        self.leases, self.workers = list[_Lease](), dict[_Worker, None]()
        self.started, self.violations, self.most_gpus, self.most_cores = list[Machine](), list[str](), 0, 0
        self._used_at: dict[str, float] = {}

    def request(self, ask: Ask, is_rival: bool = False) -> _Lease:
        with self.lock:
            self.leases.append(lease := _Lease(self, ask, is_rival))
            self.place()
        return lease

    def worker(self, start: Start, node_id: str) -> _Worker:
        with self.lock:
            worker = _Worker(self, start, node_id)
            self.workers |= {worker: None} if node_id in self.nodes else {}
        return worker

    def survey(self) -> Survey:
        with self.lock:
            self._scale()
            nodes = {
                node_id: NodeInfo({CPU: its.cores, GPU: len(its.gpus)}, self._free(node_id), next(iter(its.gpus), None))
                for node_id, its in self.nodes.items()
            }
            asks = [each.ask for each in self.leases if each.is_rival and not each.is_placed]
            return Survey(nodes, tuple(Waiter({ask.resource: ask.amount}, 1, True) for ask in asks), bool(self._groups))

    def lose_a_node(self, generator: random.Random) -> None:
        with self.lock:
            for node_id in generator.sample(list(self.nodes), min(len(self.nodes), 1)):
                del self.nodes[node_id]
                for worker in [each for each in self.workers if each.name == node_id]:
                    worker.kill()

    def kill_a_worker(self, generator: random.Random) -> None:
        with self.lock:
            for worker in generator.sample(list(self.workers), min(len(self.workers), 1)):
                worker.kill()

    def place(self) -> None:
        for lease in [each for each in self.leases if not each.is_placed]:
            ask = lease.ask
            for node_id, machine in self.nodes.items():
                if (node_id in ask.nodes) != ask.may_grow and self._fits(ask, machine, self._free(node_id)):
                    taken = {each.grant.gpu for each in self._on(node_id)}
                    gpu = min(set(map(str, range(len(machine.gpus)))) - taken) if ask.resource == GPU else None
                    lease.is_placed, lease.grant = True, Grant(node_id, gpu)
                    lease.granted.set_result(lease.grant)
                    break
        ours = [each.ask for node_id in self.nodes for each in self._on(node_id) if not each.is_rival]
        self.most_gpus = max(self.most_gpus, sum(ask.resource == GPU for ask in ours))
        self.most_cores = max(self.most_cores, sum(ask.amount for ask in ours if ask.resource == CPU))

    def check(self) -> None:
        for node_id in self.nodes:
            ours = [each for each in self._on(node_id) if not each.is_rival]
            workers = [each for each in self.workers if each.name == node_id]
            if stray := {gpu for each in workers for gpu in each.contexts} - {each.grant.gpu for each in ours}:
                self.violations.append(f"{node_id}: a context on {stray}")
            jobs = [job for each in workers for job in each.running.values()]
            cores = max([sum(method == "digest" for method, _ in jobs), *(threads for _, threads in jobs)])
            if cores > sum(each.ask.amount for each in ours if each.ask.resource == CPU):
                self.violations.append(f"{node_id}: {jobs} on too few cores")

    def _on(self, node_id: str) -> list[_Lease]:
        return [each for each in self.leases if each.grant.node_id == node_id]

    def _free(self, node_id: str) -> dict[str, float]:
        free: dict[str, float] = {CPU: self.nodes[node_id].cores, GPU: len(self.nodes[node_id].gpus)}
        for lease in self._on(node_id):
            free[lease.ask.resource] -= lease.ask.amount
        return free

    @staticmethod
    def _fits(ask: Ask, machine: Machine, free: dict[str, float]) -> bool:
        return free[ask.resource] >= ask.amount and ask.accelerator in (None, *machine.gpus)

    def _scale(self) -> None:
        for lease in list(self.leases):
            for machine in self._groups if lease.ask.may_grow else ():
                whole: dict[str, float] = {CPU: machine.cores, GPU: len(machine.gpus)}
                if not lease.is_placed and len(self.nodes) < _MOST_NODES and self._fits(lease.ask, machine, whole):
                    self.nodes[node_id := next(self._ids)] = machine
                    self.started.append(machine)
                    self._used_at[node_id] = time.monotonic()
                    self.place()
        for node_id in self._used_at.keys() & self.nodes.keys():
            if self._on(node_id) or any(each.name == node_id for each in self.workers):
                self._used_at[node_id] = time.monotonic()
            elif time.monotonic() - self._used_at[node_id] > _IDLE_S:
                del self.nodes[node_id]
