"""A sweep file, and the problems that its specs pose."""

import glob
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from farm.files.reading import locate
from farm.records.digest import digest
from farm.records.errors import FarmError
from farm.search.policy import require_torch
from farm.spec.kernel import Kernel
from farm.spec.problem import Problem
from farm.spec.reading import read_toml
from farm.spec.schema import Keys, Line, listed
from farm.targets.selection import emulated_arch
from farm.text.options import check_strategy, parse_duration
from farm.tuning.session import checked_problems

MAX_SPECS = 10_000


def _seconds(value: Any) -> float:
    try:
        return parse_duration(value, "")
    except FarmError as error:
        raise ValueError(str(error).strip()) from None


def _share(value: Any) -> Any:
    if isinstance(value, str) and value.strip().endswith("%"):
        return float(value.strip()[:-1].replace(",", ".")) / 100
    if isinstance(value, int | float) and value >= 1:
        raise ValueError(f'{value} is not a share below 1; write {value}% as {value / 100:g} or "{value}%"')
    return value


class SweepFile(Keys):
    specs: Annotated[list[Line], Field(min_length=1), BeforeValidator(listed)]
    time: Annotated[float, BeforeValidator(_seconds)]
    trials: Annotated[int, Field(ge=1)] | None = None
    regression: Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_share)] = 0.05
    policy: Line | None = None
    strategy: Line = "auto"
    device: Line | None = None


class SweepConfig:
    """Raises `FarmError` for what is wrong with the sweep file itself. What is wrong with a spec is in `broken`."""

    def __init__(self, path: Path, on_this_machine: bool, file: SweepFile | None = None) -> None:
        self.path, self.file, self._on_this_machine = path, file or read_toml(path, SweepFile), on_this_machine
        # Only where the kernels are parts of one whole, and their sum counts: how much each one's time weighs in it.
        self.uses: dict[Kernel, float] = {}
        self.policy_path = locate(path.absolute().parent, self.file.policy) if self.file.policy else None
        try:
            self.strategy = check_strategy(self.file.strategy, has_policy=self.policy_path is not None)
            if self.policy_path is not None:
                require_torch("policy")
                if not os.access(self.policy_path.parent, os.W_OK):
                    raise FarmError(f"policy: {self.policy_path.parent} is not a folder that can be written to")
        except FarmError as error:
            raise FarmError(f"{path}: {str(error).replace('--', '')}") from None
        self.broken: dict[Path, str] = {}
        self.warnings: list[str] = []
        # By target, and by the architecture to emulate: each has a executor of its own.
        self.problems: dict[tuple[str, str | None], list[Problem]] = {}
        self._named: dict[str, Kernel] = {}
        self._seen: dict[str, Kernel] = {}
        self.versions: dict[str, set[str]] = {}  # by the kernel's name
        for spec in dict.fromkeys(self._spec_paths()):
            try:
                self.add(Kernel(spec))
            except FarmError as error:
                self.broken[spec] = str(error)

    @property
    def keys(self) -> tuple[str, str]:
        """What makes two sweeps the same: the file's name and kernels, wherever Ray has copied it to; or its place."""
        return digest(self.path.name, sorted(self._named)), digest(socket.gethostname(), str(self.path.resolve()))

    def device_for(self, kernel: Kernel) -> str | None:
        """The emulator stands in for CUDA GPUs alone."""
        emulates = (self.file.device or "").strip().lower().startswith("emulator")
        return None if emulates and kernel.device_kind != "cuda" else self.file.device

    def _spec_paths(self) -> Iterator[Path]:
        folder = self.path.parent
        for pattern in self.file.specs:
            if (path := locate(folder, pattern)).exists() or not glob.has_magic(pattern):
                yield Path(os.path.normpath(path))
                continue
            names = glob.glob(os.path.expanduser(pattern.replace("\\", "/")), root_dir=folder, recursive=True)
            if len(names) > MAX_SPECS:
                raise FarmError(f"{self.path}: specs: {pattern!r} matches more than {MAX_SPECS:,} files")
            paths = [Path(os.path.normpath(folder / name)) for name in sorted(names)]
            if not (paths := [path for path in paths if path.resolve() != self.path.resolve()]):
                self.broken[folder / pattern] = f"{self.path}: specs: {pattern!r} matches no file"
            yield from paths

    def add(self, kernel: Kernel) -> None:
        with kernel.blamed():
            emulate = emulated_arch(self.device_for(kernel), kernel.spec.target, kernel.device_kind)
        self.warnings += kernel.warnings
        namesake = self._named.setdefault(kernel.spec.name, kernel)
        if namesake.version != kernel.version:
            self.warnings.append(
                f"{namesake.path} and {kernel.path} are both named {kernel.spec.name!r}, "
                "and `farm best` answers for only one of them; rename one"
            )
        self.versions.setdefault(kernel.spec.name, set()).add(kernel.version)
        for shape in kernel.shapes(None):
            first = self._seen.setdefault(digest(kernel.spec.name, kernel.version, shape), kernel)
            try:
                if first is kernel:
                    found = checked_problems(kernel, [shape], self._on_this_machine)
                    self.problems.setdefault((kernel.spec.target, emulate), []).extend(found)
                elif (first.spec.params, first.spec.constraints) != (kernel.spec.params, kernel.spec.constraints):
                    raise FarmError(
                        f"{kernel.path}: {first.path} has its kernel and shape, with another space; merge them"
                    )
            except FarmError as error:  # its other shapes go on
                self.broken.setdefault(kernel.path, str(error))
