import csv
import io
import json

import pandas as pd
import pytest

import farm
from farm.cli import app
from farm.db.database import Database
from farm.db.location import Location
from farm.db.run_storage import RunStorage
from farm.records.candidate import Candidate
from farm.records.device import Device, DeviceType
from farm.records.measurement import Measurement, Trial
from farm.records.task import Task
from farm.report.summary import summary

GPU = DeviceType(Device("cuda", "NVIDIA A100", "sm_80", "550", 1, {}), "nvrtc")
RESOURCES = {"registers": 40, "spill_store_bytes": 8, "spill_load_bytes": 4, "shared_bytes": 0}


def trial(rate, time_ms, purpose="search", error=None, **more):
    measurement = Measurement("wrong_result", error=error) if error else Measurement("ok", (time_ms,))
    return Trial(Candidate.of({"RATE": rate, "status": "=on", **more}), purpose, measurement, str(rate), RESOURCES)


def fill(url):
    """The fastest turns out wrong, and the second is timed again. A later run has another version and parameter."""
    with Database(Location.parse(url), writable=True) as database:
        storage = RunStorage(database, "k", "auto", 0, {})
        for size in (1, 2):
            trials = [trial(rate, rate * size) for rate in (0.25, 0.5, 1.5, 2.5)]
            trials += [trial(0.25, None, "confirm", "y[3] is 7"), trial(0.5, 0.6 * size, "confirm")]
            storage.commit(storage.open_task(Task("k", "aaa", "cuda", {"N": size}, GPU, {})), trials, None)
        storage = RunStorage(database, "k", "auto", 0, {})
        storage.commit(storage.open_task(Task("k", "bbb", "cuda", {"N": 1}, GPU, {})), [trial(9.5, 9.0, N=7)], None)


def test_filters_and_top(store_url):
    fill(store_url)

    def found(**keywords):
        return [(row["RATE"], row["time_ms"]) for row in farm.trials(db=store_url, **keywords)]

    assert found(top=2) == [(0.5, 0.6), (1.5, 1.5), (0.5, 1.2), (1.5, 3.0), (9.5, 9.0)]
    assert found(top=1, shape={"N": 1}, version="aa", device="a100") == [(0.5, 0.6)]
    assert found(run=2) == found(top=3, run=2) == [(9.5, 9.0)]
    assert found(status="wrong_result") == [(0.25, None)] * 2
    assert found(device="H100") == found(shape="N=3") == found(kernel="other") == []


def test_pandas_and_the_csv_have_the_same_columns(project, farm_here, capsys):
    fill("farm.db")
    frame = pd.DataFrame(farm.trials("k"))
    last = frame.iloc[-1]
    assert list(last[["status", "config.status", "N", "shape.N", "version"]]) == ["ok", "=on", 7, 1, "bbb"]
    assert (last["registers"], last["spill_bytes"], frame["RATE"].dtype) == (40, 12, float)
    assert app.main(["trials", "--csv"]) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert (list(rows[0]), [float(row["RATE"]) for row in rows]) == (list(frame), list(frame["RATE"]))
    assert (rows[0]["config.status"], rows[0]["N"], json.loads(rows[0]["shape"])) == ("'=on", "", {"N": 1})
    assert app.main(["trials", "--top", "1", "--version", "bbb"]) == 0
    title, _, line = capsys.readouterr().out.strip().splitlines()
    assert (title.endswith("version bbb"), line.split()[6:]) == (True, ["40", "12", "B", "N=7,RATE=9.5,status==on"])


def test_floats_stay_floats_through_an_import(project, farm_here, capsys):
    fill("other.db")
    app.main(["trials", "--t4", "--db", "other.db", "--version", "aaa", "--shape", "N=1"])
    project.write("t4.json", capsys.readouterr().out)
    project.write("table.csv", "RATE,time_ms,status\n-0.5,3,ok\n1e-05,4,ok\n")
    farm_here("import", "t4.json", "table.csv")
    assert {row["RATE"] for row in farm.trials()} == {0.25, 0.5, 1.5, 2.5, -0.5, 1e-05}


