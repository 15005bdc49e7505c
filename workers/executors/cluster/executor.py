"""The coordinator's handle on a Ray cluster.

Ray's driver runs in a process of its own. There it can have the environment, working folder and signal
handling that it needs without imposing them on the user's program, which may have a Ray of its own.
"""

import contextlib
import itertools
import json
import os
import threading
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from farm.records.errors import FarmError
from farm.records.spelling import option
from farm.workers.executors.cluster.outbox import Outbox, received
from farm.workers.executors.messages import Event, Fatal, Request, Start
from farm.workers.executors.service import Service, worker_environment
from farm.workers.sandbox.lifeline import ROOT
from farm.workers.scratch import Scratch

_CONNECT_TIMEOUT_S = 30
_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def _head_of(address: str) -> tuple[str, int] | None:
    """Its host and port, or None for `auto`."""
    if address == "auto":
        return None
    with contextlib.suppress(ValueError):
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.hostname and parts.port and parts.scheme in ("", "ray"):
            return parts.hostname, parts.port
    raise FarmError(
        f"{option('address', address, True)} is not a Ray cluster's address; give HOST:PORT of its head, or auto"
    )


def _environment(ships_code: bool) -> dict[str, str]:
    environment = worker_environment() | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled"}
    # Ray needs it even if it holds a store's URL, which each node keeps from its sandboxes.
    if _JOB_CONFIG in os.environ:
        environment[_JOB_CONFIG] = os.environ[_JOB_CONFIG]
    if _JOB_CONFIG in environment and (ships_code or Path.cwd().resolve() != ROOT.resolve()):
        # Under `ray job submit`, keep the job's folder off the workers' path unless the farm itself is in it.
        config = json.loads(environment[_JOB_CONFIG])
        config.get("runtime_env", {}).pop("working_dir", None)
        environment[_JOB_CONFIG] = json.dumps(config)
    return environment


class _Driver:
    """Ray's driver, for as long as any of a run's executors is open."""

    def __init__(self, address: str, ships_code: bool) -> None:
        head = _head_of(address)
        self._address, self._scratch = address, Scratch()
        # Ray puts the driver's working folder on every worker's module path, and a service's is empty.
        self._service = Service("farm.workers.executors.cluster.driver", self._scratch.path, _environment(ships_code))
        self._service.connection.send((address, head, ships_code))
        self._outbox = Outbox(self._service.connection)
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._receivers: dict[int, Callable[[Event], None]] = {}
        self._has_ended = False
        self._listener = threading.Thread(target=self._listen, name="ray driver", daemon=True)

    def open(self, start: Start, deliver: Callable[[Event], None]) -> int | None:
        """The new executor's number, or None if this driver has ended."""
        with self._lock:
            if self._has_ended:
                return None
            self._receivers[number := next(self._numbers)] = deliver
        if not number:
            self._listener.start()
        self.send((number, start))
        return number

    def send(self, message: tuple[int, Start | Request | None] | None) -> None:
        self._outbox.put(message)

    def close(self, number: int) -> None:
        with self._lock:
            del self._receivers[number]
            self._has_ended |= (is_last := not self._receivers)
        if not is_last:
            self.send((number, None))
            return
        self.send(None)  # let it take its actors off the cluster, and leave the job marked as finished
        self._listener.join(3)
        self._service.kill()
        self._listener.join(3)
        self._outbox.join()
        self._service.connection.close()
        self._scratch.close()

    def _listen(self) -> None:
        connection, where = self._service.connection, f"the Ray cluster at {self._address}"
        try:
            if not connection.poll(_CONNECT_TIMEOUT_S):
                fatal = Fatal(f"{where} did not answer within {_CONNECT_TIMEOUT_S} s{self._service.last_words()}")
            elif (fatal := connection.recv()) is None:  # which says that the driver has joined
                for number, event in received(connection):
                    if deliver := self._receivers.get(number):
                        deliver(event)
        except (EOFError, OSError):
            fatal = Fatal(f"lost {where}{self._service.last_words()}")
        with self._lock:
            self._has_ended, receivers = True, list(self._receivers.values())
        for deliver in receivers:
            deliver(fatal)


class _RayExecutor:
    def __init__(self, driver: _Driver, number: int) -> None:
        self._driver, self._number = driver, number

    def send(self, request: Request) -> None:
        self._driver.send((self._number, request))

    def close(self) -> None:
        self._driver.close(self._number)


class RayExecutors:
    """Call it as an `OpenExecutor`. The executors that are open at the same time share one driver."""

    def __init__(self, address: str, ships_code: bool) -> None:
        self._address, self._ships_code = address, ships_code
        self._driver: _Driver | None = None

    def __call__(self, start: Start, deliver: Callable[[Event], None]) -> _RayExecutor:
        while self._driver is None or (number := self._driver.open(start, deliver)) is None:
            self._driver = _Driver(self._address, self._ships_code)
        return _RayExecutor(self._driver, number)
