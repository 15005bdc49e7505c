"""Unchanged Triton scripts, tuned on the emulator, and their winners in production."""

import json
import shutil
import sys

import pytest

from tests.support.project import KERNELS, toml

pytest.importorskip("triton")

EMULATOR = ["--device", "emulator:sm_80"]


def script(project, name, *edits):
    text = (KERNELS / "triton" / name).read_text()
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    return project.write(name, text)


def outcomes(project, *names):
    return {tuple(trial["config"][name] for name in names): trial["status"] for trial in project.searched()}


def python(project, *arguments, device="emulator:sm_80", **env):
    return project.farm(*arguments, program=[sys.executable], env={"FARM_DEVICE": device, **env}).stdout


def test_from_a_script_to_production(project):
    path = script(project, "in_place.py")
    done = project.farm("tune", path, *EMULATOR, "--json", "--", 1000, 1000)
    (result,) = json.loads(done.stdout)
    block = result["config"]["BLOCK"]
    assert done.stderr.count(f"1000 True {block} False") == 2  # the tensors were touched once, and Triton timed nothing
    assert (result["kernel"], result["shape"]) == ("add", {"n": 1000, "y": "float32", "x": "float32"})
    assert result["config"] == {"BLOCK": block, "MASKED": True, "num_warps": 1, "num_ctas": 1, "num_stages": 3}
    assert {"large", "fresh"} <= set(result["checked_on"])
    assert outcomes(project, "BLOCK") == {(32,): "ok", (128,): "ok", (256,): "wrong_result"}

    # The kernel moves down a line, and there is one more config.
    script(project, "in_place.py", ("(32, 128)]", "(32, 128, 64)]\n"))
    (result,) = project.json("tune", path, *EMULATOR)
    trials = project.json("trials")
    assert len(project.searched()) == 4
    assert project.json("tune", path, *EMULATOR) == [result] == project.json("best", "--shape", "n=1000,x=float32")
    assert project.json("trials") == trials

    project.farm("export", "add", "--to", "winners/add")
    shutil.move(project.folder / "farm.db", project.folder / "away.db")
    tuned, other = python(project, path, 1000, 256, WINNERS="winners").splitlines()
    assert (tuned, other.split()[-1]) == (f"1000 True {result['config']['BLOCK']} False", "True")
    assert not (project.folder / "farm.db").exists()


def test_a_winner_for_other_source_or_another_gpu_is_not_used(project):
    sound = ('CONFIGS.append(triton.Config({"BLOCK": 256, "MASKED": False}, num_warps=1))', "")
    project.farm("tune", path := script(project, "in_place.py", sound), *EMULATOR, "--", 1000, 300)
    assert len(project.json("export", "add", "--to", "out")["winners"]) == 2
    assert python(project, path, device="emulator:sm_86", WINNERS="out").split()[-1] == "True"
    # With predictions, Triton times nothing at a new key or on a new GPU, and a config that has gone is not used.
    script(project, "in_place.py", sound, ("(32, 128)]", "(32, 64)]"))
    predicted = python(project, path, 700, device="emulator:sm_86", WINNERS="out", PREDICT="1")
    assert predicted == "700 True 32 False\n"
    script(project, "in_place.py", sound, ("tl.constexpr(2)", "tl.constexpr(2.0)"))
    assert python(project, path, WINNERS="out").split()[1::2] == ["True", "True"]


def test_hooks_heuristics_pruning_and_descriptors(project):
    done = project.farm("tune", script(project, "hooks.py"), *EMULATOR)
    assert done.stdout.startswith("True 256\n")
    assert outcomes(project, "ROWS", "SPLIT", "KIND") == {
        (2, 1, "fp32"): "compile_error",
        (8, 1, "fp32"): "ok",
        (8, 4, "fp32"): "ok",
    }
    line = 1 + (KERNELS / "triton/hooks.py").read_text().split("tl.static_assert")[0].count("\n")
    assert [each["error"].split(" ")[0] for each in project.searched() if each["error"]] == [f"hooks.py:{line}:"]


def test_a_space_with_a_reference_needs_no_command(project):
    path = script(project, "space.py")
    assert python(project, path) == "True\n"
    assert outcomes(project, "GAIN", "BLOCK") == {
        (gain, block): "ok" if gain == 2 else "wrong_result" for gain in (2, 3) for block in (64, 128)
    }
    trials = project.json("trials")
    assert (python(project, path), project.json("trials")) == ("True\n", trials)
    # At this key the constraint leaves one config that is right, and it is predicted without a trial.
    project.farm("export", "transposed", "--to", "out")
    assert (python(project, path, "out", 64), project.json("trials")) == ("True\n", trials)


def test_a_default_that_drops_the_remainder_is_contradicted(project):
    edits = [
        ("tl.load(y + at, inside) + scaled", "scaled"),
        ("y, x, expected = whole[4 : n + 4],", "y, x, expected = torch.rand(n),"),
        ("triton.cdiv(n, meta", "int.__floordiv__(n, meta"),
        ("(32, 128)]", "(32, 8, 4)]"),
    ]
    done = project.farm("tune", script(project, "in_place.py", *edits), *EMULATOR, status=1)
    assert "leaves a part of its output unwritten" in done.stderr
    project.farm("best", status=1)


def test_a_sweep_lists_a_script(project):
    script(project, "hooks.py")
    project.write("broken.py", "raise ValueError('no good')")
    project.write("all.toml", toml({"specs": ["*.py"], "time": "3m", "device": "emulator:sm_80"}))
    done = project.farm("sweep", "all.toml", "--json", status=1)
    assert [(each["kernel"], each["shape"]["m"]) for each in json.loads(done.stdout)] == [("column_sums", 256)]
    assert "broken.py: it ended with status 1: ValueError: no good" in done.stderr
    assert outcomes(project, "ROWS", "SPLIT")[8, 4] == "ok"


def test_a_winner_is_checked_again_on_another_call_and_a_repaired_grid_is_a_new_version(project):
    def tuned(*arguments):
        assert project.farm("tune", script(project, "calls.py"), *EMULATOR, "--", *arguments).stdout.startswith("True")
        version = project.json("best")[0]["version"]
        return version, {
            each["config"]["BLOCK"]: each["status"] for each in project.json("trials", "--version", version)
        }

    first, statuses = tuned("rounding_down", 4096)
    assert statuses == {8: "ok", 64: "ok"}
    # The key is the same, but 64 now drops the end.
    assert tuned("rounding_down", 4096 + 8) == (first, {8: "ok", 64: "wrong_result"})
    repaired, statuses = tuned("rounding_up", 4096 + 8)
    assert (repaired != first, statuses) == (True, {8: "ok", 64: "ok"})


@pytest.mark.parametrize(
    ("way", "outcome"), [("rounding_up", "is left to Triton's"), ("space", "runs its first config")]
)
def test_a_call_with_an_empty_grid_is_not_tuned(project, way, outcome):
    done = project.farm("tune", script(project, "calls.py"), *EMULATOR, "--", way, 0, status=1)
    assert done.stdout.startswith("True")
    assert f"warning: double {outcome}" in done.stderr and "which is empty" in done.stderr


def test_threads_of_a_script_are_tuned_in_turn(project):
    done = project.farm("tune", script(project, "calls.py"), *EMULATOR, "--", "threads", 100, 200, 100, 200)
    assert done.stdout.startswith("True True True True\n")
    assert sorted((each["shape"]["n"], each["config"]["BLOCK"]) for each in project.searched()) == [
        (n, block) for n in (100, 200) for block in (8, 64)
    ]
