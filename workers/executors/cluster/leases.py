"""Reserves GPUs and cores from Ray, as placement groups of one bundle. Those need no process of their own."""

import threading
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from farm.workers.executors.survey import GPU, Ask, Grant

ACCELERATOR = "accelerator_type:"  # with a type, the resource by which both of Ray's autoscalers know it
_IDENTIFY_S, _LOOK_S = 120.0, 0.2


class _Lease:
    def __init__(self, leases: "Leases") -> None:
        self.granted, self.is_placed, self._leases = Future[Grant](), False, leases
        self.group: PlacementGroup | None = None
        self.is_released = False

    def release(self) -> None:
        self.is_released = True
        self._leases.remove(self)


class Leases:
    """Ray takes them back by itself if this process dies."""

    def __init__(self) -> None:
        self.ids: set[str] = set()  # of the groups
        self._in_order, self._threads = ThreadPoolExecutor(1), ThreadPoolExecutor(1024)
        # One question at a time, so that Ray starts one process on a node for all of them.
        self._asking = defaultdict[str, threading.Lock](threading.Lock)
        # It travels by value, so a node needs nothing but Ray for it.
        self._identify: Any = ray.remote(num_cpus=0, num_gpus=1, max_calls=0, max_retries=0)(
            lambda: (ray.get_runtime_context().get_node_id(), ray.get_gpu_ids())
        )

    def request(self, ask: Ask) -> _Lease:
        self._in_order.submit(self._create, lease := _Lease(self), ask)
        return lease

    def remove(self, lease: _Lease) -> None:
        self._in_order.submit(self._remove, lease)

    def _create(self, lease: _Lease, ask: Ask) -> None:
        if lease.is_released:
            return
        bundle = {ask.resource: float(ask.amount)} | ({ACCELERATOR + ask.accelerator: 0.001} if ask.accelerator else {})
        nodes = {"ray.io/node-id": f"{'!' * ask.may_grow}in({','.join(sorted(ask.nodes))})"} if ask.nodes else {}
        try:
            lease.group = group = ray.util.placement_group([bundle], bundle_label_selector=[nodes])
            self.ids.add(group.id.hex())
            group.ready().future().add_done_callback(
                lambda ready: self._threads.submit(self._settle, lease, ask, ready)
            )
        except Exception as error:
            lease.granted.set_exception(error)

    def _settle(self, lease: _Lease, ask: Ask, ready: Future[PlacementGroup]) -> None:
        try:
            group = ready.result()
            lease.is_placed = True
            (node_id,) = ray.util.placement_group_table(group)["bundles_to_node_id"].values()
            lease.granted.set_result(
                self._gpu_of(lease, group, node_id) if ask.resource == GPU else Grant(node_id, None)
            )
        except Exception as error:  # it was withdrawn, or its node has gone
            lease.granted.set_exception(error)

    def _gpu_of(self, lease: _Lease, group: PlacementGroup, node_id: str) -> Grant:
        """Only a task in the bundle is told which of the node's GPUs that is."""
        task = self._identify.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0))
        with self._asking[node_id]:
            answer, deadline = None if lease.is_released else task.remote(), time.monotonic() + _IDENTIFY_S
            # A lease may be withdrawn just as it is placed. Its task then never runs, and must not hold up the others.
            while answer is None or not ray.wait([answer], timeout=_LOOK_S)[0]:
                if lease.is_released or time.monotonic() > deadline:
                    raise TimeoutError("Ray did not say which GPU it has reserved")
            node_id, (gpu,) = ray.get(answer)
        return Grant(node_id, str(gpu))

    def _remove(self, lease: _Lease) -> None:
        if lease.group is not None:
            ray.util.remove_placement_group(lease.group)
            self.ids.discard(lease.group.id.hex())
