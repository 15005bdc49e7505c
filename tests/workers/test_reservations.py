"""The dispatch loop on a simulated cluster, whose time runs about fifty times as fast."""

import contextlib
import itertools
import random
import threading
import time
from collections import Counter
from pathlib import Path

import pytest

from farm.records.job import Build, DigestJob, MeasureJob
from farm.targets import TARGETS
from farm.targets.selection import accelerator_type
from farm.workers.executors import dispatch, loop, membership, reservations, worker
from farm.workers.executors.messages import ClusterState, Done, Lost, Seek, Start, Submit
from farm.workers.executors.survey import Ask
from tests.support.cluster.simulated import Machine, SimulatedCluster
from tests.support.project import wait_until

FAST = {
    loop: {"SURVEY_S": 0.03, "_TICK_S": 0.005},
    reservations: {"LINGER_S": 0.08, "TURN_S": 0.15, "_STAND_BACK_S": 0.06, "_DIRECT_S": 0.1, "_SMOOTHING_S": 0.04},
    membership: {"_IDLE_S": 0.1, "_DYING_S": 0.1},
    dispatch: {"_STARVED_S": 0.1},
    worker: {"_REST_S": 0.1},
}
A100, T4 = Machine(4, ("A100",) * 2), Machine(4, ("T4",))


@pytest.fixture(autouse=True)
def _fast(monkeypatch):
    for module, values in FAST.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)


class Client:
    """One target's side of a run. It keeps some jobs in flight, each a build and then a timing."""

    def __init__(self, its_loop, number, target, most_devices):
        self.state, self.answers, self.timed = None, Counter(), []
        self._loop, self._number, self._tickets, self._left = its_loop, number, itertools.count(), 0
        self._in_flight = {}
        its_loop.open(number, Start(TARGETS[target], None, Path(), most_devices), self._deliver)
        wait_until(lambda: self.state)

    def seek(self, *what):
        self._loop.send(self._number, Seek(ticket := next(self._tickets), *what))
        wait_until(lambda: self.answers[ticket])

    def start(self, model, trials, width=8, threads=1):
        (self.key,) = [key for key, pool in self.state.pools.items() if pool.device_type.device.name == model]
        self._timing = MeasureJob(None, (Build("c", {}, "", (), (), "", threads=threads),), None)
        self._left = trials - width
        for _ in range(width):
            self._submit(DigestJob(()))
        return self

    def finish(self):
        wait_until(lambda: not self._in_flight, 30, "the trials")
        assert set(self.answers.values()) == {1}

    def wind_down(self):
        self._left = 0
        self.finish()

    def _submit(self, job):
        self._in_flight[ticket := next(self._tickets)] = job
        self._loop.send(self._number, Submit(ticket, self.key, job))

    def _deliver(self, event):
        if isinstance(event, ClusterState):
            self.state = event
        elif isinstance(event, Done | Lost):
            self.answers[event.ticket] += 1
            job = self._in_flight.get(event.ticket)
            if isinstance(event, Lost):
                self._submit(job)
            elif isinstance(job, DigestJob):
                self._submit(self._timing)
            elif job:
                self.timed.append((event.device.node_id, event.device.uid))
                self._left -= 1
                if self._left >= 0:
                    self._submit(DigestJob(()))
            self._in_flight.pop(event.ticket, None)


@contextlib.contextmanager
def run_on(cluster, *targets, most_devices=None):
    its_loop = loop.DispatchLoop(cluster, cluster.request)
    (thread := threading.Thread(target=its_loop.run, daemon=True)).start()
    try:
        yield [Client(its_loop, number, target, most_devices) for number, target in enumerate(targets)]
        wait_until(lambda: not cluster.leases and not cluster.workers, 10, "all to be given back")
    finally:
        its_loop.stop()
        thread.join()
    assert not cluster.violations


