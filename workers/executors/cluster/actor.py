"""The Ray actor that serves one node."""

import ray

from farm.records.errors import FarmError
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


# The actor reserves nothing from Ray: its life is a whole run, and the machine's locks already share
# each device between farms job by job.
RemoteWorker = ray.remote(num_cpus=0)(FarmWorker)
