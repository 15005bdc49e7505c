"""Policy files, training, and `farm ptx predict`. Commands run in this process, since torch is slow to import."""

import dataclasses
import os
import signal
import statistics

import numpy as np
import pytest
import torch

from farm.records.errors import FarmError
from farm.records.log import Subject
from farm.search.policy import file
from farm.search.policy.network import PolicyNetwork
from farm.search.policy.training import Training
from farm.search.replay import Replay, regret
from farm.search.strategies import Knowledge
from farm.tuning import training
from farm.tuning.progress import Progress
from ptxopt.actions import ACTIONS, GROUP_OF
from ptxopt.features import features
from ptxopt.parser import parse
from tests.support import chronos
from tests.support.project import KERNELS
from tests.support.tables import as_csv, made_up

PTX = KERNELS / "oddities.ptx"
KERNEL = next(iter(parse(PTX.read_text()).kernels.items()))


@pytest.fixture
def store(project, farm_here):
    paths = [project.write(f"bowl/{n}.csv", as_csv(made_up(f"gpu {n}", n % 2, 150))) for n in range(4)]
    farm_here("import", *paths)
    return str(project.folder / "farm.db")


def test_a_trained_policy_scores_higher_and_searches_better_on_a_new_device(store, project, farm_here):
    record = farm_here("train", "--to", "p.pt")
    assert (len(record["trained_on"]), len(record["held_out"])) == (3, 1)
    assert record["score"] > 1.5 * record["untrained_score"]
    policy, table = file.load(project.folder / "p.pt"), made_up()
    assert (policy.name, policy.record["trained_on"]) == (record["policy"], record["trained_on"])

    def mean_regret(kernel):
        knowledge = Knowledge(Subject(kernel, {}, "new"), policy=policy)
        return statistics.fmean(regret(table, Replay(table).run("rl", 8, seed, knowledge)) for seed in range(5))

    assert mean_regret("bowl") < 0.4 * mean_regret("unseen")
    assert farm_here("ptx", "predict", PTX, "--entry", KERNEL[0], "--policy", "p.pt")["transforms"] == []


def test_interrupted_training_keeps_the_old_policy_and_carries_on(store, project, monkeypatch, capsys):
    course, step, steps = training.Course((), project.write("p.pt", "old"), force=True), Training.step, []

    def interrupted(self, share):
        steps.append(self.done)
        if len(steps) == 20:
            signal.default_int_handler(signal.SIGINT, None)
        step(self, share)

    monkeypatch.setattr(Training, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        training.train(course, store, Progress(shown=False))
    assert course.to.read_text() == "old"
    training.train(dataclasses.replace(course, time_s=0.2), store, Progress(shown=False))
    assert steps[19:21] == [19, 19]
    assert [path.name for path in project.folder.glob("*p.pt*")] == ["p.pt"]


def test_nothing_to_train_on(project, farm_here):
    assert "is empty" in farm_here("train", "--to", "p.pt", status=2)
    farm_here("import", project.write("k/d.csv", "A,time_ms,status\n1,,crash\n2,,crash\n"))
    assert "nothing to train on" in farm_here("train", "--to", "p.pt", status=2)
    assert "no kernel 'other'" in farm_here("train", "other", "--to", "p.pt", status=2)
    assert not list(project.folder.glob("*p.pt*"))


@pytest.mark.parametrize("seed", range(4))
def test_a_chronos_checkpoint_predicts_as_numpy_does(project, farm_here, seed):
    weights = {key: tensor.double().numpy() for key, tensor in chronos.save(project.folder / "c.pt", seed).items()}
    output = farm_here("ptx", "predict", PTX, "--entry", KERNEL[0], "--policy", "c.pt")
    taken = []
    for step in output["steps"]:
        mask = [name == "stop" or all(GROUP_OF[name] != GROUP_OF[other] for other in taken) for name in ACTIONS]
        x = np.array([*features(KERNEL[1]).values(), *mask, *(name in taken for name in ACTIONS)], float)
        for layer in (0, 3, 6):
            x = weights[f"net.{layer}.weight"] @ (np.maximum(x, 0) if layer else x) + weights[f"net.{layer}.bias"]
        chances = np.exp(x - x.max()) * mask / (np.exp(x - x.max()) @ mask)
        assert step["top"] == pytest.approx({ACTIONS[at]: chances[at] for at in np.argsort(-chances)[:5]}, abs=1e-4)
        taken.append(ACTIONS[chances.argmax()])
        assert step["action"] == taken[-1]
    assert taken[-1] == "stop" or len(taken) == 6
    assert output["transforms"] == [name for name in taken if name != "stop"]


class Code:
    def __init__(self, path):
        self._path = str(path)

    def __reduce__(self):
        return os.mkdir, (self._path,)


def test_bad_files_are_refused(tmp_path):
    path, weights = tmp_path / "p.pt", chronos.save(tmp_path / "c.pt", 0)
    file.save(path, PolicyNetwork(["a"]), {})
    whole, ours = path.read_bytes(), torch.load(path)
    for saved, cause in [
        ({"policy": weights, "epoch": Code(tmp_path / "ran")}, "carries code"),
        ({"policy": weights | {"net.0.weight": torch.zeros(128, 66)}}, r"shape \[128, 67\]"),
        ({"policy": weights | {"net.6.bias": torch.full((21,), torch.nan)}}, "not finite"),
        ({"policy": {"fc.weight": torch.zeros(1)}}, "does not have the layers"),
        (weights, "neither"),
        (ours | {"format_version": 99}, "format version 99"),
        (ours | {"tokens": ["a", "b"]}, "shape"),
    ]:
        torch.save(saved, path)
        with pytest.raises(FarmError, match=cause):
            file.load(path)
    assert not (tmp_path / "ran").exists()
    for content in (b"", b"text", whole[: len(whole) // 2], whole[:-1], whole[:9000] + b"flipped!" + whole[9008:]):
        path.write_bytes(content)
        with pytest.raises(FarmError, match="truncated, damaged"):
            file.load(path)