def test_a_summary_names_causes_and_the_parameter_that_matters(tmp_path):
    trials = [trial(rate, rate * (1 + idle / 1000), IDLE=idle) for rate in (0.5, 1.5, 4.0) for idle in range(3)]
    trials += [trial(9.0, None, error=f"y[{at}] is {at / 7}", IDLE=at) for at in range(3)]
    with Database(Location.parse(tmp_path / "farm.db"), writable=True) as database:
        storage = RunStorage(database, "k", "auto", 0, {})
        storage.commit(task_id := storage.open_task(Task("k", "v", "cuda", {}, GPU, {})), trials, None)
        _, cause, example, mattered = map(str.strip, summary(database, task_id))
    assert (cause, example) == ("3 wrong_result: y[0] is 0.0", "such as IDLE=0,RATE=9.0,status==on")
    assert (mattered.startswith("parameters that mattered: RATE 9"), "IDLE" in mattered) == (True, False)


def test_a_report_leaves_out_what_the_store_lacks(project, farm_here):
    project.write("table.csv", "RATE,time_ms,status\n0.5,3,ok\n1.5,4,ok\n0.25,5,ok\n")
    farm_here("import", "table.csv")
    farm_here("report", "--to", "r.html")
    page, _, rest = (project.folder / "r.html").read_text().partition('<script type="application/json" id="data">')
    page = page.partition("<body>")[2].lower()
    assert [
        word
        for word in ("sweep", "regression", ">gain", " gain", "fail", "shape", "transforms", "speed-up")
        if word in page
    ] == []
    ((name, values),) = json.loads(rest.partition("</script>")[0])["charts"]["1"]["parameters"]
    assert (name, [each[:2] for each in values]) == ("RATE", [["0.25", 5], ["0.5", 3], ["1.5", 4]])


def test_farm_device(project, farm_here, monkeypatch):
    fill("farm.db")
    monkeypatch.setenv("FARM_DEVICE", "emulator:sm_90")
    assert (farm_here("trials"), farm.trials()) == ([], [])
    assert len(farm_here("trials", "--device", "A100")) == len(farm.trials(device="cuda")) == 13
    for command in ("tune", "run", "show"):
        assert "FARM_DEVICE='emulator:sm_90' cannot run" in farm_here(command, project.spec(), status=2)
    with pytest.raises(
        farm.FarmError, match="FARM_DEVICE='emulator:sm_90' cannot run the target 'c'; use device='cpu'"
    ):
        farm.tune("spec.toml")
    table = project.write("L4.csv", "A,time_ms,status\n1,3,ok\n")
    assert farm_here("import", table)[0]["device"] == "L4"
    monkeypatch.setenv("FARM_DEVICE", "RTX 4090")
    assert farm_here("import", table)[0]["device"] == "RTX 4090"


@pytest.mark.parametrize(
    ("function", "keywords", "message"),
    [
        (farm.tune, {"trials": 0}, "trials= must be"),
        (farm.tune, {"time": "--soon"}, "time='--soon' is not a duration"),
        (farm.tune, {"shape": {"M": 1}}, "shape= names M"),
        (farm.tune, {"strategy": "best"}, "strategy='best' is unknown"),
        (farm.tune, {"db": "no/such/farm.db"}, "check db="),  # from the coordinator's thread
        (farm.best, {"nearest": True}, "nearest= needs a shape="),
        (farm.trials, {"top": 1, "status": "crash"}, "top= ranks .* status='crash'"),
    ],
)
def test_errors_name_keywords(project, farm_here, function, keywords, message):
    with pytest.raises(farm.FarmError, match=message):
        function(str(project.spec()), **keywords)
    assert "--top must be" in farm_here("trials", "--top", 0, status=2)
