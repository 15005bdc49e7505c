"""A cluster of three hosts, with Postgres and a sweep on its head, and the ways in which it is made to fail."""

import contextlib
import random
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator

import psutil

from tests.support.cluster import postgres
from tests.support.cluster.hosts import Host, connect
from tests.support.project import matching

START = "ray start --object-store-memory 100000000 --disable-usage-stats"
_POSTGRES = "/tmp/postgres"


def processes_of(hosts: Iterable[Host], *marks: str) -> list[psutil.Process]:
    """Those of the hosts' own processes whose command line has one of the marks."""
    every = (process for host in hosts for process in host.processes())
    return list(matching(every, lambda process: any(mark in " ".join(process.cmdline()) for mark in marks)))


def _each(processes: Iterable[psutil.Process], action: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            action(process)


class Cluster(contextlib.ExitStack):
    NAMES: tuple[str, ...] = ("head", "b", "c")

    def __init__(self) -> None:
        super().__init__()
        self.hosts = [self.enter_context(Host(name, f"10.77.0.{at}")) for at, name in enumerate(self.NAMES, 1)]
        self.head = self.hosts[0]
        connect(*self.hosts)
        self.head.run(f"mkdir {_POSTGRES} && mount -t tmpfs tmpfs {_POSTGRES} && chown postgres {_POSTGRES}")
        self.as_postgres(postgres.setup_script(_POSTGRES, self.head.address, 5432))
        self._db = "postgres"
        self.sweep: subprocess.Popen[str] | None = None
        self.revive()

    @property
    def url(self) -> str:
        return f"postgresql://farm:{postgres.PASSWORD}@{self.head.address}/{self._db}"

    def as_postgres(self, script: str) -> None:
        self.head.run(f'cd {_POSTGRES} && setpriv --reuid postgres sh -c "$SCRIPT" > /dev/null', SCRIPT=script)

    def query(self, sql: str) -> list[str]:
        """No lines if the server or the table is not there."""
        return self.head.run(f'psql -At {self.url} -c "$SQL" 2> /dev/null || true', SQL=sql).splitlines()

    def begin(self, database: str) -> None:
        """A sweep of ~/sweep.toml into a new database, with nothing built yet."""
        self.query(f"CREATE DATABASE {database}")
        self._db = database
        for host in self.hosts:
            host.run("rm -rf .cache")
        self.start_sweep()

    def start_sweep(self) -> None:
        # The log is on the database's disk, so that it outlasts a full /tmp.
        command = f"exec farm sweep sweep.toml --address {self.head.address}:6379 &>> {_POSTGRES}/sweep.log"
        self.sweep = self.head.start(command, FARM_DB=self.url)

    def log(self) -> str:
        return self.head.path(f"{_POSTGRES}/sweep.log").read_text()

    def start_head(self) -> None:
        self.head.run(f"{START} --num-cpus 1 --head --include-dashboard false")

    def faults(self, generator: random.Random) -> "Faults":
        return Faults(self, generator)

    def revive(self) -> None:
        """What a service manager would do: start the Rays and the database if they have ended."""
        with contextlib.suppress(RuntimeError):
            self.as_postgres(f"{postgres.control('status')} || {postgres.control('start')}")
        if not all(processes_of([self.head], name) for name in ("raylet/raylet", "gcs/gcs_server")):
            _each(processes_of(self.hosts, "/ray/", "ray::"), psutil.Process.kill)
            self.start_head()
        joining = [
            host.start(f"{START} --num-cpus 1 --address {self.head.address}:6379")
            for host in self.hosts[1:]
            if not processes_of([host], "raylet/raylet")
        ]
        for process in joining:
            process.communicate()


class Faults:
    """Each is a generator that does its harm, yields how many processes or things it hit, and then mends it."""

    def __init__(self, cluster: Cluster, generator: random.Random) -> None:
        self._cluster, self._generator = cluster, generator

    def _one(self, mark: str) -> list[psutil.Process]:
        found = processes_of(self._cluster.hosts, mark)
        return self._generator.sample(found, min(len(found), 1))

    def _other(self) -> Host:
        return self._generator.choice(self._cluster.hosts[1:])

    def _sandboxes(self) -> list[psutil.Process]:
        """The children of one host's fork servers, with their compilers, at a moment when it is timing a candidate."""
        deadline = time.monotonic() + 5
        while time.monotonic() < deadline:
            with contextlib.suppress(psutil.Error):
                for worker in self._one("ray::FarmWorker"):
                    children = [child for server in worker.children() for child in server.children(recursive=True)]
                    if any("timer.so" in mapped.path for child in children for mapped in child.memory_maps()):
                        return children
        return []

    @staticmethod
    def _kill(processes: list[psutil.Process]) -> Iterator[int]:
        _each(processes, psutil.Process.kill)
        yield len(processes)

    @staticmethod
    def _freeze(processes: list[psutil.Process]) -> Iterator[int]:
        _each(processes, psutil.Process.suspend)
        yield len(processes)
        _each(processes, psutil.Process.resume)

    @staticmethod
    def _fill(host: Host, folder: str) -> Iterator[int]:
        host.run(f"mount -o remount,size=$(($(df --output=used -k {folder} | tail -1) + 9999))k {folder}")
        host.run(f"cat /dev/zero > {folder}/filler 2> /dev/null || true")
        yield 1
        host.run(f"mount -o remount,size=50% {folder} && rm {folder}/filler")

    def killed_worker(self) -> Iterator[int]:
        return self._kill(self._one("ray::FarmWorker"))

    def frozen_worker(self) -> Iterator[int]:
        return self._freeze(self._one("ray::FarmWorker"))

    def killed_sandbox(self) -> Iterator[int]:
        return self._kill(self._sandboxes())

    def frozen_sandbox(self) -> Iterator[int]:
        return self._freeze(self._sandboxes())

    def killed_node(self) -> Iterator[int]:
        return self._kill(processes_of([self._other()], "raylet/raylet"))

    def frozen_node(self) -> Iterator[int]:
        return self._freeze(self._other().processes())

    def killed_ray_head(self) -> Iterator[int]:
        return self._kill(processes_of([self._cluster.head], "gcs/gcs_server"))

    def killed_coordinator(self) -> Iterator[int]:
        assert self._cluster.sweep is not None
        yield from self._kill(processes_of([self._cluster.head], "bin/farm sweep"))
        self._cluster.sweep.communicate()
        self._cluster.start_sweep()

    def restarted_database(self) -> Iterator[int]:
        self._cluster.as_postgres(postgres.control("-m immediate stop"))
        yield 1

    def cut_link(self) -> Iterator[int]:
        self._cluster.head.run(f"ip link set port{(port := self._generator.randrange(2))} down")
        yield 1
        self._cluster.head.run(f"ip link set port{port} up")

    def full_disk_of_a_node(self) -> Iterator[int]:
        return self._fill(self._other(), "/tmp")

    def full_disk_of_the_head(self) -> Iterator[int]:
        return self._fill(self._cluster.head, "/tmp")

    def full_disk_of_the_database(self) -> Iterator[int]:
        return self._fill(self._cluster.head, _POSTGRES)


KINDS = tuple(name for name in vars(Faults) if not name.startswith("_"))
