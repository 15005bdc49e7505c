"""A spec with `dynamic`: what is measured, and what its export serves."""

import asyncio
import ctypes
import functools
import json
import sys

import numpy as np
import pytest

import farm
from farm.db import queries
from farm.db.database import Database
from farm.db.location import Location
from farm.export.ranges import stored_ranges
from farm.records.candidate import Candidate
from farm.records.device import DeviceType
from farm.records.errors import NoResultError
from farm.records.measurement import Measurement
from farm.runtime.sizing import takes
from farm.spec.loading import load_kernel
from farm.spec.problem import Problem
from farm.tuning.options import SearchOptions
from farm.tuning.ranges.range_tuner import RangeTuner
from farm.tuning.session import TuneOptions, tune
from farm.workers import host_cpu
from tests.support import standin, tools
from tests.support.kernel_specs import split_k_spec
from tests.support.project import DOUBLE_ARGS, stored, toml
from tests.support.simulation import InlineExecutor, SimulatedNode

ARGS = [*DOUBLE_ARGS, {"name": "n", "dtype": "int32", "value": "N"}]
NO_SHAPE = 1
WRONG = Measurement("wrong_result", error="off by one")


def any_size(project, **keys):
    usual = {"shapes": None, "dynamic": {"N": [1, 5000]}, "params": {"WAY": [0, 1, 2], "TILE": [8]}, "args": ARGS}
    return project.spec("any_size.c", **usual | keys)


class Exported:
    """Calls an export of `any_size` through `farm.load` and through its C dispatcher."""

    def __init__(self, folder):
        self.manifest, self._loaded = json.loads((folder / "kernel.json").read_text()), farm.load(folder)
        self._dispatch = ctypes.CDLL(str(folder / "kernel.so")).twice_dispatch

    def serves(self, size):
        x, y = np.arange(size, dtype=np.float32), np.full(size + 1, -1, np.float32)
        if (status := self._dispatch(ctypes.c_int64(size), y.ctypes, x.ctypes)) == NO_SHAPE:
            with pytest.raises(ValueError, match=f"N={size}"):
                self._loaded(x)
            assert (y == -1).all()
            return False
        assert status == 0
        np.testing.assert_array_equal(y, [*(2 * x), -1])
        np.testing.assert_array_equal(self._loaded(x), 2 * x)
        return True

    def first_choice(self, size):
        node = self.manifest["trees"][0]["tree"]
        while isinstance(node, dict):
            node = node["then" if size <= node["at_most"] else "else"]
        return self.manifest["winners"][node[0]]


def test_the_farm_chooses_shapes_and_the_export_serves_the_whole_range(project, farm_here):
    results = farm_here("tune", any_size(project), "--trials", 15, "--seed", 0)
    sizes = [each["shape"]["N"] for each in results]
    assert (len(sizes), sizes[0], sizes[-1]) == (5, 1, 5000)
    manifest = farm_here("export", "twice", "--to", "out")
    exported = Exported(project.folder / "out")
    assert all(map(exported.serves, [*range(1, 140), 1499, 1501, 4999, 5000]))
    assert not any(map(exported.serves, [0, 5001]))
    assert [exported.first_choice(size)["config"]["WAY"] for size in (2, 100, 4999)] == [0, 1, 2]
    checked = [{each["N"] for each in winner["checked_at"]} for winner in map(exported.first_choice, (1, 5000))]
    assert checked[0] >= {1, 2}
    assert checked[1] >= {4999, 5000}
    # Where a shape next to a change of winner is held out, the tree may be wrong there by a factor of 3.
    assert len(manifest["trees"][0]["held_out"]) == 3
    assert 0 <= manifest["expected_loss"] < 2.1
    assert "if (shape_N <= " in (project.folder / "out/dispatch.c").read_text()
    assert farm_here("export", "twice", "--to", "one", "--shape", "N=5000")["shape"] == {"N": 5000}
    assert farm_here("export", "twice", "--to", "one")["trees"]
    assert "would drop: N=1..5000" in farm_here("export", "twice", "--to", "one", "--shape", "N=1", status=2)
    farm_here("forget", "--run", 1, "--yes")
    assert stored(project, "SELECT count(*) FROM farm_tree_files") == [(0,)]


