"""A cluster whose nodes Ray's autoscaler starts and ends, and which lose them as a cloud's spot instances do."""

import random
import re
import signal
import time
from collections.abc import Iterator

import psutil

from tests.support.cluster import autoscaler
from tests.support.cluster.faults import START, Cluster, Faults, processes_of
from tests.support.cluster.hosts import HOME

NODES = 3
_SCALE_DOWN_S = 60.0  # a node that is still there after so long has been kept from going


class SpotCluster(Cluster):
    """The head has no cores, and the other nodes are processes on its host."""

    NAMES = ("head",)

    def start_head(self) -> None:
        autoscaler.write_config(self.head.path(f"{HOME}/cluster.json"), {"spot": ({"CPU": 1}, NODES)}, idle_s=2)
        options = "--num-cpus 0 --head --include-dashboard false --autoscaling-config cluster.json"
        self.head.run(f"{START} {options}", 0, **autoscaler.environment())

    def faults(self, generator: random.Random) -> "SpotFaults":
        return SpotFaults(self, generator)


class SpotFaults(Faults):
    def _raylets(self) -> list[psutil.Process]:
        head = processes_of(self._cluster.hosts, f"--node_id={autoscaler.HEAD_ID}")
        return [each for each in processes_of(self._cluster.hosts, "raylet/raylet") if each not in head]

    def _at_work(self) -> list[psutil.Process]:
        """The raylet of one node that has a worker."""
        raylets = self._raylets()
        parents = [worker.parent() for worker in self._one("ray::FarmWorker")]
        return [each for each in raylets if each in parents]

    def killed_node(self) -> Iterator[int]:
        return self._kill(self._at_work())

    def preempted_node(self) -> Iterator[int]:
        """With notice: Ray drains it, and then it goes."""
        for raylet in (raylets := self._at_work()):
            (node_id,) = set(re.findall(r"--node_id=(\w+)", " ".join(raylet.cmdline())))
            reason = "--reason DRAIN_NODE_REASON_PREEMPTION --reason-message spot --deadline-remaining-seconds 3"
            self._cluster.head.run(
                f"ray drain-node --address {self._cluster.head.address}:6379 --node-id {node_id} {reason}"
            )
        yield len(raylets)
        yield from self._kill(raylets)

    def scaled_to_zero(self) -> Iterator[int]:
        """The coordinator sends no jobs until the autoscaler has ended every node."""
        raylets, deadline = self._raylets(), time.monotonic() + _SCALE_DOWN_S
        pause = self._freeze(processes_of(self._cluster.hosts, "bin/farm sweep"))
        next(pause)
        while self._raylets():
            if time.monotonic() > deadline:
                raise RuntimeError("the autoscaler could not end the nodes of a sweep that had no jobs")
            time.sleep(0.5)
        next(pause, None)
        assert self._cluster.sweep is not None
        self._cluster.sweep.send_signal(signal.SIGCONT)  # nsenter stops when its child does
        yield len(raylets)
