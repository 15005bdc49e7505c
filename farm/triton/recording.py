"""Runs a script in a process of its own, and keeps the calls of its autotuned kernels for a sweep to tune."""

import contextlib
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from farm.records.candidate import Shape
from farm.records.digest import digest
from farm.records.errors import FarmError
from farm.runtime.autotuner import Choice, add_chooser
from farm.targets.triton import TARGET
from farm.triton import emulation
from farm.triton.call import Call
from farm.triton.problem import CallProblem
from farm.triton.script import run_script
from farm.workers.sandbox import lifeline


class _Recorder:
    def __init__(self, folder: Path) -> None:
        self._folder, self._chosen = folder, dict[str, Choice | None]()

    def __call__(self, autotuner: Any, shape: Shape, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Choice | None:
        if (key := digest(id(autotuner), shape)) not in self._chosen:
            self._chosen[key] = self._record(Call(autotuner, shape, args, kwargs))
        return self._chosen[key]

    def _record(self, call: Call) -> Choice | None:
        if (problem := CallProblem(call, transforms=False)).obstacle():
            return None if call.listed else Choice(call.config_of(problem.settle_default()))
        config = problem.settle_default()
        (self._folder / f"{len(self._chosen):08}").write_bytes(call.dumps())
        return Choice(call.config_of(config))


def main() -> None:
    script, folder, arch = sys.argv[1:]
    lifeline.die_with_parent()
    if arch or not torch.cuda.is_available():
        emulation.activate(arch or TARGET.default_arch)
    add_chooser(_Recorder(Path(folder)), rank=1)
    try:
        sys.exit(run_script(Path(script), []))
    except FarmError as error:
        sys.exit(str(error))


def recorded_problems(script: Path, arch: str | None, timeout_s: float) -> tuple[list[CallProblem], str | None]:
    """The calls that it made, and what went wrong if it did not end well. It runs in its own folder."""
    if not script.is_file():
        raise FarmError(f"{script} does not exist")
    with tempfile.TemporaryDirectory() as folder:
        command = [*lifeline.python_command(__name__), str(script.absolute()), folder, arch or ""]
        try:
            done = subprocess.run(
                command,
                cwd=script.parent,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=timeout_s,
                check=False,
            )
            last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            failure = f"it ended with status {done.returncode}: {last_words}" if done.returncode else None
        except subprocess.TimeoutExpired:
            failure = f"it did not end within {timeout_s:.0f} s"
        problems = []
        for path in sorted(Path(folder).iterdir()):
            with contextlib.suppress(EOFError, pickle.UnpicklingError):  # the script was ended while it wrote this
                problems.append(CallProblem(pickle.loads(path.read_bytes()), transforms=False))
    return problems, failure or (None if problems else "it called no kernel that has @triton.autotune")