def test_a_binary_that_fails_at_an_untuned_shape_serves_only_where_it_passed(project, farm_here):
    keys = {"shapes": [{"N": 16}], "dynamic": {"N": [7, 16]}, "params": {"WAY": [3], "TILE": [8]}}
    farm_here("tune", any_size(project, **keys))
    (winner,) = farm_here("export", "twice", "--to", "out")["winners"]
    served = set(filter(Exported(project.folder / "out").serves, range(7, 17)))
    assert served == {each["N"] for each in winner["checked_at"]} >= {7, 8, 16}
    assert "N=9" in winner["failed_at"]

    farm_here("tune", any_size(project, **keys | {"params": {"WAY": [3, 1], "TILE": [8]}}))
    farm_here("export", "twice", "--to", "again")
    assert all(map(Exported(project.folder / "again").serves, range(7, 17)))
    (predicted,) = farm_here("best", "twice", "--shape", "N=9", "--device", "other", "--predict")
    assert [each["config"]["WAY"] for each in predicted["ranking"]] == [1]
    assert "outside the range" in farm_here("best", "twice", "--shape", "N=17", "--predict", status=2)


def test_a_sweep_fits_the_tree_to_what_it_finds(project, farm_here):
    def sweep(size, status, **changed):
        spec = any_size(project, **keys | {"shapes": [{"N": size}]} | changed)
        farm_here("sweep", project.write("night.toml", toml({"specs": [str(spec)], "time": "5m"})), status=status)

    keys = {"shapes": [{"N": 21}], "dynamic": {"N": [19, 21]}, "params": {"WAY": [4], "TILE": [8]}}
    sweep(21, 0)
    (tree,) = json.loads((project.folder / "night.summary.json").read_text())["trees"]
    assert (tree["kernel"], tree["dynamic"], tree["binaries"]) == ("twice", {"N": [19, 21]}, 1)
    sweep(20, 1)
    assert farm_here("export", "twice", "--to", "out")["header"] == "dispatch.h"
    assert list(map(Exported(project.folder / "out").serves, (19, 20, 21))) == [True, False, True]


class WrongAt(SimulatedNode):
    def __init__(self, size=None):
        super().__init__(lambda macros: 1)
        self.size = size

    def measure(self, job, device):
        is_wrong = job.workload.args[0].shape == (self.size,)
        return [WRONG] * len(job.builds) if is_wrong else super().measure(job, device)

    def verify(self, job, device):
        is_wrong = job.workload.args[0].shape == (self.size,)
        return {job.checks[0].data_set: WRONG} if is_wrong else super().verify(job, device)


def test_what_an_interrupted_run_finds_withdraws_the_last_tree(project, farm_here, monkeypatch):
    def tune_on(node, **keys):
        spec = any_size(project, shapes=[{"N": 16}], dynamic={"N": [7, 16]}, params={"WAY": [0], "TILE": [8]}, **keys)
        options = TuneOptions(open_executor=functools.partial(InlineExecutor, node))
        assert tune(load_kernel(spec), SearchOptions("grid", 0), options).error is None

    def served():
        with Database(Location.parse(None), writable=False) as database:
            manifest, _ = stored_ranges(database, queries.tasks_with_winners(database), describe, print)
        return [each["only"] for each in manifest["winners"]]

    def describe(row, files):
        return {"kernel": "twice", "target": "c", "evidence": "measured", "assumes": {"arch": ""}, "time_ms": 1}

    def interrupt(*_):
        raise asyncio.CancelledError

    tune_on(WrongAt())
    assert served() == [None]
    with monkeypatch.context() as patch:
        patch.setattr(RangeTuner, "_fill", interrupt)
        patch.setattr(RangeTuner, "_held_out", interrupt)
        tune_on(WrongAt(), constraints=["N != 8"])
        with pytest.raises(NoResultError, match="constraints have changed"):
            served()
        tune_on(WrongAt())
        assert served() == [None]
        tune_on(WrongAt(9))
    with pytest.raises(NoResultError, match="wrong at N=9"):
        served()
    tune_on(WrongAt(9))
    assert {"N": 7} in served()[0] and {"N": 9} not in served()[0]


