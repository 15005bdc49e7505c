"""The process that is Ray's driver: it joins the cluster, and then dispatches jobs."""

import contextlib
import logging
import socket
import threading
from multiprocessing.connection import Connection

from farm.records.errors import FarmError
from farm.records.extras import import_extra
from farm.workers.executors.dispatch import Dispatcher
from farm.workers.executors.messages import Fatal
from farm.workers.executors.service import connect_to_owner

_REACH_TIMEOUT_S = 5


def _join(address: str, head: tuple[str, int] | None) -> None:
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
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        cause = str(error).strip() or type(error).__name__
        raise FarmError(f"cannot join the Ray cluster at {address}: {cause}") from None


def _relay(connection: Connection, dispatcher: Dispatcher) -> None:
    with contextlib.suppress(EOFError, OSError):
        while (request := connection.recv()) is not None:
            dispatcher.send(request)
    dispatcher.stop()


def main() -> None:
    connection = connect_to_owner()
    start, address, head = connection.recv()
    try:
        _join(address, head)
    except FarmError as error:
        connection.send(Fatal(str(error)))
        return
    connection.send(None)

    import ray

    from farm.workers.executors.cluster.ray_worker import survey

    dispatcher = Dispatcher(start.target, lambda: survey(start), connection.send, names_nodes=True)
    threading.Thread(target=_relay, args=(connection, dispatcher), daemon=True).start()
    dispatcher.run()
    ray.shutdown()
