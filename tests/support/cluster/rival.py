"""Another Ray job, which takes GPUs and frees them at random until its input closes: `rival.py ADDRESS FOLDER SEED`.

It holds an exclusive lock on the GPU's file in that folder, where the stand-in driver holds a shared one for each
context. Whoever finds a lock in its way writes `both` there.
"""

import fcntl
import logging
import os
import random
import sys
import threading
import time
from typing import Any

import ray


def hold(folder: str, seconds: float) -> None:
    (gpu,) = ray.get_gpu_ids()
    with open(f"{folder}/{gpu}", "a", buffering=1) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.write("both\n")
        file.write("rival\n")
        time.sleep(seconds)


def main(address: str, folder: str, seed: str) -> None:
    ray.init(address=address, logging_level=logging.ERROR)
    task: Any = ray.remote(num_gpus=1, num_cpus=0, max_calls=0)(hold)

    def keep_taking(generator: random.Random) -> None:
        while True:
            ray.get(task.remote(folder, generator.uniform(0.1, 2)))
            time.sleep(generator.uniform(0, 3))  # Ray keeps a worker's GPU for half a second, in case more tasks come

    for index in range(int(ray.cluster_resources()["GPU"]) - 1):
        threading.Thread(target=keep_taking, args=(random.Random(f"{seed} {index}"),), daemon=True).start()
    print("ready", flush=True)
    sys.stdin.read()
    os._exit(0)  # its threads are still calling Ray


if __name__ == "__main__":
    main(*sys.argv[1:])
