"""The model across shapes and devices, against a made-up kernel whose times are known everywhere."""

import dataclasses
import json
import random
import subprocess
import sys

import numpy as np
import pytest

from farm.records.candidate import Candidate, Observation
from farm.records.log import Log, Subject
from farm.search.predictor import covariance, model, validation
from farm.search.predictor.acquisition import next_trials
from farm.search.predictor.model import Predictor, Settings
from farm.search.space import Space
from farm.search.strategies import Knowledge
from farm.search.study import Study
from farm.search.surrogate.process import one_thread
from tests.support import waves
from tests.support.waves import CANDIDATES, log_at, shapes

KNOWN, UNSEEN = [log_at(shape) for shape in shapes(40)], shapes(60, seed=1)


@pytest.fixture(autouse=True)
def _one_thread():
    with one_thread():
        yield


@pytest.fixture(scope="module")
def predictor():
    with one_thread():
        return Predictor(KNOWN)


def loss_of(predictor, device="gpu", units=24, limits=None):
    rankings = predictor.rankings([(Subject("waves", each, device, "", limits or {}), CANDIDATES) for each in UNSEEN])
    return waves.loss([(shape, its[0].config) for shape, its in zip(UNSEEN, rankings, strict=True)], units)


def test_it_finds_the_tiles_and_the_size_of_the_gpu(predictor):
    tiling = predictor.settings.tiling
    assert (set(tiling.factors), tiling.units) == ({("H", "ROWS"), ("W", "WIDTH")}, {"gpu": 24})
    nearest = validation.nearest_ratios(KNOWN, [log_at(shape) for shape in UNSEEN])
    assert loss_of(predictor) < 0.01 < 0.05 < np.exp(np.log(nearest).mean()) - 1


def test_a_gpu_that_was_never_tuned_gets_the_waves_of_its_own_size(predictor):
    assert loss_of(predictor, "large", 60, {"multiprocessors": 60}) < 0.3 * loss_of(predictor, "gpu", 60)


def test_it_is_surer_where_it_has_measured(predictor):
    near, far = (
        predictor.predict(Subject("waves", its, "gpu"), CANDIDATES) for its in (shapes(1)[0], {"H": 9999, "W": 3})
    )
    times = np.array([each.time_ms for each in KNOWN[0].observations])
    assert near.relative == pytest.approx(times / times.min(), rel=0.1)
    assert near.deviation.max() < 0.3 * far.deviation.max()


def test_settings_are_kept_until_the_trials_outgrow_them(predictor):
    stored = Settings.from_json(json.loads(json.dumps(predictor.settings.to_json())))
    assert Predictor(KNOWN[:36], settings=stored).settings is stored
    assert Predictor(KNOWN[:8], settings=stored).settings is not stored
    assert loss_of(Predictor(KNOWN, settings=stored)) == loss_of(predictor)


def test_a_store_too_large_for_one_process_is_served_by_regions(predictor, monkeypatch):
    monkeypatch.setattr(model, "_OF_A_PROCESS", 160)
    monkeypatch.setattr(model, "_OF_A_REGION", 80)
    assert loss_of(Predictor(KNOWN, settings=predictor.settings)) < 0.015


def test_a_config_that_was_left_out_at_all_large_sizes_comes_last_there():
    small = Candidate.of({"ROWS": 32, "WIDTH": 256})
    logs = [
        dataclasses.replace(log, observations=[*log.observations, *[Observation(small, 1e-4)] * (shape["H"] <= 16)])
        for shape, log in zip(shapes(40), KNOWN, strict=True)
    ]
    offers = [(Subject("waves", {"H": size, "W": 500}, "gpu"), [*CANDIDATES, small]) for size in (16, 17)]
    assert [ranking.index(small) for ranking in Predictor(logs).rankings(offers)] == [0, len(CANDIDATES)]


def test_chosen_trials_adapt_it_to_another_gpu(predictor):
    offers, own = [(Subject("waves", shape, "large"), CANDIDATES) for shape in shapes(60, seed=2)], {}
    before = loss_of(predictor, "large", 60)
    for seed in range(4):
        for subject, candidate in next_trials(predictor, offers, 20, seed=seed):
            own.setdefault(tuple(subject.shape.items()), []).append(candidate)
        predictor = Predictor([*KNOWN, *(log_at(dict(key), "large", 60, its) for key, its in own.items())])
    assert sum(len(set(its)) for its in own.values()) == 80
    assert loss_of(predictor, "large", 60) < 0.5 * before


