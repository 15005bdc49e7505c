"""A sweep on stand-in GPUs beside another Ray job, and who held each GPU."""

import itertools
import random
import signal
import subprocess
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.support import standin
from tests.support.cluster import lone_cluster
from tests.support.project import FARM, Project, stored
from tests.support.specs import write_toml

_SOURCE = """__global__ void twice(float *y, float *x) {
    if (threadIdx.x < N + X) y[threadIdx.x] = 2 * x[threadIdx.x];
}
"""
_PAUSE_S = 5.0  # longer than the farm keeps a GPU that it does not use


@dataclass(frozen=True)
class Outcome:
    status: int
    trials: int
    events: Counter[str]  # `context` for the farm, `rival`, and `both`
    handovers: int  # how often a GPU went from one to the other
    log: str


def gpu_spec(project: Project, configs: int, **keys: object) -> Path:
    """Of a CUDA kernel that is quick on the stand-in, and whose configs all differ in their code."""
    project.write("own.cu", _SOURCE)
    keys = {"target": "cuda", "transforms": False, "launch": {"grid": 1, "block": 32}, "shapes": [{"N": 32}]} | keys
    return Path(project.spec("own.cu", params={"X": range(configs)}, **keys))


def beside_a_rival(project: Project, gpus: int, seconds: float, seed: int) -> Outcome:
    """The coordinator is suspended now and then, so that the farm too frees its GPUs at random."""
    (holders := project.folder / "holders").mkdir()
    environment = standin.environment(",".join(["Stand-in A100:sm_80"] * gpus), STANDIN_HOLDERS=holders)
    write_toml(project.folder / "sweep.toml", specs=[gpu_spec(project, 900).name], time=seconds, strategy="random")
    generator, script = random.Random(seed), str(Path(__file__).with_name("rival.py"))
    with (
        lone_cluster.LoneCluster([f"--num-cpus 2 --num-gpus {gpus}"], project.env | environment) as cluster,
        cluster.python(script, lone_cluster.ADDRESS, str(holders), str(seed)) as rival,
    ):
        assert rival.stdout is not None
        rival.stdout.readline()
        arguments = ("sweep", "sweep.toml", "--address", lone_cluster.ADDRESS)
        sweep = project.start(*arguments, program=[*cluster.enter, *FARM], env=cluster.environment)
        ends_at, seen = time.monotonic() + 0.7 * seconds, 0
        while time.monotonic() < ends_at and sweep.poll() is None:
            time.sleep(generator.uniform(1, 4))
            if (count := stored(project)[0][0]) > seen:
                seen = count
                sweep.send_signal(signal.SIGSTOP)
                time.sleep(_PAUSE_S)
                sweep.send_signal(signal.SIGCONT)
        try:
            log = sweep.communicate(timeout=seconds + 60)[1]
        except subprocess.TimeoutExpired:
            sweep.kill()
            log = sweep.communicate()[1]
    events = [path.read_text().split() for path in holders.iterdir()]
    handovers = sum(len(list(itertools.groupby(each for each in its if each != "both"))) - 1 for its in events)
    return Outcome(sweep.returncode, stored(project)[0][0], Counter(itertools.chain(*events)), handovers, log)
