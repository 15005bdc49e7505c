"""`farm sweep` on real kernels, night after night."""

import json
import re
import time

import pytest

from tests.support.project import KERNELS, toml, wait_until

# Its pace comes from a file that is no part of the source, as a driver's would.
OUTSIDE = """
#include <stdio.h>
static int pace(void) {
    static int us;
    if (!us) fscanf(fopen(PATH, "r"), "%d", &us);
    return us;
}
#define MICROSECONDS pace()
"""


def sweep_file(project, **keys):
    return project.write("nightly.toml", toml({"specs": ["*.toml"], "time": "2m"} | keys)).name


def verdicts(results):
    return {each["kernel"]: (each["verdict"], list(each["changed"]), each["compared"]) for each in results}


def test_two_nights_with_a_policy(project):
    paced = (KERNELS / "paced.c").read_text()

    def edit(edited, mended, outside):
        for name, factor in (("edited", edited), ("mended", mended)):
            project.write(f"{name}.c", f"#define MICROSECONDS X * {factor}\n{paced}")
        project.write("pace", str(outside))
        # The machine's change of pace favours another config, which makes up for the edit.
        pace = f"#undef MICROSECONDS\n#define MICROSECONDS {edited} * (X ? 900 - pace() : 480)\n"
        project.write("masked.c", OUTSIDE.replace("PATH", json.dumps(str(project.folder / "pace"))) + pace + paced)

    edit(1, 1.3, 400)
    project.write("outside.c", OUTSIDE.replace("PATH", json.dumps(str(project.folder / "pace"))) + paced)
    for name in ("edited", "mended"):
        project.spec(f"{name}.c", f"{name}.toml", name=name, params={"X": list(range(900, 250, -100))})
    project.spec("masked.c", "masked.toml", name="masked", params={"X": [0, 1]})
    project.spec("outside.c", "outside.toml", name="outside")
    project.spec(file="steady.toml", name="steady", params={"MICROSECONDS": list(range(1200, 250, -100))})
    project.write("broken.toml", "name = ")
    project.spec("faulty.c", "hopeless.toml", name="hopeless", params={"FAULT": ["segfault", "half"]})
    file = sweep_file(project, specs=["*.toml", "gone/*.toml"], policy="p.pt")

    done = project.farm("sweep", file, "--json", status=1)
    assert {each["verdict"] for each in json.loads(done.stdout)} == {"new"}
    summary = json.loads((project.folder / "nightly.summary.json").read_text())
    assert (summary["outcome"], summary["exit_status"], summary["results"]) == ("done", 1, json.loads(done.stdout))
    causes = ["'gone/*.toml' matches no file", "broken.toml: not valid TOML", "hopeless.toml: hopeless N=1000 on"]
    assert all(cause in each["message"] for cause, each in zip(causes, summary["problems"], strict=True))
    assert (summary["policy"]["replaced"], (project.folder / "p.pt").exists()) == (True, True)

    edit(1.15, 1, 480)
    assert verdicts(project.json("sweep", file, status=3)) == {
        "edited": ("regression", ["source"], "side by side"),
        "masked": ("regression", ["source"], "side by side"),
        "mended": ("gain", ["source"], "side by side"),
        "outside": ("regression", [], "with the stored time"),
        "steady": ("same", [], "with the stored time"),
    }
    assert summary["policy"]["name"] in {trial["policy"] for trial in project.searched()}
    assert len(project.searched("steady")) == 10
    policy = json.loads((project.folder / "nightly.summary.json").read_text())["policy"]
    assert (
        policy["replaced"]
        == (policy["score"] >= policy["previous_score"])
        == (policy["name"] != summary["policy"]["name"])
    )


def test_a_regression_stays_open_until_it_is_undone_or_accepted(project, farm_here):
    def night(status=0, **paces):
        for name, microseconds in paces.items():
            project.write(f"{name}.c", f"#define MICROSECONDS {microseconds}\n{(KERNELS / 'paced.c').read_text()}")
            project.spec(f"{name}.c", f"{name}.toml", name=name)
        project.farm("sweep", sweep_file(project), status=status)
        found = json.loads((project.folder / "nightly.summary.json").read_text())["open_regressions"]
        farm_here("report", "--to", "r.html")
        assert f"<b>{len(found)}</b> regression" in (project.folder / "r.html").read_text()
        return {each["kernel"]: (each["found_by_sweep"], round(each["ratio"], 1)) for each in found}

    assert night(kept=400, undone=400) == {}
    assert night(3, kept=800, undone=800) == {"kept": (2, 2.0), "undone": (2, 2.0)}
    assert night(undone=600) == {"kept": (2, 2.0), "undone": (2, 1.5)}
    assert [each["kernel"] for each in farm_here("accept", "kept")] == ["kept"]
    farm_here("accept", "kept", status=1)
    assert night(undone=400) == {}


def test_it_is_alone_carries_on_when_killed_and_ends_on_time(project, farm_here):
    project.spec(params={"MICROSECONDS": list(range(300, 9000))}, shapes=[{"N": 10}, {"N": 20}])
    first = project.start("sweep", file := sweep_file(project, time="18s"))
    wait_until(lambda: (project.folder / "nightly.summary.json").exists() and len(farm_here("trials")) > 6)
    assert re.search(r"already running.*sweep 1, begun on \S+ at", project.farm("sweep", file, status=2).stderr)
    first.kill()
    first.communicate()
    wait_until(lambda: not project.processes(), 10)
    # Neither a reference that hangs nor candidates that do may take the others' time.
    project.write("stuck.py", "import time\ndef twice(x):\n    time.sleep(99)\n")
    project.spec(file="a.toml", name="stuck", reference="stuck.py:twice", shapes=[{"N": n} for n in range(1, 7)])
    project.spec(file="b.toml", name="z", params={"MICROSECONDS": [300, *range(10**8, 10**8 + 9)]})
    before, began = farm_here("trials"), time.monotonic()
    done = project.farm("sweep", file, "--json", status=1)
    summary = json.loads((project.folder / "nightly.summary.json").read_text())
    assert (summary["sweep"], summary["spent_s"] > time.monotonic() - began) == (1, True)
    assert time.monotonic() - began < 18 + 4  # the slack is for a loaded machine
    assert [each["shape"]["N"] for each in json.loads(done.stdout)] == [10, 20, 1000]
    assert {problem["spec"] for problem in summary["problems"]} == {"a.toml"}
    trials = farm_here("trials")
    searched = [str((trial["shape"], trial["config"])) for trial in trials if trial["purpose"] == "search"]
    assert (trials[: len(before)], len(set(searched))) == (before, len(searched))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"time": None}, "time: this key is required"),
        ({"time": "soon"}, "time: 'soon' is not a duration"),
        ({"specs": []}, "specs:"),
        ({"trials": 0}, "trials:"),
        ({"regression": 5}, 'write 5% as 0.05 or "5%"'),
        ({"regresion": 0.1}, "did you mean regression?"),
        ({"strategy": "tpe", "policy": "p.pt"}, "uses no policy"),
        ({"policy": "nowhere/p.pt"}, "not a folder"),
        ({"policy": "nightly.toml"}, "cannot use the policy"),
    ],
)
def test_a_bad_sweep_file(project, farm_here, keys, cause):
    assert cause in farm_here("sweep", sweep_file(project, **keys), status=2)
    summary = json.loads((project.folder / "nightly.summary.json").read_text())
    assert (summary["exit_status"], cause in summary["problems"][0]["message"]) == (2, True)
