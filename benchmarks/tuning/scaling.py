"""Whether the coordinator's costs stay flat: as trials pile up, as the space grows, and as the store does."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measuring import new_folder
from benchmarks.report import benchmark, targets
from farm.db.database import Database
from farm.db.location import Location
from farm.db.queries import tasks_with_winners
from farm.db.run_storage import RunStorage
from farm.records.candidate import Candidate, Config
from farm.records.job import Build, BuildJob
from farm.records.measurement import Measurement, Trial
from tests.support.simulation import SimulatedNode, simulate, write_spec

FARM = [sys.executable, "-m", "farm"]
_WINDOW = 500  # trials


def _bowl(config: Config) -> float:
    return 1 + sum((int(value) - 3 - index % 4) ** 2 for index, value in enumerate(config.values())) / 50


class _Stopwatch(SimulatedNode):
    def __init__(self) -> None:
        super().__init__(_bowl)
        self.built_at: list[float] = []

    def build(self, job: BuildJob) -> Build:
        self.built_at.append(time.perf_counter())
        return super().build(job)


def time_per_trial(folder: Path) -> None:
    """With workers that take no time, all of it is the coordinator's: proposing, committing and learning."""
    spec = write_spec(folder, {f"P{index}": range(10) for index in range(8)}, ["P0 + P1 <= 14", "P2 * P3 != 12"])
    simulate(spec, node := _Stopwatch(), 10_000 + _WINDOW, 0, folder / "farm.db")
    early, late = (
        1000 * (node.built_at[at + _WINDOW // 2] - node.built_at[at - _WINDOW // 2]) / _WINDOW for at in (1000, 10_000)
    )
    print(f"coordinator with auto: {early:.1f} ms a trial at 1,000 trials, {late:.1f} ms at 10,000")
    targets.at_most("time per trial, 10,000 over 1,000", late / early, 2)


def run_measured(command: Sequence[str | Path]) -> tuple[float, float]:
    """Wall seconds, and the peak resident memory in MiB."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peak_kib = 0
    while process.poll() is None:  # wait4 would report the largest descendant, which may be a worker
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        peak_kib = max([peak_kib, *(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))])
        time.sleep(0.005)
    if process.returncode:
        raise SystemExit(f"{command} ended with status {process.returncode}")
    return time.perf_counter() - start, peak_kib / 1024


def _medians(commands: Sequence[Sequence[str | Path]], rounds: int, fresh: Path | None = None) -> list[list[float]]:
    figures: list[list[tuple[float, float]]] = [[] for _ in commands]
    for _ in range(rounds):
        for command, its in zip(commands, figures, strict=True):
            if fresh is not None:
                fresh.unlink(missing_ok=True)
            its.append(run_measured(command))
    return [[statistics.median(column) for column in zip(*its, strict=True)] for its in figures]


def huge_space(folder: Path) -> None:
    specs = []
    for count in (3, 18):
        (place := folder / str(count)).mkdir()
        names = [f"P{index}" for index in range(count)]
        constraints = [f"{' + '.join(names)} <= {4 * count}", "P0 * P1 <= 24", "P2 % P1 == 0"]
        specs.append(write_spec(place, dict.fromkeys(names, range(1, 11)), constraints))
    db = folder / "farm.db"
    small, huge = _medians([[*FARM, "tune", spec, "--trials", "1", "--db", db] for spec in specs], 5, fresh=db)
    print(
        f"farm tune --trials 1: 10^3 configs {small[0]:.2f} s, {small[1]:.0f} MiB; "
        f"10^18 {huge[0]:.2f} s, {huge[1]:.0f} MiB"
    )
    targets.at_most("start-up time, 10^18 over 10^3", huge[0] / small[0], 1.2)
    targets.at_most("coordinator's memory, 10^18 over 10^3", huge[1] / small[1], 1.2)


def best_on_a_million(folder: Path) -> None:
    spec = write_spec(folder, {"X": range(10)})
    stores = []
    for count in (1000, 1_000_000):
        simulate(spec, SimulatedNode(_bowl), 10, 0, db := folder / f"{count}.db")
        with Database(Location.parse(db), writable=True) as database:
            storage, task_id = RunStorage(database, "trivial", "auto", 0, {}), tasks_with_winners(database)[0]["id"]
            measurement = Measurement("ok", (2.0, 2.1, 2.2))
            for start in range(0, count, 1000):
                candidates = (Candidate.of({"X": x}) for x in range(start, start + 1000))
                storage.commit(task_id, [Trial(candidate, "search", measurement) for candidate in candidates])
        stores.append(db)
    few, many = _medians([[*FARM, "best", "--db", db] for db in stores], 11)
    print(f"farm best: {few[0]:.3f} s on a thousand trials, {many[0]:.3f} s on a million")
    targets.at_most("farm best, a million over a thousand", many[0] / few[0], 1.5)
    command = [sys.executable, "-X", "importtime", "-m", "farm", "best", "--db", str(stores[0])]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    targets.at_most("imports of ray, optuna and torch", len(imported & {"ray", "optuna", "torch"}), 0)


@benchmark
def main() -> None:
    for part in (time_per_trial, huge_space, best_on_a_million):
        os.environ["FARM_CACHE"] = str(folder := new_folder())
        part(folder)
