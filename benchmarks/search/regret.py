"""Regret on exhaustively measured spaces, beside Optuna and Kernel Tuner. Nothing here is timed."""

import collections
import concurrent.futures
import itertools
import json
import math
import os
import statistics
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

import threadpoolctl

from benchmarks.report import benchmark, targets
from benchmarks.search.peers import PEERS
from benchmarks.search.runs import CONTENDERS, LOG_SIZES, TRIALS, WIDE, others, table_at, table_paths
from farm.search.replay import regret
from farm.text.formatting import table

BUDGETS = (25, 50, 100, 200)
_FIRST = 10  # trials, which show what history is worth. The mean leaves this budget out
_CREDIT = (
    "The published spaces are from the FAIR Benchmark Hub for Auto-Tuning, by Floris-Jan Willemsen, "
    "Rob V. van Nieuwpoort and Ben van Werkhoven (doi:10.5281/zenodo.15364124)."
)
_SLOW_PEERS, _SLOW_SEEDS = ("genetic_algorithm", "bayes_opt"), 5
_DRAWN = (*PEERS, "auto", "copying", "auto, warm", "rl, untrained", "rl, trained on 200")

Runs = dict[tuple[str, str, int], list[int]]  # the rows tried, by contender, table and seed


def _name(path: Path) -> str:
    return f"{table_at(path).kernel}/{table_at(path).device}"


def _work(contender: str, path: Path, seeds: Sequence[int]) -> Runs:
    with threadpoolctl.threadpool_limits(1):
        return {(contender, _name(path), seed): CONTENDERS[contender](path, seed) for seed in seeds}


def _collect(paths: Sequence[Path], contenders: Sequence[str], seeds: int, log: Path) -> Runs:
    """Runs that `log` has already are not made again."""
    kept = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    known: Runs = {(contender, name, seed): rows for contender, name, seed, rows in kept}
    wanted = {
        (contender, path): range(min(seeds, _SLOW_SEEDS) if contender in _SLOW_PEERS else seeds)
        for contender, path in itertools.product(contenders, paths)
        if "other vendor" not in contender or others(path, other_vendor=True)
    }
    with concurrent.futures.ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool, log.open("a") as file:
        jobs = [
            pool.submit(_work, contender, path, missing)
            for (contender, path), its in wanted.items()
            if (missing := [seed for seed in its if (contender, _name(path), seed) not in known])
        ]
        for done, job in enumerate(concurrent.futures.as_completed(jobs), 1):
            known |= job.result()
            file.writelines(json.dumps([*key, rows]) + "\n" for key, rows in job.result().items())
            file.flush()
            print(f"{done} of {len(jobs)}", end="\r", file=sys.stderr)
    keys = ((contender, _name(path), seed) for (contender, path), its in wanted.items() for seed in its)
    return {key: known[key] for key in keys}


class _Regrets:
    def __init__(self, paths: Sequence[Path], runs: Runs) -> None:
        self._tables = {_name(path): table_at(path) for path in paths}
        self._runs: dict[str, dict[str, list[list[int]]]] = collections.defaultdict(dict)
        for (contender, name, _), rows in runs.items():
            self._runs[contender].setdefault(name, []).append(rows)

    def budgets(self, contender: str) -> Sequence[int]:
        return BUDGETS[:2] if "trained on" in contender else BUDGETS

    def _each(self, contender: str, budgets: Sequence[int], kernel: str) -> list[list[float]]:
        return [
            [statistics.fmean(regret(self._tables[name], rows[:budget]) for budget in budgets) for rows in runs]
            for name, runs in self._runs[contender].items()
            if kernel in ("", self._tables[name].kernel)
        ]

    def __call__(self, contender: str, *budgets: int, kernel: str = "") -> float:
        each = self._each(contender, budgets or self.budgets(contender), kernel)
        return statistics.fmean(map(statistics.fmean, each)) if each else math.nan

    def error(self, contender: str) -> float:
        """The standard error that the seeds leave."""
        each = self._each(contender, self.budgets(contender), "")
        return math.sqrt(sum(statistics.variance(its) / len(its) for its in each if its[1:])) / (len(each) or math.nan)


