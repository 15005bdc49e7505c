"""`farm status` and a sweep's device hours, on the real dispatcher with simulated nodes."""

import concurrent.futures
import dataclasses
import json
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import update

from farm.cli import app, output
from farm.db import tables
from farm.db.database import Database
from farm.db.location import Location
from farm.db.run_storage import RunStorage
from farm.records.device import DeviceId
from farm.records.measurement import Measurement
from farm.results.status import status
from farm.spec.loading import load_kernel
from farm.sweep.session import sweep
from farm.tuning import device_use, heartbeat
from farm.tuning.options import SearchOptions
from farm.tuning.session import TuneOptions, tune
from tests.support.project import toml, wait_until
from tests.support.simulation import SimulatedNode, dispatched, write_spec


class Node(SimulatedNode):
    """A timing takes `job_s`, X=3 crashes, and while `is_held` is clear, the timings after the first `free` wait."""

    def __init__(self, job_s=0.01, free=10**9):
        super().__init__(lambda macros: 1 + abs(macros["X"] - 8) / 4)
        self.job_s, self.free, self.goes_on, self.busy_s = job_s, free, threading.Event(), {}

    def measure(self, job, device):
        self.free -= 1
        if self.free < 0:
            self.goes_on.wait(30)
        time.sleep(self.job_s)
        self.busy_s[device.uid] = self.busy_s.get(device.uid, 0) + self.job_s
        crash = Measurement("crash", error="died of \x1b[2J SIGSEGV\0", conditions={"node": "node"})
        found = super().measure(job, device)
        return [crash if build.resources["X"] == 3 else each for build, each in zip(job.builds, found, strict=True)]


def read(url, last=3):
    with Database(Location.parse(url), writable=False) as database:
        return status(database, last)


def test_a_run_is_seen_while_it_runs_and_afterwards(tmp_path, store_url, monkeypatch, capsys):
    monkeypatch.setattr(heartbeat, "BEAT_S", 0.05)
    monkeypatch.setattr(app.signal, "signal", lambda *_: None)
    node, spec = Node(free=8), write_spec(tmp_path, {"X": range(20)})
    options = TuneOptions(db=store_url, open_executor=dispatched(node, devices=2))
    with concurrent.futures.ThreadPoolExecutor() as threads:
        outcome = threads.submit(tune, load_kernel(spec), SearchOptions("grid", 0), options)
        try:
            wait_until(lambda: any(task["failed"] for run in read(store_url)["runs"] for task in run["open_tasks"]))
            found = read(store_url)
            assert app.main(["status", "--db", store_url]) == 0
        finally:
            node.goes_on.set()
    (run,), (failure,), text = found["runs"], found["failures"], capsys.readouterr().out
    assert (run["state"], run["name"], run["tasks"], run["tasks_done"], run["failed"]) == (
        "running",
        "trivial",
        1,
        0,
        1,
    )
    assert 0 < run["progress"] < 0.5 and 0 < run["trials"] <= 8
    assert [(each["index"], each["held"]) for each in found["devices"]] == [(0, True), (1, True)]
    assert (failure["config"], failure["status"], failure["node"]) == ({"X": 3}, "crash", "node")
    assert "running" in text and "all 2" in text and "X=3" in text and "\x1b" not in text

    assert outcome.result().error is None
    assert app.main(["status", "--db", store_url, "--json"]) == 0
    (run,), devices = (found := json.loads(capsys.readouterr().out))["runs"], found["devices"]
    assert (run["state"], run["progress"], run["trials"], run["tasks_done"], run["open_tasks"]) == (
        "done",
        1,
        20,
        1,
        [],
    )
    assert all(node.busy_s[each["uid"]] <= each["busy_s"] + 1e-3 <= each["held_s"] + 2e-3 for each in devices)
    assert read(store_url, last=0)["runs"] == []


