"""A sweep file, and the problems that its specs pose."""

import glob
import os
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from farm.files.reading import locate
from farm.records.digest import digest
from farm.records.errors import FarmError
from farm.search.policy import require_torch
from farm.spec.kernel import Kernel
from farm.spec.loading import load_kernel
from farm.spec.problem import Problem, checked_problems
from farm.spec.reading import read_toml
from farm.spec.schema import Keys, Line, listed
from farm.targets import TARGETS
from farm.targets.selection import emulated_arch
from farm.text.options import chosen_device, parse_duration
from farm.tuning.options import ResourceOptions, check_strategy

MAX_SPECS = 10_000
_CHECKED_AT_ONCE = 200  # shapes. The others are checked when their turn comes
_SCRIPT_SHARE = 0.5  # of a sweep's time: the most that running one script may take


def _emulates(device: str | None) -> bool:
    return (device or "").strip().lower().startswith("emulator")


def _seconds(value: Any) -> float:
    try:
        return parse_duration(value)
    except FarmError as error:
        raise ValueError(str(error).removeprefix("--time ")) from None


def _share(value: Any) -> Any:
    if isinstance(value, str) and value.strip().endswith("%"):
        return float(value.strip()[:-1].replace(",", ".")) / 100
    if isinstance(value, int | float) and value >= 1:
        raise ValueError(f'{value} is not a share below 1; write {value}% as {value / 100:g} or "{value}%"')
    return value


class SweepFile(Keys):
    """The keys of a sweep file."""

    specs: Annotated[list[Line], Field(min_length=1), BeforeValidator(listed)]
    time: Annotated[float, BeforeValidator(_seconds)]
    trials: Annotated[int, Field(ge=1)] | None = None
    regression: Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_share)] = 0.05
    policy: Line | None = None
    strategy: Line = "auto"
    device: Line | None = None
    devices: Annotated[int, Field(ge=1)] | None = None
    wait: Annotated[float, BeforeValidator(_seconds)] | None = None
    runtime_env: bool = False


@dataclass
class SweepConfig:
    """What a sweep tunes, and for how long. It comes from a sweep file, or from a model's operators."""

    path: Path  # of that file
    on_this_machine: bool
    time_s: float
    trials: int | None
    devices: Mapping[str, str | None]  # by target, as `--device` would name it
    regression: float = 0.05
    strategy: str = "auto"
    policy_path: Path | None = None
    resources: ResourceOptions = field(default_factory=ResourceOptions)
    # Only where the kernels are parts of one whole, and their sum counts: how much each one's time weighs in it.
    weights: dict[Kernel, float] = field(default_factory=dict)
    problems: dict[str, list[Problem]] = field(default_factory=dict)  # by their target's key
    broken: dict[str, str] = field(default_factory=dict)  # by spec, what is wrong with it
    warnings: list[str] = field(default_factory=list)
    versions: dict[str, set[str]] = field(default_factory=dict)  # by the kernel's name
    _named: dict[str, Kernel] = field(default_factory=dict)
    _seen: dict[str, Kernel] = field(default_factory=dict)

    @property
    def keys(self) -> tuple[str, str]:
        """What makes two sweeps the same: the file's name and kernels, wherever Ray has copied it to; or its place."""
        return digest(self.path.name, sorted(self._named)), digest(socket.gethostname(), str(self.path.resolve()))

    def device_for(self, kernel: Kernel) -> str | None:
        """A kernel that no emulator can run goes to its own devices."""
        wanted = self.devices[kernel.target.name]
        return None if _emulates(wanted) and not kernel.target.emulator_module else wanted

    def add_script(self, path: Path) -> None:
        """It is run now, for the calls of its Triton kernels."""
        from farm.triton.script import require_triton

        require_triton("a script")
        from farm.triton.recording import recorded_problems

        arch = emulated_arch(self.devices["triton"], TARGETS["triton"])
        problems, failure = recorded_problems(path, arch, _SCRIPT_SHARE * self.time_s)
        for problem in problems:
            self._note(kernel := problem.kernel)
            if self._seen.setdefault(digest(kernel.spec.name, kernel.version, problem.shape), kernel) is kernel:
                self.problems.setdefault("triton", []).append(problem)
        if failure:
            raise FarmError(f"{path}: {failure}")

    def _note(self, kernel: Kernel) -> None:
        with kernel.blamed():
            emulated_arch(self.device_for(kernel), kernel.target)
        self.warnings += kernel.warnings
        namesake = self._named.setdefault(kernel.spec.name, kernel)
        if namesake.version != kernel.version:
            self.warnings.append(
                f"{namesake.label} and {kernel.label} are both named {kernel.spec.name!r}, "
                "and `farm best` answers for only one of them; rename one"
            )
        self.versions.setdefault(kernel.spec.name, set()).add(kernel.version)

    def add(self, kernel: Kernel) -> None:
        self._note(kernel)
        for shape in kernel.shapes(None):
            first = self._seen.setdefault(digest(kernel.spec.name, kernel.version, shape), kernel)
            try:
                if first is kernel:
                    is_early = len(self._seen) <= _CHECKED_AT_ONCE
                    found = (
                        checked_problems(kernel, [shape], self.on_this_machine)
                        if is_early
                        else [Problem(kernel, shape, is_deferred=True)]
                    )
                    self.problems.setdefault(kernel.target.key, []).extend(found)
                elif (first.spec.params, first.spec.constraints) != (kernel.spec.params, kernel.spec.constraints):
                    raise FarmError(
                        f"{kernel.label}: {first.label} has its kernel and shape, with another space; merge them"
                    )
            except FarmError as error:  # its other shapes go on
                self.broken.setdefault(kernel.label, str(error))


