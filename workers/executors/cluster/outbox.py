"""Messages between the coordinator and Ray's driver, in groups. Jobs of one task then share much of their pickle."""

import contextlib
import queue
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any


class Outbox:
    """A thread sends all that has gathered while it sent the last group. So nobody waits for a frozen reader."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._messages = connection, queue.SimpleQueue[Any]()
        self._sender = threading.Thread(target=self._send, name="outbox", daemon=True)
        self._sender.start()

    def put(self, message: Any) -> None:
        """None is the last."""
        self._messages.put(message)

    def join(self) -> None:
        self._sender.join()

    def _send(self) -> None:
        group: list[Any] = []
        with contextlib.suppress(OSError):  # whoever reads from the connection reports the other's death
            while None not in group:
                group = [self._messages.get(), *(self._messages.get() for _ in range(self._messages.qsize()))]
                self._connection.send(group)


def received(connection: Connection) -> Iterator[Any]:
    """The messages of the other end's outbox, before its last. Raises what the connection does."""
    while True:
        for message in connection.recv():
            if message is None:
                return
            yield message
