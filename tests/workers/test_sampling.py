import itertools
import random
from types import SimpleNamespace

import pytest

from farm.records.job import SamplingPlan
from farm.workers.sampling import take_samples


def noisy(mean_ms, noise=0.05, log=None):
    generator = random.Random(mean_ms)

    def timer(calls):
        if log is not None:
            log.append(mean_ms)
        return mean_ms * generator.gauss(1, noise)

    return timer


def counts(timers, plan):
    return [len(samples) for _, samples in take_samples(timers, plan, 0.4)]


def test_a_clear_loser_is_cut_short_and_a_close_one_is_not():
    plan = SamplingPlan(3, 7, 1e9, 0, best_ms=10)
    assert counts([noisy(100), noisy(20), noisy(10.5)], plan) == [1, 2, 7]


def test_one_interrupted_call_does_not_make_a_short_kernel_a_loser():
    times = itertools.chain([20.0], itertools.repeat(0.3))
    ((_, samples),) = take_samples(
        [lambda _: next(times)], SamplingPlan(3, 3, 1e9, 0, best_ms=0.6), 0.4, first_ms=[0.3]
    )
    assert samples == [0.3] * 3


def test_a_short_kernel_is_batched():
    ((calls, _),) = take_samples([noisy(0.01, 0)], SamplingPlan(3, 3, 1e9, 0), 0.4)
    assert calls == 40


def test_a_quiet_machine_needs_fewer_samples():
    plan = SamplingPlan(5, 400, 1e9, 0.0025)
    assert counts([noisy(1, 0.001)], plan)[0] < 50
    assert counts([noisy(1, 0.05)], plan) == [400]


def test_a_slow_build_does_not_use_up_a_fast_ones_time():
    assert counts([noisy(1, 0), noisy(100, 0)], SamplingPlan(5, 400, 200, -1)) == [200, 5]


def test_builds_take_turns_in_changing_order():
    log = []
    take_samples([noisy(20, log=log), noisy(21, log=log)], SamplingPlan(20, 20, 1e9, 0), 0.4)
    assert max(len(list(run)) for _, run in itertools.groupby(log)) == 2
    assert log.count(20) == log.count(21) == 20


@pytest.mark.parametrize(("first_ms", "untimed_ms", "batch"), [(0, 0, 16), (50, 0, 16), (0, 9, 1)])
def test_a_short_kernel_is_batched_unless_each_call_costs_much_else(first_ms, untimed_ms, batch, monkeypatch):
    """On a clock of its own, since a batch's size depends on how fast the host is."""
    spent_ms = []
    monkeypatch.setattr("farm.workers.sampling.time", SimpleNamespace(perf_counter=lambda: sum(spent_ms) / 1000))

    def timer(calls):
        spent_ms.append(calls * (1 / 64 + untimed_ms) + first_ms * (not spent_ms))
        return 1 / 64

    assert take_samples([timer], SamplingPlan(3, 3, 100, 0.01), 0.25) == [(batch, [1 / 64] * 3)]
