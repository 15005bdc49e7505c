"""`tune` on the scheduler, with simulated workers; and what a program may pass to it as objects."""

import functools
import re
import sys

import farm
from farm.db import queries
from farm.db.database import Database
from farm.db.location import Location
from farm.search.strategies import Candidate, Strategy
from farm.spec.loading import load_kernel
from farm.tuning import session
from farm.tuning.options import SearchOptions
from farm.tuning.session import TuneOptions, tune
from farm.workers.executors.messages import Fatal
from tests.support.simulation import InlineExecutor, SimulatedNode, write_spec


class Recording(SimulatedNode):
    def __init__(self):
        super().__init__(lambda macros: 1 + abs(macros["X"] - 5) / 10)
        self.searched = []

    def measure(self, job, device):
        self.searched += [job.builds[0].resources["N"]] * (job.plan.best_ms is not None)
        return super().measure(job, device)


def tuned(tmp_path, open_executor, **budget):
    spec = write_spec(tmp_path, {"X": range(100_000 if "time_s" in budget else 40)}, shapes=[{"N": 1}, {"N": 2}])
    options = TuneOptions(db=tmp_path / "farm.db", open_executor=open_executor, show_progress=True)
    outcome = tune(load_kernel(spec), SearchOptions("grid", 0, **budget), options)
    with Database(Location.parse(options.db), writable=False) as database:
        trials = [row for row in queries.trial_log(database, "trivial", None, None) if row["purpose"] == "search"]
    return outcome, [[row["config"]["X"] for row in trials if row["shape"] == {"N": n}] for n in (1, 2)]


def test_two_devices_tune_two_shapes_at_once(tmp_path, monkeypatch):
    async def with_all_data(run, workloads, prepare=session._TuneRun.prepare):
        """Making data pauses for any timing on this machine, which could outlast the first shape's search."""
        await prepare(run, workloads)
        for problem in run._problems:
            await workloads.prepare(problem)

    monkeypatch.setattr(session._TuneRun, "prepare", with_all_data)
    outcome, tried = tuned(tmp_path, functools.partial(InlineExecutor, node := Recording(), devices=2), time_s=1.5)
    assert [(each.shape, each.config) for each in outcome.results] == [({"N": n}, {"X": 5}) for n in (1, 2)]
    assert sum(map(int.__ne__, node.searched, node.searched[1:])) > 10
    assert all(20 < len(its) < 100_000 for its in tried)


def test_a_lost_executor_is_replaced_and_the_budgets_carry_on(tmp_path, capsys):
    node, executors = Recording(), []

    class Dying(InlineExecutor):
        def send(self, request):
            if len(executors) == 1 and len(node.searched) >= 8:
                self.deliver(Fatal("the cluster is gone"))
            else:
                super().send(request)

    def open_executor(start, deliver):
        executors.append(Dying(node, start, deliver))
        return executors[-1]

    outcome, tried = tuned(tmp_path, open_executor, trials=20)
    assert (outcome.error, len(executors), list(map(sorted, tried))) == (None, 2, [list(range(20))] * 2)
    assert [each.config for each in outcome.results] == [{"X": 5}] * 2
    assert "the cluster is gone" in capsys.readouterr().err


def test_an_error_at_a_later_shape_costs_the_earlier_ones_nothing(tmp_path):
    (tmp_path / "reference.py").write_text("def f(n):\n    return [1 / (2 - int(n))]\n")
    args = [
        {"name": "y", "dtype": "float32", "shape": [1], "role": "out"},
        {"name": "n", "dtype": "int8", "value": "N"},
    ]
    keys = {"shapes": [{"N": n} for n in (1, 2, 3)], "reference": "reference.py:f", "args": args}
    options = TuneOptions(db=tmp_path / "farm.db", open_executor=functools.partial(InlineExecutor, Recording()))
    outcome = tune(load_kernel(write_spec(tmp_path, {"X": range(300)}, **keys)), SearchOptions("grid", 0), options)
    assert "ZeroDivisionError" in str(outcome.error)
    assert [(each.shape, each.config, each.confirmed) for each in outcome.results] == [({"N": 1}, {"X": 5}, True)]


def test_progress_counts_valid_configs_and_shows_no_speed_up(tmp_path, capsys):
    spec = write_spec(tmp_path, {"X": range(10), "N": range(10)}, ["X + N == 5"])
    options = TuneOptions(None, None, None, tmp_path / "farm.db", True, functools.partial(InlineExecutor, Recording()))
    tune(load_kernel(spec), SearchOptions("auto", 0, trials=200), options)
    shown = capsys.readouterr().err
    assert ": 6 configs\n" in shown and "  6 trials in" in shown and "  best " in shown
    assert "x " not in shown.partition("configs")[2]


def test_a_terminal_gets_a_bar_for_each_task(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    tuned(tmp_path, functools.partial(InlineExecutor, Recording(), devices=2), time_s=0.5)
    shown = capsys.readouterr().err
    assert re.search(r"N=1 .*━.* of 0.5 s; best .*\nN=2 .*━", shown), shown
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")  # the cursor is back


class Downwards(Strategy):
    def start(self):
        self.left = list(self.setting.space.parameters["STEP"].values)

    def propose(self):
        return Candidate.of({"STEP": self.left.pop()}) if self.left else None


def test_a_strategy_as_an_object(project):
    args = [{"name": name, "dtype": "int32", "shape": [4], "role": role} for name, role in (("y", "out"), ("x", "in"))]
    code = "void step(int *y, const int *x) { for (int i = 0; i < 4; i++) y[i] = x[i] + STEP; }"
    spec = farm.Spec(
        name="step",
        target="c",
        entry="step",
        code=code,
        params={"STEP": range(1, 5)},
        args=args,
        reference=lambda x: x + 3,
    )
    (result,) = farm.tune(spec, strategy=Downwards(), trials=3, db=project.folder / "farm.db")
    assert result.config == {"STEP": 3}
    assert {(each["config"]["STEP"], each["strategy"]) for each in project.searched()} == {
        (step, "Downwards") for step in (1, 4, 3)
    }
