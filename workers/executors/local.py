"""The executor for one machine: a worker process, and a dispatcher on a thread of the coordinator."""

import contextlib
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from farm.workers.executors.calls import Call, PendingCalls
from farm.workers.executors.loop import DispatchLoop
from farm.workers.executors.messages import Event, Fatal, Request, Start
from farm.workers.executors.service import Service, worker_environment
from farm.workers.executors.survey import NodeInfo, Survey
from farm.workers.executors.worker import Worker, WorkerDiedError, WorkerStartError


class _LocalWorker:
    """Calls `local_worker`. Each message is a call or a reply."""

    def __init__(self, start: Start) -> None:
        self.name = socket.gethostname()
        # Its files then go when the coordinator's do, even if it was killed.
        environment = worker_environment() | {"TMPDIR": str(start.folder)}
        self._service = Service("farm.workers.executors.local_worker", start.folder, environment)
        self._service.connection.send(start)
        self._pending = PendingCalls()
        self._sender = ThreadPoolExecutor(1)  # a frozen worker reads nothing, and must not hold up the dispatcher
        self._listener = threading.Thread(target=self._listen, name="worker", daemon=True)
        self._listener.start()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        call, reply = self._pending.new(method, arguments)
        self._sender.submit(self._send, call)
        return reply

    def stop(self) -> None:
        with contextlib.suppress(RuntimeError):  # while Python exits, its thread pools take no work
            self._sender.submit(self._service.connection.send, None)
            self._listener.join(2)
        self.kill()

    def kill(self) -> None:
        self._service.kill()
        self._sender.shutdown(cancel_futures=True)
        self._listener.join()
        self._service.connection.close()

    def _send(self, call: Call) -> None:
        try:
            self._service.connection.send(call)
        except OSError:
            self._pending.fail(call.number, WorkerDiedError())

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._pending.settle(self._service.connection.recv())
        self._pending.fail_all(self._death)

    def _death(self, number: int) -> Exception:
        words = "" if number else self._service.last_words()  # the first call asks for its report
        return WorkerStartError(words) if words else WorkerDiedError()


class _ThisMachine:
    """A cluster of one node."""

    def __init__(self, worker: Callable[[Start], Worker]) -> None:
        self._worker = worker

    def survey(self) -> Survey:
        return Survey({"local": NodeInfo()})

    def worker(self, start: Start, node_id: str) -> Worker:
        return self._worker(start)


class LocalExecutor:
    """Dispatches jobs to one worker, which is a process of this machine unless `worker` makes another kind."""

    def __init__(
        self, start: Start, deliver: Callable[[Event], None], worker: Callable[[Start], Worker] = _LocalWorker
    ) -> None:
        self._deliver, self._loop = deliver, DispatchLoop(_ThisMachine(worker))
        self._loop.open(0, start, deliver)
        self._thread = threading.Thread(target=self._dispatch, name="dispatcher", daemon=True)
        self._thread.start()

    def send(self, request: Request) -> None:
        self._loop.send(0, request)

    def close(self) -> None:
        self._loop.stop()
        self._thread.join()

    def _dispatch(self) -> None:
        try:
            self._loop.run()
        except Exception as error:  # the coordinator would wait for ever
            self._deliver(Fatal(f"lost this machine's worker: {error}"))
