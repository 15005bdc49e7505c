"""One suite for every strategy."""

import collections
import statistics
import subprocess
import sys

import numpy as np
import pytest

from farm.records.candidate import Candidate, Observation
from farm.search import strategies
from farm.search.expression import Expression
from farm.search.space import Space
from farm.search.strategies import Strategy, StrategyError, strategy_name, tpe
from farm.search.study import Study
from ptxopt.actions import TRANSFORMS


class HillClimbing(Strategy):
    def start(self):
        self.best, self.best_ms = self.setting.space.default, float("inf")

    def propose(self):
        return Candidate.of(self.setting.space.neighbour(self.best, self.setting.generator))

    def tell(self, observation):
        if observation.time_ms is not None and observation.time_ms < self.best_ms:
            self.best, self.best_ms = observation.candidate.config, observation.time_ms


class Scripted(Strategy):
    name = "scripted"

    def __init__(self, proposal):
        self.proposal = proposal

    def propose(self):
        return self.proposal()


every_strategy = pytest.mark.parametrize("strategy", [*strategies.NAMES, HillClimbing()], ids=strategy_name)
learners = pytest.mark.parametrize("strategy", ["tpe", "gp", "rl"])

SMALL = Space(
    {"A": [4, 1, 2, 8], "B": [1, 2, 3], "FAST": [True, False], "KIND": ["x", "y"]}, [Expression("A * B <= 8")]
)
LARGE = Space({name: list(range(8)) for name in "ABCDEF"}, [Expression("A + B <= 10")])


def bowl(config):
    return 1 + sum((value - 5) ** 2 for value in config.values())


def search(study, objective, trials, in_flight=4):
    asked, waiting = [], collections.deque()
    while len(asked) < trials and (candidate := study.ask()):
        asked.append(candidate)
        waiting.append(candidate)
        if len(waiting) >= in_flight:
            told = waiting.popleft()
            study.tell(Observation(told, objective(told.config)))
    return asked


@every_strategy
def test_starts_at_the_default_and_proposes_each_valid_config_once(strategy):
    asked = search(Study(SMALL, strategy, 0), lambda config: config["A"] if config["FAST"] else None, 1000)
    assert asked[0].config == {"A": 4, "B": 1, "FAST": True, "KIND": "x"}
    assert collections.Counter(asked) == collections.Counter(map(Candidate.of, SMALL))


@pytest.mark.parametrize("size", [3, 16])
def test_batches_cover_a_small_space_once_and_learn_in_a_large_one(size):
    def in_batches(space, objective, trials):
        study, asked = Study(space, "auto", size), []
        while batch := study.ask_batch(min(size, trials - len(asked))):
            asked += batch
            for candidate in batch:
                study.tell(Observation(candidate, objective(candidate.config)))
        return asked

    asked = in_batches(SMALL, lambda config: config["A"] if config["FAST"] else None, 1000)
    assert collections.Counter(asked) == collections.Counter(map(Candidate.of, SMALL))
    asked = in_batches(LARGE, bowl, 128)
    assert (len(set(asked)), min(bowl(each.config) for each in asked) <= 2) == (128, True)


@every_strategy
def test_leaves_out_what_it_is_told_beforehand(strategy):
    everything, study = list(map(Candidate.of, SMALL)), Study(SMALL, strategy, 0)
    for candidate in everything[:-5]:
        study.tell(Observation(candidate, 1.0))
    assert set(search(study, lambda _: 1.0, 1000)) == set(everything[-5:])


@every_strategy
def test_a_seed_decides_the_search(strategy):
    first, again, other = (search(Study(LARGE, strategy, seed), bowl, 30) for seed in (1, 1, 2))
    assert first == again
    assert (first == other) == (strategy == "grid")


@every_strategy
def test_goes_on_when_everything_fails(strategy):
    assert len(set(search(Study(LARGE, strategy, 0), lambda _: None, 40))) == 40


@every_strategy
def test_works_in_a_space_of_10_to_the_18(strategy):
    names = [f"P{index}" for index in range(18)]
    space = Space({name: list(range(10)) for name in names}, [Expression(" + ".join(names) + " <= 60")])
    asked = search(Study(space, strategy, 0, trials=25), bowl, 25)
    assert len(set(asked)) == 25
    assert all(sum(candidate.config.values()) <= 60 for candidate in asked)


@learners
def test_beats_random(strategy):
    def mean_best(name):
        runs = (search(Study(LARGE, name, seed), bowl, 80) for seed in range(5))
        return statistics.fmean(min(bowl(candidate.config) for candidate in run) for run in runs)

    assert mean_best(strategy) < 0.75 * mean_best("random")