def test_a_shape_at_which_no_launch_runs_is_not_served(project):
    launches = [{"entry": "whole", "args": ["y", "p", "x", "bias"], "when": "K != 17", "grid": [1], "block": ["M"]}]
    keys = {"shapes": [{"M": 4}], "dynamic": {"K": [16, 18]}, "params": {"SPLIT": [4], "FAULT": [0]}}
    problem = Problem(load_kernel(split_k_spec(project, launches=launches, **keys)), {"M": 4, "K": 16})
    sizing = problem.sizing({"SPLIT": 4, "FAULT": 0}, DeviceType(host_cpu.describe(), ""))
    assert [takes(sizing, {"K": size}) for size in (16, 17, 18)] == [True, False, True]


def test_constraints_decide_which_shapes_are_served(project, farm_here):
    keys = {"shapes": [{"N": 16}], "dynamic": {"N": [1, 30]}, "params": {"WAY": [3], "TILE": [4, 3]}}
    farm_here("tune", any_size(project, constraints=["N % TILE == 0", "N != 12"], **keys))
    farm_here("export", "twice", "--to", "out")
    served = set(filter(Exported(project.folder / "out").serves, range(1, 40)))
    assert served == {size for size in range(1, 31) if size != 12 and (size % 3 == 0 or size % 4 == 0)}


def test_every_shape_of_a_range_has_the_same_build_job(project):
    kernel, device = load_kernel(any_size(project)), DeviceType(host_cpu.describe(), "")
    first, second = (
        Problem(kernel, {"N": size}).build_job(Candidate.of({"WAY": 1, "TILE": 8}), device) for size in (7, 900)
    )
    assert first == second
    assert "N" not in {**first.macros, **first.withheld_macros}


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({"dynamic": {"N": [9, 3]}}, [], "[9, 3] is not a range"),
        ({"shapes": [{"N": 6000}]}, [], "N = 6000 is outside its `dynamic` range"),
        ({}, ["--shape", "N=6000"], "outside the range N=1..5000"),
        ({"entry": "twice{N}"}, [], "entry: it cannot use N"),
        ({"measure": {"threads": "min(N, 2)"}}, [], "measure.threads: it cannot use N"),
        ({"params": {"N": [1]}}, [], "N is more than one of"),
        ({"constraints": ["N > 9000"]}, [], "no shape of N=1..5000"),
    ],
)
def test_bad_input(project, farm_here, keys, options, message):
    assert message in farm_here("tune", any_size(project, **keys), *options, status=2)


GPU_CALLS = """
import ctypes, farm, numpy as np
from tests.support.device import driver, pointer, to_device, to_host
loaded, dispatch = farm.load("out"), ctypes.CDLL("out/kernel.so").twice_dispatch
for rows, depth in (3, 16), (3, 17), (4, 16):
    a, x = np.arange(rows * depth, dtype=np.float32).reshape(rows, depth) % 7, np.arange(depth, dtype=np.float32)
    y, *inputs = (to_device(each, 0) for each in (np.zeros(rows, np.float32), a, x))
    with driver().visiting(0):
        shape = ctypes.c_int64(rows), ctypes.c_int64(depth)
        assert dispatch(*shape, pointer(y), pointer(inputs[0]), ctypes.c_float(2), pointer(inputs[1]), None) == 0
    print(np.array_equal(loaded(a, x), 1.5 * a @ x), np.array_equal(to_host(y), 2 * a @ x))
"""


