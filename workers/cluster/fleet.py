"""The coordinator's handle on the workers.

Ray's driver runs in a process of its own. There it can have the environment, working folder and signal
handling that it needs without imposing them on the user's program; it starts while the coordinator is
still loading; and all of an embedded Ray ends with it, at once, however the coordinator ends.
"""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from pathlib import Path
from urllib.parse import urlsplit

from records.errors import FarmError
from records.job import BuildJob, MeasureJob
from workers.cache import default_folder
from workers.cluster.messages import Cancel, Connected, Event, Fatal, Forget, Request, Start, Submit
from workers.sandbox import lifeline
from workers.scratch import Scratch

_REACH_TIMEOUT_S = 5
_CONNECT_TIMEOUT_S = 20
_START_TIMEOUT_S = 120
_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def _require_reachable(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or parts.scheme not in ("", "ray"):
        raise FarmError(f"--address {address!r} is not a Ray cluster's address; give HOST:PORT of its head, or auto")
    try:
        socket.create_connection((host, port), _REACH_TIMEOUT_S).close()
    except OSError as error:
        raise FarmError(
            f"cannot reach the Ray cluster at {address} ({error.strerror or error}); "
            "check --address, or leave it out to tune on this machine"
        ) from None


def _environment(start: Start) -> dict[str, str]:
    environment = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled"}
    environment.pop("FARM_DB", None)  # it may hold a password, and no worker needs it
    # The driver runs in another folder, and must not look for modules in the user's.
    here = Path.cwd().resolve()
    paths = [Path(path).resolve() for path in environment.get("PYTHONPATH", "").split(os.pathsep)]
    root = Path(__file__).resolve().parents[2]
    paths = [path for path in paths if path != here and not _shadows(path, root)]
    if start.address is None and root.name not in ("site-packages", "dist-packages"):
        paths.insert(0, root)  # a checkout that need not be installed
    environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    if start.address is not None:
        if _JOB_CONFIG in environment and root != here:
            # Under `ray job submit`, keep the job's folder off the workers' path unless the farm itself is in it.
            config = json.loads(environment[_JOB_CONFIG])
            config.get("runtime_env", {}).pop("working_dir", None)
            environment[_JOB_CONFIG] = json.dumps(config)
        return environment
    # Unless this file exists, Ray asks the clouds' metadata addresses where it is running.
    home = start.folder / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    for name in ("RAY_ADDRESS", _JOB_CONFIG, "RAY_JOB_ID", "RAY_RUNTIME_ENV_HOOK"):
        environment.pop(name, None)
    return environment | {
        "HOME": str(home),
        "TMPDIR": str(start.folder),  # so that the worker's files go when the coordinator's do
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE") or str(Path.home() / ".local"),
        "FARM_CACHE": str(default_folder()),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback only
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # the worker runs in this environment, and no agent could make another
        "RAY_enable_metrics_collection": "0",
        "RAY_memory_monitor_refresh_ms": "0",  # it would kill the worker for a candidate's appetite
        "RAY_task_events_report_interval_ms": "0",
    }


def _shadows(folder: Path, root: Path) -> bool:
    names = ("kernelgen", "ptxopt", "records", "workers")
    return folder != root and any((folder / f"{name}.py").exists() or (folder / name).is_dir() for name in names)


class Fleet:
    """Starts Ray, or joins a cluster, without waiting. `deliver` is called with each event, from a thread."""

    def __init__(
        self, target: str, emulate: str | None, address: str | None, folder: Path, deliver: Callable[[Event], None]
    ) -> None:
        if address is not None:
            _require_reachable(address)
        # Ray's sockets lie below this folder, and a socket's path has at most 107 bytes.
        self._scratch = Scratch(None if len(bytes(folder.parent)) <= 12 else Path("/tmp"))
        start = Start(target, emulate, address, folder, self._scratch.path, str(Path.home()))
        self._address, self._deliver = address, deliver
        self._tickets = itertools.count()
        self._log = folder / "driver.log"
        # Ray puts the driver's working folder on every worker's module path.
        (empty := folder / "empty").mkdir()
        near, far = socket.socketpair()
        line, self._line = os.pipe()
        with far, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [*lifeline.python_command("workers.cluster.driver"), str(far.fileno()), str(line)],
                pass_fds=[far.fileno(), line],
                cwd=empty,
                env=_environment(start),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        os.close(line)
        self._connection = Connection(near.detach())
        self._connection.send(start)
        self._closing = False
        self._listener = threading.Thread(target=self._listen, name="fleet", daemon=True)
        self._listener.start()

    def submit(self, model: str, job: BuildJob | MeasureJob) -> int:
        """Queue a job for the devices of a model, and return the ticket that its `Done` or `Lost` will bear."""
        ticket = next(self._tickets)
        self._send(Submit(ticket, model, job))
        return ticket

    def cancel(self, tickets: Iterable[int]) -> None:
        self._send(Cancel(frozenset(tickets)))

    def forget(self, workload_key: str) -> None:
        self._send(Forget(workload_key))

    def close(self) -> None:
        self._closing = True
        if self._address is not None:
            # Let it take its actors off the cluster, and leave the job marked as finished.
            self._send(None)
            self._listener.join(3)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        os.close(self._line)
        self._process.wait()
        self._listener.join(3)
        self._connection.close()
        lifeline.await_group(self._process.pid, timeout_s=2)
        self._scratch.close()

    def _send(self, request: Request | None) -> None:
        with contextlib.suppress(OSError):  # the listener reports the driver's death
            self._connection.send(request)

    def _listen(self) -> None:
        where = f"the Ray cluster at {self._address}" if self._address else "the embedded Ray"
        patience_s = _CONNECT_TIMEOUT_S if self._address else _START_TIMEOUT_S
        try:
            if not self._connection.poll(patience_s):
                self._deliver(Fatal(f"{where} did not answer within {patience_s} s{self._last_words()}"))
                return
            while True:
                if not isinstance(event := self._connection.recv(), Connected):
                    self._deliver(event)
        except (EOFError, OSError):
            if not self._closing:
                time.sleep(0.1)  # for its last words to reach the log
                self._deliver(Fatal(f"lost {where}{self._last_words()}"))

    def _last_words(self) -> str:
        lines = self._log.read_text(errors="replace").strip().splitlines()
        return "".join(f"\n  {line[:300]}" for line in lines[-3:])
