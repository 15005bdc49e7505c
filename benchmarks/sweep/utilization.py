"""How busy a sweep keeps simulated devices, and how many trials a second it can feed. It needs root.

The coordinator, the search, Ray with its reservations, and Postgres are real, and all run on this machine.
"""

from benchmarks.report import Names, benchmark, targets
from benchmarks.sweep.rig import Sweep, rig, write_sweep

_TRIAL_S = 2.0
_SATURATION_S = 60.0


def _middle(sweep: Sweep) -> tuple[float, float]:
    """Of the time in which it searched."""
    first, last = min(sweep.trials), max(sweep.trials)
    return first + (last - first) / 4, last - (last - first) / 4


def _describe(sweep: Sweep, tasks: int) -> None:
    if [each["verdict"] for each in sweep.summary["results"]] != ["new"] * tasks:
        raise SystemExit(f"the sweep left tasks unfinished: {sweep.summary['problems']}")
    costs = ", ".join(f"{part} {ms:.2f}" for part, ms in sorted(sweep.cpu_ms_of_a_trial(*_middle(sweep)).items()))
    print(f"  {len(sweep.trials):,} trials, {sweep.rate(*_middle(sweep)):.0f} a second; CPU ms for each: {costs}")


def _estimate(sweep: Sweep) -> None:
    """The coordinator and Ray's driver are one Python process each, so either is taken to use one core at most."""
    costs = sweep.cpu_ms_of_a_trial(*_middle(sweep))
    rate = 1000 / max(costs["the coordinator"], costs["Ray's driver"])
    print(
        f"  an estimate, for a head with a core for each part: {rate:.0f} trials a second, which feeds "
        f"{rate * _TRIAL_S:.0f} devices at {_TRIAL_S:g} s a trial, or 1,000 at {1000 / rate:.1f} s"
    )


@benchmark
def main(
    cases: Names = None,
    seconds: float | None = None,
    devices: int = 256,
    nodes: int = 4,
    tasks: int = 16,
    specs: int = 4,
    strategy: str = "auto",
) -> None:
    """The CASES are busy, a sweep of 600 s, and saturation, one of 60 s. The shapes of a spec learn from each other."""
    with rig(devices, nodes) as its:
        if "saturation" in (cases or ["saturation"]):
            sweep = its.sweep(write_sweep(tasks, specs, time=seconds or _SATURATION_S, strategy=strategy), 0)
            print(f"{devices} devices that take no time, {tasks} tasks, {strategy}:")
            _describe(sweep, tasks)
            targets.at_least("trials a second", sweep.rate(*_middle(sweep)), 250)
            _estimate(sweep)
        if "busy" in (cases or ["busy"]):
            sweep = its.sweep(write_sweep(tasks, specs, time=(time_s := seconds or 600), strategy=strategy), _TRIAL_S)
            tenths = [sweep.busy(devices, sweep.wall_s * at / 10, sweep.wall_s * (at + 1) / 10) for at in range(10)]
            print(f"{devices} devices at {_TRIAL_S:g} s a trial, {tasks} tasks, {strategy}, over {sweep.wall_s:.0f} s:")
            print(f"  busy in each tenth: {' '.join(f'{share:.0%}' for share in tenths)}")
            _describe(sweep, tasks)
            targets.at_least("busy share of the whole command", sweep.busy(devices, 0, sweep.wall_s), 0.9)
            targets.at_most("wall time over the budget", sweep.wall_s / time_s, 1)