def test_the_cap_holds_for_all_targets_together_and_they_take_turns():
    with run_on(cluster := SimulatedCluster([A100] * 3), "triton", "triton", most_devices=3) as clients:
        first, second = [client.start("A100", 150) for client in clients]
        first.finish()
        assert len(second.timed) > 100
        second.finish()
    assert cluster.most_gpus == 3
    assert len({node_id for node_id, _ in first.timed}) == 2


@pytest.mark.parametrize(("cores", "threads"), [(1, 1), (4, 4)])
def test_a_cpu_timing_has_its_cores_and_does_not_wait_for_those_of_builds(cores, threads):
    with run_on(cluster := SimulatedCluster([Machine(cores)] * 3), "c", most_devices=2) as (client,):
        client.start("cpu", 60, threads=threads).finish()
    assert (len(set(client.timed)), cluster.most_cores) == (2, 2 * cores)


def test_only_the_named_group_grows_and_only_to_the_cap():
    with run_on(cluster := SimulatedCluster([], [T4, A100]), "triton", most_devices=4) as (client,):
        client.seek(True, "A100")
        client.start("A100", 400, width=16).finish()
        assert cluster.started == [A100, A100]
        wait_until(lambda: not cluster.nodes, 10, "the nodes to go")


def test_new_nodes_of_the_wrong_kind_are_not_asked_for_without_end():
    cluster = SimulatedCluster([Machine(1)], [Machine(1, cpu="other")])
    with run_on(cluster, "c", most_devices=2) as (client,):
        client.start("cpu", 250).finish()
        started = len(cluster.started)  # a node whose lease ends before its worker reports is not counted
        client.start("cpu", 100).finish()
    assert len(cluster.started) == started >= 3


def test_a_run_waits_for_gpus_that_others_hold_and_hands_some_over_in_turn():
    cluster = SimulatedCluster([A100])
    theirs = [cluster.request(Ask("GPU", 1, frozenset(), True), is_rival=True) for _ in range(2)]
    with run_on(cluster, "triton") as (client,):
        client.start("A100", 250)
        wait_until(lambda: client.state.awaited)
        assert not client.timed
        for lease in theirs:
            lease.release()
        wait_until(lambda: len(set(client.timed)) == 2)
        waiting = cluster.request(Ask("GPU", 1, frozenset(), True), is_rival=True)
        waiting.granted.result(10)
        assert len(client.timed) < 250
        client.finish()
        waiting.release()


@pytest.mark.parametrize("seed", range(2))
def test_every_job_is_answered_once_and_runs_only_on_what_is_reserved(seed):
    cluster, generator = SimulatedCluster([A100], [A100]), random.Random(seed)
    with run_on(cluster, "triton", "c", most_devices=4) as (gpus, cpus):
        gpus.start("A100", 10**6), cpus.start("cpu", 10**6, threads=2)
        theirs = []
        for _ in range(150):
            time.sleep(generator.uniform(0, 0.02))
            match generator.randrange(12):
                case 0:
                    cluster.lose_a_node(generator)
                case 1 | 2 | 3:
                    cluster.kill_a_worker(generator)
                case 4 | 5 | 6:
                    theirs.append(cluster.request(Ask(generator.choice(["CPU", "GPU"]), 1, frozenset(), True), True))
                case _ if theirs:
                    theirs.pop(generator.randrange(len(theirs))).release()
        for lease in theirs:
            lease.release()
        for client in (gpus, cpus):
            client.wind_down()


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ("a100", "A100"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("A100 80G", "A100-80G"),
        ("mi300x", "AMD-Instinct-MI300X-OAM"),
        ("NVIDIA GeForce RTX 5090", "GeForce-RTX-5090"),
        ("L4", "L4"),
        ("cuda", None),
    ],
)
def test_a_devices_name_gives_rays_accelerator_type(wanted, expected):
    assert accelerator_type(wanted, ["A100", "A100-80G", "AMD-Instinct-MI300X-OAM", "L40S"]) == expected