def _spec_paths(config: SweepConfig, patterns: list[str]) -> Iterator[Path]:
    folder = config.path.parent
    for pattern in patterns:
        if (path := locate(folder, pattern)).exists() or not glob.has_magic(pattern):
            yield Path(os.path.normpath(path))
            continue
        names = glob.glob(os.path.expanduser(pattern.replace("\\", "/")), root_dir=folder, recursive=True)
        if len(names) > MAX_SPECS:
            raise FarmError(f"{config.path}: specs: {pattern!r} matches more than {MAX_SPECS:,} files")
        paths = [Path(os.path.normpath(folder / name)) for name in sorted(names)]
        if not (paths := [path for path in paths if path.resolve() != config.path.resolve()]):
            config.broken[str(folder / pattern)] = f"{config.path}: specs: {pattern!r} matches no file"
        yield from paths


def load_sweep(path: Path, on_this_machine: bool) -> SweepConfig:
    """Raises `FarmError` for what is wrong with the sweep file itself. What is wrong with a spec is in `broken`."""
    file = read_toml(path, SweepFile)
    policy = locate(path.absolute().parent, file.policy) if file.policy else None
    try:
        strategy = check_strategy(file.strategy, has_policy=policy is not None)
        if policy is not None:
            require_torch("policy")
            if not os.access(policy.parent, os.W_OK):
                raise FarmError(f"policy: {policy.parent} is not a folder that can be written to")
    except FarmError as error:
        raise FarmError(f"{path}: {str(error).replace('--', '')}") from None
    devices = dict.fromkeys(TARGETS, chosen_device(file.device))
    config = SweepConfig(path, on_this_machine, file.time, file.trials, devices, file.regression, strategy, policy)
    config.resources = ResourceOptions(file.devices, file.wait, file.runtime_env)
    for spec in dict.fromkeys(_spec_paths(config, file.specs)):
        try:
            if spec.suffix.lower() == ".py":
                config.add_script(spec)
            else:
                config.add(load_kernel(spec))
        except FarmError as error:
            config.broken[str(spec)] = str(error)
    return config
