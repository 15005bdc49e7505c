"""Runs `farm sweep` on a real Ray cluster and a real Postgres, in a network of their own, with simulated GPUs."""

import collections
import contextlib
import ctypes
import json
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import psycopg

from benchmarks.measuring import new_folder
from benchmarks.sweep import sleeping_node
from tests.support.cluster import lone_cluster, postgres
from tests.support.project import ROOT
from tests.support.specs import arrays, write_toml

_NETWORK = 0x40000000  # CLONE_NEWNET
_CORES_OF_A_GPU = 0.5
_PARTS = {"cluster.driver": "Ray's driver", "ray::FarmWorker": "the workers", "postgres": "Postgres"}


@dataclass
class Sweep:
    """What one sweep did. Times are in seconds from the start of the command."""

    summary: dict[str, Any] = field(default_factory=dict)
    wall_s: float = 0
    jobs: list[tuple[float, float]] = field(default_factory=list)  # when each held a device
    trials: list[float] = field(default_factory=list)  # when each search trial was committed
    peak_bytes: int = 0  # of the coordinator and Ray's driver together
    cpu_s: dict[float, collections.Counter[str]] = field(default_factory=dict)  # of each part, by then

    def busy(self, devices: int, start: float, end: float) -> float:
        return sum(max(min(to, end) - max(since, start), 0) for since, to in self.jobs) / devices / (end - start)

    def rate(self, start: float, end: float) -> float:
        return sum(start <= at < end for at in self.trials) / (end - start)

    def cpu_ms_of_a_trial(self, start: float, end: float) -> dict[str, float]:
        first, last = max(at for at in self.cpu_s if at <= start), min(at for at in self.cpu_s if at >= end)
        trials = self.rate(first, last) * (last - first)
        return {part: 1000 * seconds / trials for part, seconds in (self.cpu_s[last] - self.cpu_s[first]).items()}


def write_sweep(tasks: int, specs: int = 1, **keys: Any) -> Path:
    """Each task has 10^8 configs."""
    folder, params = new_folder(), {f"P{at}": list(range(10)) for at in range(8)}
    (folder / "reference.py").write_text("def twice(x):\n    return 2 * x\n")
    (folder / "kernel.c").write_text(f"void f(float *y, const float *x) {{ *y = N + {' + '.join(params)}; }}\n")
    usual = {"target": "c", "source": "kernel.c", "entry": "f", "reference": "reference.py:twice", "params": params}
    for spec in range(specs):
        shapes = [{"N": 1 + size} for size in range(spec, tasks, specs)]
        write_toml(folder / f"k{spec}.toml", name=f"k{spec}", **usual, shapes=shapes, args=arrays("yx", ["N"]))
    return write_toml(folder / "sweep.toml", specs=["k*.toml"], **keys)


class Rig:
    def __init__(self, cluster: lone_cluster.LoneCluster, server: postgres.Server) -> None:
        self._cluster, self._server = cluster, server

    def sweep(self, path: Path, sleep_s: float) -> Sweep:
        url, log, found = self._server.new_database(), path.with_name("jobs"), Sweep()
        variables = {sleeping_node.SLEEP_S: str(sleep_s), sleeping_node.LOG: str(log)}
        simulation = {"worker_process_setup_hook": f"{sleeping_node.__name__}.install", "env_vars": variables}
        job = {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": simulation})}
        command = [sys.executable, "-m", "farm", "sweep", path.name, "--address", lone_cluster.ADDRESS, "--db", url]
        with path.with_name("output").open("w") as output:
            environment, began = os.environ | self._cluster.environment | job, time.time()
            farm = psutil.Popen(command, cwd=path.parent, env=environment, stdout=output, stderr=output)
        while farm.poll() is None:
            found.cpu_s[time.time() - began] = self._observe(farm, found)
            with contextlib.suppress(psutil.TimeoutExpired):
                farm.wait(1)
        found.wall_s = time.time() - began
        if not log.exists():
            raise SystemExit(path.with_name("output").read_text()[-3000:])
        found.summary = json.loads(path.with_suffix(".summary.json").read_text())
        found.jobs = [(float(a) - began, float(b) - began) for a, b in map(str.split, log.read_text().splitlines())]
        with psycopg.connect(url) as connection:
            rows = connection.execute("SELECT created_at FROM farm_trials WHERE purpose = 'search'")
            found.trials = [at.timestamp() - began for (at,) in rows]
        return found

    def _observe(self, farm: psutil.Process, found: Sweep) -> collections.Counter[str]:
        """The CPU seconds of the processes that share this one's network."""
        seconds, held, network = collections.Counter[str](), 0, os.readlink("/proc/thread-self/ns/net")
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.pid != os.getpid() and os.readlink(f"/proc/{process.pid}/ns/net") == network:
                    title = " ".join(process.cmdline())
                    part = next((part for word, part in _PARTS.items() if word in title), "the rest")
                    part = "the coordinator" if process.pid == farm.pid else part
                    seconds[part] += sum(process.cpu_times()[:2])  # type: ignore[assignment]
                    held += process.memory_info().rss if part in ("the coordinator", "Ray's driver") else 0
        found.peak_bytes = max(found.peak_bytes, held)
        return seconds


@contextlib.contextmanager
def rig(devices: int, nodes: int) -> Iterator[Rig]:
    """This thread joins the cluster's network for the while."""
    if os.geteuid() or not postgres.programs() or lone_cluster.lacking():
        raise SystemExit(lone_cluster.lacking() or "needs root, and Postgres")
    if devices % nodes:
        raise SystemExit(f"{devices} devices cannot be spread evenly over {nodes} nodes")
    cores = max(round(_CORES_OF_A_GPU * (gpus := devices // nodes)), 2)
    variables = {sleeping_node.GPUS: str(gpus), sleeping_node.CORES: str(cores), "PYTHONPATH": str(ROOT)}
    # Ray would start an idle process for each core that a node declares.
    variables |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
    with (
        lone_cluster.LoneCluster([f"--num-cpus {cores} --num-gpus {gpus}"] * nodes, variables) as cluster,
        open("/proc/thread-self/ns/net") as outside,
        open(f"/proc/{cluster.enter[2]}/ns/net") as inside,
    ):
        _join(inside.fileno())
        try:
            with postgres.Server() as server:
                yield Rig(cluster, server)
        finally:
            _join(outside.fileno())


def _join(network: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(network, _NETWORK):
        raise OSError(ctypes.get_errno(), "cannot join a network namespace")
