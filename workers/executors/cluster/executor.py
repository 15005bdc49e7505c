"""The coordinator's handle on a Ray cluster.

Ray's driver runs in a process of its own. There it can have the environment, working folder and signal
handling that it needs without imposing them on the user's program, which may have a Ray of its own.
"""

import contextlib
import json
import os
import threading
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from farm.records.errors import FarmError
from farm.records.spelling import option
from farm.workers.executors.messages import Event, Fatal, Request, Start
from farm.workers.executors.service import Service, worker_environment
from farm.workers.sandbox.lifeline import ROOT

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


def _environment() -> dict[str, str]:
    environment = worker_environment() | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled"}
    # Ray needs it even if it holds a store's URL, which each node keeps from its sandboxes.
    if _JOB_CONFIG in os.environ:
        environment[_JOB_CONFIG] = os.environ[_JOB_CONFIG]
    if _JOB_CONFIG in environment and Path.cwd().resolve() != ROOT.resolve():
        # Under `ray job submit`, keep the job's folder off the workers' path unless the farm itself is in it.
        config = json.loads(environment[_JOB_CONFIG])
        config.get("runtime_env", {}).pop("working_dir", None)
        environment[_JOB_CONFIG] = json.dumps(config)
    return environment


class RayExecutor:
    """Runs jobs on a Ray cluster, through a driver process."""

    def __init__(self, start: Start, address: str, deliver: Callable[[Event], None]) -> None:
        head = _head_of(address)
        self._address, self._deliver, self._closing = address, deliver, False
        # Ray puts the driver's working folder on every worker's module path, and a service's is empty.
        self._driver = Service("farm.workers.executors.cluster.driver", start.folder, _environment())
        self._driver.connection.send((start, address, head))
        self._listener = threading.Thread(target=self._listen, name="ray driver", daemon=True)
        self._listener.start()

    def send(self, request: Request | None) -> None:
        with contextlib.suppress(OSError):  # the listener reports the driver's death
            self._driver.connection.send(request)

    def close(self) -> None:
        self._closing = True
        self.send(None)  # let it take its actors off the cluster, and leave the job marked as finished
        self._listener.join(3)
        self._driver.kill()
        self._listener.join(3)
        self._driver.connection.close()

    def _listen(self) -> None:
        connection, where = self._driver.connection, f"the Ray cluster at {self._address}"
        try:
            if not connection.poll(_CONNECT_TIMEOUT_S):
                self._deliver(Fatal(f"{where} did not answer within {_CONNECT_TIMEOUT_S} s{self._driver.last_words()}"))
                return
            while True:
                if (event := connection.recv()) is not None:  # None says that the driver has joined
                    self._deliver(event)
        except (EOFError, OSError):
            if not self._closing:
                self._deliver(Fatal(f"lost {where}{self._driver.last_words()}"))