def _print(regrets: _Regrets, contenders: Sequence[str], kernels: Sequence[str]) -> None:
    rows = []
    for name in contenders:
        figures = [regrets(name, budget) if budget in regrets.budgets(name) else math.nan for budget in BUDGETS]
        figures = [regrets(name, _FIRST), *figures]
        figures += [regrets(name), regrets.error(name), *(regrets(name, kernel=kernel) for kernel in kernels)]
        rows.append([name, *("-" if math.isnan(figure) else f"{figure:.3f}" for figure in figures)])
    print(table(("regret", str(_FIRST), *map(str, BUDGETS), "mean", "error", *kernels), rows))


def _judge(regrets: _Regrets) -> None:
    best_peer, cold = min(map(regrets, PEERS)), regrets("auto")
    targets.at_most("cold, over the best peer", cold / best_peer, 0.5)
    targets.at_most("8 in flight and noisy, over the best peer", regrets("auto, 8 in flight, 3% noise") / best_peer, 1)
    for name in WIDE:
        ratio = regrets(name, TRIALS) / min(regrets(peer, TRIALS) for peer in PEERS)
        targets.at_most(f"{name}, over the best peer with one in flight, at {TRIALS}", ratio, 1)
    targets.at_most("warm, over copying", regrets("auto, warm") / regrets("copying"), 0.4)
    targets.at_most(f"warm, at {_FIRST}", regrets("auto, warm", _FIRST), 0.07)
    targets.at_most("shuffled history, over cold", regrets("auto, shuffled history") / cold, 1.15)
    for budget in BUDGETS[:2]:
        ratio = regrets("rl, trained on 200", budget) / regrets("optuna_tpe", budget)
        targets.at_most(f"trained rl over TPE, at {budget}", ratio, 1)
    targets.at_most("untrained rl over random, at 200", regrets("rl, untrained", 200) / regrets("random", 200), 1)
    by_size = [regrets(f"rl, trained on {size}") for size in LOG_SIZES]
    worst = max(larger / smaller for smaller, larger in itertools.pairwise(by_size))
    targets.at_most("rl on a larger log over the next smaller, at worst", worst, 1)


def _draw(regrets: _Regrets, contenders: Collection[str], path: Path) -> None:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    figure = Figure((9, 4.6), layout="constrained")
    axes = figure.subplots()
    for index, name in enumerate(name for name in _DRAWN if name in contenders):
        budgets = range(5, regrets.budgets(name)[-1] + 1, 5)
        is_ours = name.startswith(("auto", "rl"))
        axes.plot(
            *(budgets, [regrets(name, budget) for budget in budgets], "-" if is_ours else "--"),
            label=name,
            linewidth=2.4 if is_ours else 1.2,
            color=f"C{index}" if index < 10 else "black",
        )
    axes.set(xlabel="trials", ylabel="regret", yscale="log", xlim=(0, TRIALS))
    axes.grid(alpha=0.3, which="both")
    figure.legend(loc="outside right upper")
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kernelfarm"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


@benchmark
def main(
    spaces: Path, seeds: int = 10, only: list[str] | None = None, log: Path = Path(os.devnull), draw: Path | None = None
) -> None:
    """SPACES is a folder of KERNEL/GPU.csv.gz. --only names a contender. --log keeps the runs, to carry on from."""
    paths, contenders = table_paths(spaces), only or list(CONTENDERS)
    regrets = _Regrets(paths, _collect(paths, contenders, seeds, log))
    print(_CREDIT)
    print(f"{len(paths)} tables, {seeds} seeds (at most {_SLOW_SEEDS} for {' and '.join(_SLOW_PEERS)})")
    _print(regrets, contenders, list(dict.fromkeys(path.parent.name for path in paths)))
    if draw:
        _draw(regrets, contenders, draw)
    if not only:
        _judge(regrets)
