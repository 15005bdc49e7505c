"""The Ray actor that serves one node."""

import os

import ray

from farm.records.errors import FarmError
from farm.workers.executors.calls import Call, CallServer, Reply
from farm.workers.node import Node
from farm.workers.sandbox import lifeline
from farm.workers.target import Target
from farm.workers.version import code_key


class FarmWorker(Node):
    """A `Node` as a Ray actor."""

    def __init__(self, target: Target, emulate: str | None, code: str) -> None:
        if code != code_key():
            raise FarmError("it runs another version of kernelfarm than the coordinator")
        lifeline.die_with_parent()  # a busy actor would outlive its raylet
        super().__init__(target, emulate=emulate)
        self._calls = CallServer(self)

    def exchange(self, calls: list[Call]) -> list[Reply]:
        return self._calls.exchange(calls)

    def visible_gpus(self) -> list[str] | None:
        """If Ray was started with only some GPUs visible, as under Slurm, it hands them out under these names."""
        lists = (os.environ.get(f"{runtime}_VISIBLE_DEVICES") for runtime in ("CUDA", "HIP"))
        return next((each.split(",") for each in lists if each), None)


# The actor itself reserves nothing. Its jobs run on leases, which come and go while it keeps the node's data.
RemoteWorker = ray.remote(num_cpus=0)(FarmWorker)