def test_launches_structs_and_workspaces_follow_the_shape(project, farm_here):
    geometry, is_split = {"grid": [1], "block": ["M"], "shared_bytes": "4 * K"}, "K > 16"
    launches = [
        {"entry": "whole", "args": ["y", "p", "x", "bias"], "when": f"not {is_split}", **geometry},
        {"entry": "split", "args": ["parts", "p", "x"], "when": is_split, "grid": [1, "SPLIT"], "block": ["M"]},
        {"entry": "merge<SPLIT>", "args": ["y", "parts", "p.gain", "bias"], "when": is_split, **geometry},
    ]
    keys = {"shapes": [{"M": 4, "K": 18}], "dynamic": {"M": [3, 4], "K": [16, 18]}, "launches": launches}
    spec = split_k_spec(project, params={"SPLIT": [4], "FAULT": [0]}, **keys)
    farm_here("tune", spec, "--device", "emulator:sm_86")
    farm_here("export", "twice", "--to", "out")
    assert (
        project.farm("-c", GPU_CALLS, program=[sys.executable], env=standin.environment()).stdout == "True True\n" * 3
    )


@pytest.mark.parametrize(("target", "options"), [("c", {}), ("cuda", {"device": "emulator:sm_86"})])
def test_a_generated_operator_takes_its_rows_at_run_time(project, target, options):
    keys = {
        "name": "product",
        "target": target,
        "op": "matmul",
        "shapes": [{"N": 24, "K": 9}],
        "dynamic": {"M": [1, 6]},
    }
    (result,) = farm.tune(keys, shape={"M": 4}, trials=1, db=project.folder / "farm.db", **options)
    product, generator = farm.load(result), np.random.default_rng(0)
    for rows in 1, 5, 6:
        a, b = generator.random((rows, 9), np.float32), generator.random((9, 24), np.float32)
        np.testing.assert_allclose(product(a, b), a @ b, rtol=1e-5)
    with pytest.raises(ValueError, match="M=7 is outside the range"):
        product(np.ones((7, 9), np.float32), b)
    (predicted,) = farm.best("product", shape={"M": 3}, predict=True, db=project.folder / "farm.db")
    assert (predicted.evidence, predicted.config) == ("predicted", result.config)


def test_a_python_function_whose_shape_must_be_solved_for(project, farm_here):
    project.write("pairs.py", "def pairs(x, *, FIRST):\n    return x[FIRST:-1:2] + x[1 - FIRST : -1 : 2]\n")
    args = [{"name": "x", "dtype": "int32", "shape": ["2 * N + 1"]}, {**DOUBLE_ARGS[0], "dtype": "int32"}]
    keys = {"name": "pairs", "target": "python", "source": "pairs.py", "entry": "pairs", "params": {"FIRST": [0]}}
    farm_here(
        "tune", project.write("spec.toml", toml(keys | {"args": args, "dynamic": {"N": [1, 4]}})), "--shape", "N=4"
    )
    assert farm_here("export", "pairs", "--to", "out")["entry"] == "pairs_choose"
    pairs = farm.load(project.folder / "out")
    assert [pairs(np.arange(size, dtype=np.int32)).tolist() for size in (3, 7)] == [[1], [1, 5, 9]]
    with pytest.raises(ValueError, match="is 6 at no N"):
        pairs(np.arange(6, dtype=np.int32))
    tools.require("cc")
    project.farm("-shared", "-fPIC", "-Wall", "-Werror", "out/dispatch.c", "-o", "choose.so", "-lm", program=["cc"])
    choose = ctypes.CDLL(str(project.folder / "choose.so")).pairs_choose
    assert [choose(ctypes.c_int64(size), None) for size in (0, 1, 4, 5)] == [-1, 0, 0, -1]