def test_trials_are_chosen_from_nothing_and_run_out():
    predictor = Predictor([], {"ROWS": [8, 32], "WIDTH": [32, 64, 128]})
    offers = [(Subject("waves", shape, "gpu"), CANDIDATES) for shape in shapes(2)]
    first = next_trials(predictor, offers, 4)
    rest = next_trials(predictor, offers, 99, under_way=first)
    assert first[0][0] == first[1][0]
    assert sorted(map(str, [*first, *rest])) == sorted(str((its, each)) for its, _ in offers for each in CANDIDATES)


def test_the_held_out_loss_does_not_see_what_it_holds_out():
    generator = random.Random(0)
    noise = [
        dataclasses.replace(log, observations=[Observation(each, generator.uniform(1, 2)) for each in CANDIDATES])
        for log in KNOWN[:15]
    ]
    assert validation.held_out(noise).loss > 0.15
    assert validation.held_out(KNOWN[:1]) is None
    assert validation.held_out([log_at(UNSEEN[0], name) for name in "ab"]) == validation.HeldOut(0, 0, 2, "device")


@pytest.mark.parametrize("seed", range(12))
def test_any_logs_give_a_finite_prediction(seed):
    generator = random.Random(seed)
    values, sizes = [0, 1, -3, 7, 64, 2**40, 0.5, True, "None", "x"], [0, 1, -5, 3, 4096, 2**59, "float16", True]

    def some(names, among):
        return {name: generator.choice(among) for name in names if generator.random() < 0.9}

    pool = [Candidate.of(some("AB"[: seed % 3], values), ("vec_ld",) * generator.randrange(2)) for _ in range(6)]
    subjects = [Subject("k", some("MN"[: seed % 4], sizes), generator.choice("ab")) for _ in range(1 + seed)]
    times = [None, 1e-9, 1, 1, 2, 1e9]
    logs = [Log(each, [Observation(its, generator.choice(times)) for its in pool[: seed + 1]]) for each in subjects[1:]]
    prediction = (predictor := Predictor(logs)).predict(subjects[0], pool)
    assert np.isfinite([*prediction.relative, *prediction.deviation, prediction.doubt]).all()
    assert (prediction.relative.min(), len(predictor.rankings([(subjects[0], pool)])[0])) == (1, len(pool))


def test_the_gradient_is_the_likelihoods(predictor):
    offers = [(log.subject, CANDIDATES) for log in KNOWN[:14]]
    points, fitted = predictor.points(offers, range(14)), predictor.overall.covariance
    fitted = dataclasses.replace(fitted, logs=np.append(fitted.logs[:-1], -2))
    generator = np.random.default_rng(0)
    targets, step = generator.normal(size=len(points.tasks)), 0.01 * generator.normal(size=len(fitted.logs))
    above, below = (
        dataclasses.replace(fitted, logs=fitted.logs + its).likelihood(points, targets) for its in (step, -step)
    )
    assert fitted.gradient(points, targets) @ step == pytest.approx((below - above) / 2, rel=0.02)
    matrix = fitted.between(points, points) + np.eye(len(targets))
    assert covariance.whitening(matrix) == pytest.approx(np.linalg.inv(np.linalg.cholesky(matrix)), abs=1e-5)


def test_a_search_at_a_new_shape_begins_with_the_prediction():
    space, chosen = Space({"ROWS": [8, 32], "WIDTH": [32, 64, 128]}), []
    space.has_default = False
    for shape in UNSEEN[:4]:
        knowledge = Knowledge(Subject("waves", shape, "gpu"), lambda: KNOWN[:20])
        chosen.append((shape, Study(space, "gp", 0, knowledge=knowledge).ask().config))
    assert waves.loss(chosen) < 0.02


def test_it_needs_numpy_alone():
    modules = "farm.search.predictor.model, farm.search.predictor.candidates, farm.search.function_constraint"
    code = f"import sys, {modules}; print(*{{'scipy', 'pydantic', 'sqlalchemy', 'torch'}} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout == b"\n"
