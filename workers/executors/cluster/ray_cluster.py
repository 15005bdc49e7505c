"""Surveys a Ray cluster: its nodes, what they have free, who else waits, and whether it has an autoscaler."""

import json
import time
from collections.abc import Iterator
from typing import Any

import ray
from ray.autoscaler.v2.schema import ClusterStatus
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.experimental.internal_kv import _internal_kv_get
from ray.util.accelerators import accelerators

from farm.workers.executors.cluster import runtime_env
from farm.workers.executors.cluster.leases import ACCELERATOR, Leases
from farm.workers.executors.cluster.ray_worker import RayWorker
from farm.workers.executors.messages import Start
from farm.workers.executors.survey import CPU, GPU, NodeInfo, Survey, Waiter

_ACCELERATORS = {value for name, value in vars(accelerators).items() if name.isupper() and isinstance(value, str)}
_LOCAL_PROVIDER = "local.cluster.node"  # the node type of the provider that has a fixed list of machines
_FIRST_REPORT_S = 10.0  # within which an autoscaler that has just started says so


def _has_autoscaler(status: ClusterStatus) -> bool | None:
    """One that can add nodes. None if it has not said yet. Ray has no call for this."""
    if types := [node.ray_node_type_name for node in (*status.active_nodes, *status.idle_nodes) if node.instance_id]:
        return _LOCAL_PROVIDER not in types  # version 2 gives each node an instance's id
    # Version 1 tells only `ray status`, under this key. It runs on every cluster, and makes up types if it has none.
    report = json.loads(_internal_kv_get("__autoscaling_status") or "{}").get("autoscaler_report")
    types = list(report["active_nodes"]) if report else []
    return not all(name.startswith(("node_", _LOCAL_PROVIDER)) for name in types) if types else None


class RayCluster:
    """The cluster that this process has joined."""

    def __init__(self, ships_code: bool) -> None:
        self.leases, self._ships_code, self._joined_at = Leases(), ships_code, time.monotonic()
        self._nodes: dict[str, Any] = {}
        self._can_grow: bool | None = None

    def survey(self) -> Survey | None:
        began, own = time.monotonic(), set(self.leases.ids)
        try:
            alive = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
            status = get_cluster_status(ray.get_runtime_context().gcs_address)
            if self._can_grow is None:
                self._can_grow = _has_autoscaler(status)
        except ray.exceptions.RayError:  # if the head is gone, Ray ends this process
            return None
        self._nodes |= alive
        usable = (node for node in (*status.active_nodes, *status.idle_nodes) if node.node_status != "DRAINING")
        free = {node.node_id: node.available_resources() for node in usable}
        nodes = {}
        for node_id, node in alive.items():
            if (declared := node["Resources"]).get(CPU) or declared.get(GPU):
                kinds = (name.removeprefix(ACCELERATOR) for name in declared if name.startswith(ACCELERATOR))
                # A placement group adds a longer copy of each name.
                nodes[node_id] = NodeInfo(declared, free.get(node_id, {}), min(kinds, key=len, default=None))
        return Survey(
            nodes,
            tuple(self._waiters(status, own | set(self.leases.ids))),
            began - self._joined_at < _FIRST_REPORT_S if self._can_grow is None else self._can_grow,
            tuple(sorted(_ACCELERATORS | {node.accelerator for node in nodes.values() if node.accelerator})),
            began,
        )

    def worker(self, start: Start, node_id: str) -> RayWorker:
        return RayWorker(start, self._nodes[node_id], runtime_env.packages(start.target) if self._ships_code else None)

    @staticmethod
    def _waiters(status: ClusterStatus, own: set[str]) -> Iterator[Waiter]:
        demands = status.resource_demands
        for group in demands.placement_group_demand:
            if group.pg_id not in own:
                yield from (Waiter(dict(each.bundle), each.count, True) for each in group.bundles_by_count)
        for tasks in demands.ray_task_actor_demand:
            yield from (Waiter(dict(each.bundle), each.count, False) for each in tasks.bundles_by_count)
