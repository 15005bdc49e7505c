"""What lets one coordinator feed many devices: proposals off the loop, group commits, turns and cancellation."""

import asyncio
import contextlib
import functools
import sqlite3
import threading
import time

from farm.db.run_storage import RunStorage
from farm.records.candidate import Candidate
from farm.search.strategies import Strategy
from farm.spec.loading import load_kernel
from farm.spec.problem import Problem
from farm.sweep import budget, config, session
from farm.sweep.session import sweep
from farm.tuning import race
from farm.tuning.executor_client import ExecutorClient
from farm.tuning.measurer import Measurer
from farm.tuning.options import SearchOptions
from farm.tuning.progress import TaskProgress
from farm.tuning.session import TuneOptions, tune
from farm.tuning.workloads import Workloads
from farm.workers.executors import executor_at
from tests.support.project import wait_until
from tests.support.simulation import InlineExecutor, SimulatedNode, write_spec
from tests.support.specs import write_toml


def executor(devices):
    return functools.partial(InlineExecutor, SimulatedNode(lambda macros: 1 + macros["X"]), devices=devices)


def stored(folder, query):
    with contextlib.closing(sqlite3.connect(folder / "farm.db")) as connection:
        return [value for (value,) in connection.execute(query)]


def tuned(folder, strategy, trials, devices):
    options = TuneOptions(db=folder / "farm.db", open_executor=executor(devices))
    outcome = tune(
        load_kernel(write_spec(folder, {"X": range(999)})), SearchOptions(strategy, 0, trials=trials), options
    )
    assert (outcome.error, outcome.results[0].config) == (None, {"X": 0})


def test_trials_are_stored_while_a_strategy_thinks(tmp_path):
    threads, told = set(), []

    class Waiting(Strategy):
        def start(self):
            threads.add(threading.current_thread())

        def propose(self):
            threads.add(threading.current_thread())
            wait_until(lambda: stored(tmp_path, "SELECT id FROM farm_trials"), 20, what="the default's trial")

        def tell(self, observation):
            threads.add(threading.current_thread())
            told.append(observation.candidate)

    tuned(tmp_path, Waiting(), 12, devices=1)
    assert (len(threads), len(told), len(set(told))) == (1, 12, 12)


def test_trials_share_commits_and_none_is_shown_before_its_own(tmp_path, monkeypatch):
    groups, shown, commit_together = [], [], RunStorage.commit_together
    monkeypatch.setattr(RunStorage, "commit_together", lambda its, new: groups.append(new) or commit_together(its, new))

    def show(_, trial, is_default):
        shown.append(trial.uid in stored(tmp_path, "SELECT uid FROM farm_trials"))

    monkeypatch.setattr(TaskProgress, "trial", show)
    tuned(tmp_path, "random", 120, devices=64)
    assert (shown, len(groups) < 30) == ([True] * 120, True)


def test_a_strategy_hears_results_before_its_budget_is_spent(tmp_path, monkeypatch):
    calls, send = [], InlineExecutor.send
    monkeypatch.setattr(InlineExecutor, "send", lambda *request: threading.Timer(0.1, send, request).start())

    class Counting(Strategy):
        def propose(self):
            calls.append("propose")

        def tell(self, observation):
            calls.append("tell")

    tuned(tmp_path, Counting(), 120, devices=256)
    assert calls.index("tell") <= 32


def test_a_large_sweep_opens_its_tasks_in_turns(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "_ROOM", 2)
    monkeypatch.setattr(config, "_CHECKED_AT_ONCE", 1)
    checked, check, most = set(), Problem.check, []

    def counting(problem):
        check(problem)
        checked.add(problem)
        most.append(sum(each.is_checked for each in checked))

    monkeypatch.setattr(Problem, "check", counting)
    shapes = [{"N": n} for n in (1, 2, 3, 0, 4, 5, 6, 7, 8)]
    spec = write_spec(tmp_path, {"X": range(9999)}, ["N > 0"], shapes=shapes)
    path = write_toml(tmp_path / "sweep.toml", specs=[spec.name], time=600, trials=5, strategy="random")
    summary = sweep(path, None, str(tmp_path / "farm.db"), tmp_path, False, time.monotonic(), executor(1))
    assert sorted(each.shape["N"] for each in summary["results"]) == list(range(1, 9))
    assert ["constraints at N=0" in each["message"] for each in summary["problems"]] == [True]
    assert max(most) <= 5  # twice the room, and the next


def test_when_time_is_short_each_task_has_its_turn(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "_ROOM", 2)
    monkeypatch.setattr(session, "_PREDICTORS_SHARE", 0)
    spec = write_spec(tmp_path, {name: range(100) for name in "XYZ"}, shapes=[{"N": n} for n in range(6)])
    path = write_toml(tmp_path / "sweep.toml", specs=[spec.name], time=9, strategy="grid")
    summary = sweep(path, None, str(tmp_path / "farm.db"), tmp_path, False, time.monotonic(), executor(1))
    assert [each.verdict for each in summary["results"]] == ["new"] * 6
    assert min(stored(tmp_path, "SELECT count(*) FROM farm_trials WHERE purpose = 'search' GROUP BY task_id")) > 8
    begun, ended = (stored(tmp_path, f"SELECT {at} FROM farm_runs ORDER BY id") for at in ("started_at", "ended_at"))
    assert min(ended) < begun[-1]


def test_a_cancelled_job_frees_its_device(project):
    kernel = load_kernel(project.spec(params={"MICROSECONDS": [100, 10**8]}, measure={"timeout_s": 200}))
    problem, plan = Problem(kernel, kernel.shapes(None)[0]), race.search_plan(None)

    async def main():
        with (
            contextlib.closing(ExecutorClient(kernel.target, None, executor_at(None), project.folder, print)) as client,
            contextlib.closing(Workloads(project.folder, client.forget)) as workloads,
        ):
            (pool,) = (await client.next_state()).pools.values()
            measurer = Measurer(client, problem, pool.device_type, workloads)
            quick, endless = [await measurer.build(Candidate.of({"MICROSECONDS": each})) for each in (100, 10**8)]
            await measurer.opened()
            hanging = asyncio.create_task(measurer.measure([endless], plan))
            await asyncio.sleep(0.5)
            hanging.cancel()
            return await asyncio.wait_for(measurer.measure([quick], plan), 60)

    assert [each.status for each in asyncio.run(main())] == ["ok"]
