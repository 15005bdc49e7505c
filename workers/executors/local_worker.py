"""The local executor's worker process: it serves calls of a `Node`, each on a thread."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from farm.workers.executors.messages import Start
from farm.workers.executors.service import connect_to_owner
from farm.workers.node import Node

_THREADS = 4096  # one for each call that is under way; they are made as needed


def main() -> None:
    connection, sending = connect_to_owner(), threading.Lock()
    start: Start = connection.recv()
    node = Node(start.target, start.folder, emulate=start.emulate)

    def serve(number: int, method: str, arguments: tuple[Any, ...]) -> None:
        reply: tuple[Any, str | None]
        try:
            reply = (getattr(node, method)(*arguments), None)
        except Exception as error:
            reply = (None, str(error) or type(error).__name__)
        with sending:
            connection.send((number, *reply))

    threads = ThreadPoolExecutor(_THREADS)
    with contextlib.suppress(EOFError):
        while (call := connection.recv()) is not None:
            threads.submit(serve, *call)
    sending.acquire()  # what fails from here on fails because the node is closing
    node.close()
    os._exit(0)
