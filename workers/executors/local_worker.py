"""The local executor's worker process: it serves calls of a `Node`, each on a thread."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

from farm.workers.executors.calls import THREADS, Call, answer
from farm.workers.executors.messages import Start
from farm.workers.executors.service import connect_to_owner
from farm.workers.node import Node


def main() -> None:
    connection, sending = connect_to_owner(), threading.Lock()
    start: Start = connection.recv()
    node = Node(start.target, start.folder, emulate=start.emulate)

    def serve(call: Call) -> None:
        reply = answer(node, call)
        with sending:
            connection.send(reply)

    threads = ThreadPoolExecutor(THREADS)
    with contextlib.suppress(EOFError):
        while (call := connection.recv()) is not None:
            threads.submit(serve, call)
    sending.acquire()  # what fails from here on fails because the node is closing
    node.close()
    os._exit(0)
