"""`farm check SPEC`."""

LAUNCH = {"target": "cuda", "launch": {"block": ["THREADS"], "grid": ["ceil_div(N, THREADS)"]}}


def statuses(report):
    return {tuple(each["config"].values()): (each["status"], each["kind"]) for each in report["checks"]}


def test_each_config_of_a_cuda_kernel_is_judged_on_the_emulator(project):
    spec = project.spec("checked.cu", **LAUNCH, params={"MODE": [0, 1, 3, 4], "THREADS": [64]})
    report = project.json("check", spec, status=1)
    assert statuses(report) == {
        (0, 64): ("ok", None),
        (1, 64): ("fault", "bounds"),
        (3, 64): ("excluded", None),
        (4, 64): ("does_not_fit", None),
    }
    (fault,) = (each for each in report["checks"] if each["status"] == "fault")
    assert (fault["device"], fault["file"], fault["line"]) == ("emulator:sm_80", str(project.folder / "checked.cu"), 6)
    assert not (project.folder / "farm.db").exists()


def test_without_a_reference_the_majority_outvotes_the_default(project):
    params, constraints = {"MODE": [2, 0], "THREADS": [64, 128]}, ["MODE == 0 or THREADS == 64"]
    spec = project.spec("checked.cu", **LAUNCH, params=params, constraints=constraints, reference=None)
    report = project.json("check", spec, "--device", "emulator:sm_86", status=1)
    assert statuses(report) == {(2, 64): ("fault", "result"), (0, 64): ("ok", None), (0, 128): ("ok", None)}


def test_a_sample_is_stated(project):
    printed = project.farm("check", project.spec(params={"MICROSECONDS": list(range(1, 50))}), "--configs", 2).stdout
    assert "a sample of 2 of its 49 configs" in printed and printed.endswith("2 checks: 2 ok\n")


def test_bad_input(project):
    script = project.write("script.py", "")
    for arguments, message in (
        (["missing.py"], "missing.py does not exist"),
        ([script, "--device", "cuda"], "checked on the emulator"),
        ([script, "--device", "emulator:sm_80", "--device", "emulator:sm_1"], "is unknown"),
        ([project.spec(), "--device", "emulator:sm_80"], "cannot run the target 'c'"),
        ([project.spec(), "--", "word"], "only a script takes arguments"),
    ):
        assert message in project.farm("check", *arguments, status=2).stderr
