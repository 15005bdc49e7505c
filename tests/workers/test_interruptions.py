"""Samples that lose the CPU: on a clock of the test's own, and beside a real rival."""

import itertools
import os
import subprocess
from types import SimpleNamespace

import pytest

from farm.records.job import SamplingPlan
from farm.workers import host_cpu, interruptions
from tests.support.rig import Rig


class Host:
    """Each call of `timer` runs for 2 ms, and is off the CPU for the next of `lost_ms`."""

    def __init__(self, monkeypatch, lost_ms, sleeps=False, tick_ns=1):
        self.lost_ms, self.calls, self.ran_ns, self.passed_ns = iter(lost_ms), 0, 0, 0

        def thread_time_ns():
            self.ran_ns += 1
            return self.ran_ns // tick_ns * tick_ns

        clocks = SimpleNamespace(thread_time_ns=thread_time_ns, perf_counter_ns=lambda: self.passed_ns)
        monkeypatch.setattr(interruptions, "time", clocks)
        monkeypatch.setattr(interruptions, "_waits", lambda: self.calls * sleeps)

    def timer(self, _):
        took_ms = 2 + next(self.lost_ms)
        self.calls, self.ran_ns, self.passed_ns = self.calls + 1, self.ran_ns + 2e6, self.passed_ns + took_ms * 1e6
        return took_ms

    def take(self, count, budget_ms=1e9):
        timer = interruptions.RetakingTimer(self.timer, SamplingPlan(count, count, budget_ms, 0))
        samples = [timer(1) for _ in range(count)]
        return samples, timer.conditions(samples), self.calls


def test_an_interrupted_sample_is_taken_again(monkeypatch):
    assert Host(monkeypatch, [20, 0, 0, 4, 4, 0]).take(3) == ([2, 2, 2], {}, 6)


@pytest.mark.parametrize(("budget_ms", "calls"), [(1e9, 9), (8, 5)])
def test_retakes_are_bounded_and_what_stays_lost_is_recorded(monkeypatch, budget_ms, calls):
    assert Host(monkeypatch, itertools.repeat(6)).take(3, budget_ms) == ([8, 8, 8], {"interrupted": 0.75}, calls)


@pytest.mark.parametrize("reason", [{"sleeps": True}, {"tick_ns": 10**7}])
def test_neither_a_sleeping_kernel_nor_a_coarse_clock_is_an_interruption(monkeypatch, reason):
    assert Host(monkeypatch, itertools.repeat(6), **reason).take(3) == ([8, 8, 8], {}, 3)


def test_a_rival_on_the_kernels_core_is_noticed(project):
    with Rig(project.spec()) as rig, subprocess.Popen(["sh", "-c", "while :; do :; done"]) as rival:
        try:
            os.sched_setaffinity(rival.pid, host_cpu.timing_cpus(1))
            assert rig.trial(MICROSECONDS=50_000).conditions["interrupted"] > 0.05
        finally:
            rival.kill()
