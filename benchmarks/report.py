"""The command line of a benchmark, and what it prints: the machine, and each figure beside its target."""

import os
import platform
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from farm.targets.c import toolchain as c_toolchain
from farm.workers import host_cpu

Names = Annotated[list[str] | None, typer.Argument()]


def print_machine() -> None:
    cores = len(os.sched_getaffinity(0))
    print(f"{host_cpu.describe().name}, {cores} cores; {c_toolchain.identify()}; Python {platform.python_version()}")
    if (load := os.getloadavg()[0]) > 0.75 * cores:
        print(f"warning: the load average is {load:.1f}; these figures need an idle machine")


class Targets:
    def __init__(self) -> None:
        self.missed = 0

    def at_least(self, what: str, figure: float, target: float) -> None:
        self._judge(what, figure, f">= {target:g}", figure >= target)

    def at_most(self, what: str, figure: float, target: float) -> None:
        self._judge(what, figure, f"<= {target:g}", figure <= target)

    def _judge(self, what: str, figure: float, target: str, met: bool) -> None:
        self.missed += not met
        shown = figure if isinstance(figure, int) else f"{figure:.3g}"
        print(f"{'met   ' if met else 'MISSED'} {what}: {shown} (target {target})")


targets = Targets()


def benchmark(main: Callable[..., None]) -> None:
    """Under `python -m`, runs `main` with its parameters as options. The exit status says if a target was missed."""
    if main.__module__ == "__main__":
        app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
        app.command(help=f"{sys.modules['__main__'].__doc__}\n\n{main.__doc__ or ''}")(main)
        print_machine()
        try:
            app()
        except SystemExit as ending:
            sys.exit(ending.code or bool(targets.missed))
