"""`farm best --predict`, and the training of what it asks."""

import functools
import json
import math
import sys
import tomllib

import pytest

import farm
from farm.cli import app
from farm.spec.loading import load_kernel
from farm.tuning.options import SearchOptions
from farm.tuning.session import TuneOptions, tune
from tests.support import waves
from tests.support.project import toml
from tests.support.simulation import InlineExecutor, SimulatedNode, write_spec


@pytest.fixture
def imported(project, farm_here):
    project.write("waves/gpu.csv", waves.as_csv(30))
    farm_here("import", "waves/gpu.csv", "--shape-columns", "H,W")


def test_from_a_table_to_a_prediction(project, farm_here, imported, capsys):
    results = [farm.best("waves", shape=shape, predict=True)[0] for shape in waves.shapes(20, seed=1)]
    assert waves.loss([(each.shape, each.config) for each in results]) < 0.02
    (tuned,) = farm.best("waves", shape=waves.shapes(1)[0], predict=True)
    assert (tuned.evidence, tuned.keys() - results[0].keys()) == ("imported", set())

    (result,) = farm_here("best", "--shape", "W=700,H=9", "--device", "Other GPU", "--predict")
    assert (result["shape"], result["device"], result["evidence"]) == ({"H": 9, "W": 700}, "Other GPU", "predicted")
    assert [result[key] for key in ("time_ms", "speedup", "confirmed", "checked_on")] == [None, None, False, []]
    assert result["predicted_from"] == {"tasks": 30, "trials": 180, "devices": ["gpu"], "evidence": "imported"}
    assert (result["ranking"][0]["config"], len(result["ranking"])) == (result["config"], 6)
    assert app.main(["best", "waves", "--shape", "H=9,W=700", "--predict"]) == 0
    assert "(predicted)" in (text := capsys.readouterr().out) and "measured" not in text
    with pytest.raises(farm.FarmError, match="is predicted"):
        farm.load(results[0])

    # A config that goes wrong at any shape is never predicted, and the process's cache hears of it.
    best = results[0].config
    project.write("waves/gpu.csv", f"H,W,ROWS,WIDTH,time_ms,status\n1,1,{best['ROWS']},{best['WIDTH']},,wrong_result\n")
    farm_here("import", "waves/gpu.csv", "--shape-columns", "H,W")
    assert best not in [each["config"] for each in farm.best(shape=results[0].shape, predict=True)[0].ranking]


def test_bad_questions(farm_here, imported):
    for arguments, cause in [
        ([], "needs a --shape or a --device"),
        (["--shape", "H=3"], "lacks W"),
        (["--shape", "H=3,W=4,Q=1"], "names a variable that waves lacks"),
        (["--shape", "H=0,W=4"], "above 0"),
        (["--shape", "H=3,W=4", "--nearest"], "choose one of"),
    ]:
        assert cause in farm_here("best", "waves", "--predict", *arguments, status=2)
    assert farm_here("best", "wave", "--predict", "--shape", "H=3", status=1) == []


def test_a_prediction_meets_the_constraints_and_a_sweep_retrains(project, farm_here):
    constraints = ["N % MICROSECONDS == 0 or N < 1000"]
    params = {"MICROSECONDS": [900, 300, 600, 1700]}
    project.spec(shapes=[{"N": 100}, {"N": 200}], params=params, constraints=[*constraints, "MICROSECONDS < N + 900"])
    project.write("nightly.toml", toml({"specs": ["spec.toml"], "time": "2m"}))
    project.farm("sweep", "nightly.toml")
    (trained,) = json.loads((project.folder / "nightly.summary.json").read_text())["predictors"]
    assert (trained["kernel"], trained["held_out"], trained["loss"]) == ("twice", 2, 0)

    def predicted(size, **options):
        return [
            each["config"]["MICROSECONDS"]
            for each in farm_here("best", "twice", "--shape", f"N={size}", "--predict", **options)
        ]

    assert (predicted(150), predicted(3400), predicted(1001, status=1)) == ([300], [1700], [])
    assert farm_here("best", "twice", "--shape", "N=100", "--predict")[0]["evidence"] == "measured"


def test_a_generated_kernels_prediction_is_in_the_space_of_its_shape(project, farm_here):
    spec = {"name": "mm", "target": "c", "op": "matmul", "shapes": [{"M": 48, "N": 64, "K": 32}]}
    project.farm("tune", project.write("mm.toml", toml(spec)), "--trials", 2)
    (result,) = farm_here("best", "mm", "--shape", "M=1,N=3", "--predict")
    space = farm_here("show", "mm.toml", "--shape", "M=1,N=3,K=32", "--space")["params"]
    assert result["config"].keys() == space.keys()
    assert all(value in space[name] for name, value in result["config"].items())


def test_training_is_stored_and_reported(project, farm_here, store_url, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    for count in (4, 16):
        farm_here(
            "import", project.write("waves/gpu.csv", waves.as_csv(count)), "--shape-columns", "H,W", "--db", store_url
        )
        before = farm_here("best", "--shape", "H=9,W=700", "--predict", "--db", store_url)
        (trained,) = farm_here("train", "--db", store_url)["predictors"]
        assert farm_here("best", "--shape", "H=9,W=700", "--predict", "--db", store_url) == before
    assert (trained["tasks"], trained["held_out"], trained["held_out_by"]) == (16, 16, "shape")
    assert trained["loss"] < trained["nearest_loss"]
    farm_here("report", "--to", "r.html", "--db", store_url)
    section = (project.folder / "r.html").read_text().partition('id="prediction-table"')[2].partition("</table>")[0]
    assert (section.count("<td>waves</td>"), f">{trained['loss']:.1%}<" in section) == (2, True)


def test_functions_among_the_constraints_hold_at_untuned_shapes(project, farm_here, capsys):
    def tuned(*constraints):
        keys = tomllib.loads(write_spec(project.folder, {"X": [1, 3, 8]}, shapes=[{"N": 24}, {"N": 48}]).read_text())
        executor = functools.partial(InlineExecutor, SimulatedNode(lambda macros: 8 / macros["X"]))
        kernel = load_kernel(keys | {"constraints": list(constraints)})
        assert tune(kernel, SearchOptions("grid", 0), TuneOptions(db="farm.db", open_executor=executor)).error is None

    def answers(size):
        found = (farm_here("best", "trivial", "--shape", f"N={size}", how) for how in ("--predict", "--nearest"))
        return [result["config"]["X"] for (result,) in found]

    tuned(lambda X, N: N % X == 0)
    assert [answers(size) for size in (32, 33, 35)] == [[8, 8], [3, 3], [1, 1]]
    tuned(lambda X, N: math.log2(N) > math.log2(X))
    for how in ("--predict", "--nearest"):
        assert app.main(["best", "trivial", "--shape", "N=33", how]) == 0
        assert "<lambda>(X, N) cannot be written as an expression" in capsys.readouterr().err
