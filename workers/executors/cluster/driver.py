"""The process that is Ray's driver: it joins the cluster, and then dispatches jobs."""

import contextlib
import functools
import logging
import socket
import threading
from multiprocessing.connection import Connection
from pathlib import Path

from farm.records.errors import FarmError
from farm.records.extras import import_extra
from farm.workers.executors.cluster import runtime_env
from farm.workers.executors.cluster.outbox import Outbox, received
from farm.workers.executors.loop import DispatchLoop
from farm.workers.executors.messages import Event, Fatal, Start
from farm.workers.executors.service import connect_to_owner

_REACH_TIMEOUT_S = 5


def _join(address: str, head: tuple[str, int] | None, ships_code: bool) -> None:
    ray = import_extra("ray", "cluster", "tuning on a cluster")
    try:
        if head is not None:  # Ray itself would go on trying for minutes
            socket.create_connection(head, _REACH_TIMEOUT_S).close()
    except OSError as error:
        raise FarmError(
            f"cannot reach the Ray cluster at {address} ({error.strerror or error}); "
            "check the address, or leave it out to tune on this machine"
        ) from None
    try:
        shipped = runtime_env.with_code(Path.cwd().with_name("code")) if ships_code else None
        ray.init(address=address, runtime_env=shipped, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        cause = str(error).strip() or type(error).__name__
        raise FarmError(f"cannot join the Ray cluster at {address}: {cause}") from None


def _relay(connection: Connection, loop: DispatchLoop) -> None:
    """Each message bears the number of its executor. A `Start` opens that, and None closes it."""

    outbox = Outbox(connection)

    def deliver(number: int, event: Event) -> None:
        outbox.put((number, event))

    with contextlib.suppress(EOFError, OSError):
        for number, request in received(connection):
            if isinstance(request, Start):
                loop.open(number, request, functools.partial(deliver, number))
            elif request is None:
                loop.close(number)
            else:
                loop.send(number, request)
    loop.stop()


def main() -> None:
    connection = connect_to_owner()
    address, head, ships_code = connection.recv()
    try:
        _join(address, head, ships_code)
    except FarmError as error:
        connection.send(Fatal(str(error)))
        return
    connection.send(None)

    import ray

    from farm.workers.executors.cluster.ray_cluster import RayCluster

    cluster = RayCluster(ships_code)
    loop = DispatchLoop(cluster, cluster.leases.request)
    threading.Thread(target=_relay, args=(connection, loop), daemon=True).start()
    loop.run()
    ray.shutdown()  # which gives back all leases, now that the workers have ended