def test_a_run_that_stops_beating_is_silent(store_url):
    assert read(store_url)["runs"] == []
    with Database(Location.parse(store_url), writable=True) as database:
        for name in ("killed", "alive", "failed"):
            storage = RunStorage(database, name, "auto", 0, {})
        storage.end("error", {"error": "no device\0"})
        long_ago = update(tables.runs).values(seen_at=datetime.now(UTC) - timedelta(minutes=5))
        database.transact(lambda connection: connection.execute(long_ago.where(tables.runs.c.kernel == "killed")))
    runs = read(store_url)["runs"]
    assert [(run["name"], run["state"]) for run in runs] == [
        ("alive", "running"),
        ("failed", "error"),
        ("killed", "silent"),
    ]
    assert runs[1]["error"].startswith("no device") and 295 < runs[2]["age_s"] < 330
    assert [run["name"] for run in read(store_url, last=1)["runs"]] == ["alive", "failed"]


def test_a_device_counts_once_and_only_while_it_is_held(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(device_use, "time", dataclasses.make_dataclass("Clock", ["monotonic"])(lambda: now[0]))
    use, (a, b) = device_use.DeviceUse(), (DeviceId("n", "node", index, "") for index in range(2))
    use.hold("c", {a: "gpu", b: "gpu"})
    use.hold("python", {a: "gpu"})
    now[0] += 100
    use.add_job(a, "gpu", "k", 90)
    use.add_job(b, "gpu", "l", 25)
    assert [(each["busy"], each["recently_busy"]) for each in use.devices()] == [(0.9, 0.9), (0.25, 0.25)]
    use.hold("c", {})
    now[0] += 100
    use.add_job(a, "gpu", "k", 10)
    assert [(each["busy"], each["recently_busy"]) for each in use.devices()] == [(0.5, 0.1), (0.25, None)]
    assert use.by_name() == {"gpu": {"devices": 2, "offered_s": 300, "busy_s": 125, "kernels": {"k": 100, "l": 25}}}


def test_a_sweep_says_what_each_kernel_gained_for_its_device_hours(tmp_path, capsys):
    def night(**values):
        for name, its in values.items():
            (folder := tmp_path / name).mkdir(exist_ok=True)
            spec = write_spec(folder, {"X": its})
            spec.write_text(spec.read_text().replace('"trivial"', f'"{name}"'))
        (file := tmp_path / "nightly.toml").write_text(toml({"specs": ["*/*.toml"], "time": "1m", "strategy": "grid"}))
        node, began = Node(job_s=0.002), time.monotonic()
        summary = sweep(file, None, str(tmp_path / "farm.db"), tmp_path, False, began, dispatched(node, devices=1))
        assert sum(node.busy_s.values()) <= 3600 * summary["busy_hours"] <= 3600 * summary["device_hours"]
        assert 3600 * summary["device_hours"] < time.monotonic() - began
        assert sum(each["device_hours"] for each in summary["kernels"]) == pytest.approx(summary["device_hours"])
        assert summary["devices"]["simulated"]["trials"] == sum(each["trials"] for each in summary["kernels"])
        output.print_sweep(summary, as_json=False)
        return {each["kernel"]: (each["trials"], each["gain"], *each["gain_over"]) for each in summary["kernels"]}

    assert night(one=[0, 4], other=[8, 4]) == {"one": (2, 1.5, "default"), "other": (2, 1, "default")}
    assert night(one=[0, 4, 8]) == {"one": (1, 2, "previous winner"), "other": (0, 1, "previous winner")}
    assert "2.00x over the previous winner" in capsys.readouterr().out
    runs = read(tmp_path / "farm.db")["runs"]
    assert [
        (run["command"], run["id"], run["state"], run["trials"], run["tasks_done"], run["tasks"]) for run in runs
    ] == [
        ("sweep", 2, "done", 1, 2, 2),
        ("sweep", 1, "done", 4, 2, 2),
    ]