@learners
def test_failures_teach_it(strategy):
    def objective(config):
        return None if config["C"] < 6 else 1.0 + config["D"] / 100

    late = [each for seed in range(3) for each in search(Study(LARGE, strategy, seed), objective, 80)[40:]]
    assert statistics.fmean(objective(candidate.config) is None for candidate in late) < 0.5  # blindly: 0.75


def test_tpe_sees_a_bounded_number_of_trials(monkeypatch):
    sizes, ask = [], tpe.optuna.Study.ask
    monkeypatch.setattr(
        tpe.optuna.Study, "ask", lambda self, *a: sizes.append(len(self.get_trials(False))) or ask(self, *a)
    )
    search(Study(LARGE, "tpe", 0), bowl, 400)
    assert tpe.LATEST < max(sizes) <= tpe.FASTEST + tpe.LATEST + tpe.SLACK + 10


OFFERS = {1: ("vec_ld", "vec_st", "cache_cs", "cache_cg"), 2: ("maxnreg_32",), 3: ()}


def joint_search(study, offers, objective, trials):
    tried = []
    while len(tried) < trials and (wishes := list(filter(None, (study.ask() for _ in range(3))))):
        for candidate in filter(None, [study.settle(wish, offers(wish.config)) for wish in wishes]):
            tried.append(candidate)
            study.tell(Observation(candidate, objective(candidate)))
    return tried


@every_strategy
def test_jointly_it_proposes_each_offered_sequence_once(strategy):
    study = Study(Space({"A": list(OFFERS)}), strategy, 0, joint=True)
    tried = joint_search(study, lambda config: OFFERS[config["A"]], lambda each: 9.0 - len(each.transforms), 1000)
    merges = [(), ("vec_ld",), ("vec_st",), ("vec_ld", "vec_st"), ("vec_st", "vec_ld")]
    expected = [(1, merge + hint) for merge in merges for hint in [(), ("cache_cs",), ("cache_cg",)]]
    expected += [(2, ()), (2, ("maxnreg_32",)), (3, ())]
    assert sorted((each.config["A"], each.transforms) for each in tried) == sorted(expected)
    assert tried[0] == Candidate.of({"A": 1})


@learners
def test_jointly_it_learns_which_transforms_pay(strategy):
    def objective(candidate):
        return bowl(candidate.config) / 100 + sum(name not in candidate.transforms for name in ("vec_ld", "reorder_lf"))

    runs = [
        joint_search(Study(LARGE, strategy, seed, joint=True), lambda _: TRANSFORMS, objective, 90) for seed in range(3)
    ]
    late = [{"vec_ld", "reorder_lf"} <= set(each.transforms) for run in runs for each in run[60:]]
    assert statistics.fmean(late) > 0.2  # blindly: about 0.02


def test_one_object_searches_several_tasks_at_once():
    shared = HillClimbing()
    large, small = Study(LARGE, shared, 0), Study(SMALL, shared, 0)
    search(small, lambda _: 0.1, 10)
    assert search(large, bowl, 30) == search(Study(LARGE, HillClimbing(), 0), bowl, 30)
    assert [strategy_name(each) for each in ("gp", shared, Scripted(None))] == ["gp", "HillClimbing", "scripted"]


@pytest.mark.parametrize(
    ("proposal", "message"),
    [
        (lambda: Candidate.of({"A": 1}), "proposed A=1, which is not in the space: the parameters are A, B, FAST"),
        (lambda: Candidate.of(SMALL.default | {"A": 3}), r"the values of A are \[4, 1, 2, 8\]"),
        (lambda: Candidate.of(SMALL.default | {"B": 3}), "the constraints forbid it"),
        (lambda: Candidate.of(SMALL.default, ("vec_ld",)), "this search has none"),
        (lambda: SMALL.default, r"return Candidate.of\(config\)"),
        (lambda: 1 / 0, r"raised ZeroDivisionError.* in propose\(\)"),
    ],
)
def test_a_faulty_strategy_is_named(proposal, message):
    with pytest.raises(StrategyError, match=f"'scripted' .*{message}"):
        search(Study(SMALL, Scripted(proposal), 0), lambda _: 1.0, 2)


@pytest.mark.parametrize("strategy", ["annealing", HillClimbing, None])
def test_refuses_what_is_no_strategy(strategy):
    with pytest.raises(StrategyError, match=r"choose from auto|an instance"):
        Study(SMALL, strategy, 0)


def test_a_proposal_gets_the_listed_values():
    strategy = Scripted(lambda: Candidate.of(SMALL.default | {"A": np.int64(2), "FAST": 0}))
    config = search(Study(SMALL, strategy, 0), lambda _: 1.0, 2)[1].config
    assert repr((config["A"], config["FAST"])) == "(2, False)"


def test_the_base_class_imports_nothing_heavy():
    code = "import sys, farm.search.strategies; assert not {'numpy', 'optuna', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
