"""The process that is Ray's driver: it starts or joins Ray, and then dispatches jobs."""

import logging
import os
import sys
from multiprocessing.connection import Connection

from workers.cluster.lean import skip_unused_services
from workers.cluster.messages import Connected, Fatal, Start
from workers.sandbox import lifeline

_OBJECT_STORE_BYTES = 256 << 20  # only builds pass through an embedded Ray: its worker reads data in place


def _connect(start: Start) -> None:
    import ray

    if start.address is not None:
        ray.init(address=start.address, log_to_driver=False, logging_level=logging.ERROR)
        return
    skip_unused_services()
    ray.init(
        address="local",
        num_cpus=1,  # how many worker processes Ray starts in advance; the one actor uses every core
        num_gpus=0,
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.ERROR,
        object_store_memory=_OBJECT_STORE_BYTES,
        _temp_dir=str(start.ray_folder),
    )


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    lifeline.tie_group_to(int(sys.argv[2]))
    start: Start = connection.recv()
    try:
        _connect(start)
    except Exception as error:
        where = f"join the Ray cluster at {start.address}" if start.address else "start Ray"
        connection.send(Fatal(f"cannot {where}: {str(error).strip() or type(error).__name__}"))
        return
    connection.send(Connected())

    import ray

    from workers.cluster.dispatch import Dispatcher

    Dispatcher(start, connection).run()
    ray.shutdown()
