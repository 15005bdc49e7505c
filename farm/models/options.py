"""What `farm compile` is asked for, checked."""

import re
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from farm.models.cpus import CpuLevel, levels_named
from farm.records.errors import FarmError
from farm.spec.schema import suggestion
from farm.targets import HOST, TARGETS
from farm.text.options import check_count, parse_duration
from farm.tuning.options import ResourceOptions

_RANKS = {name: target.model.rank for name, target in TARGETS.items() if target.model}
PREFERENCE = sorted(_RANKS, key=_RANKS.__getitem__)
DEFAULT_TIME = "2m"
MAX_BATCH, MAX_THREADS = 4096, 1024
_DIM = r"([^=]+)=\s*([0-9]{1,10})(?:\s*\.\.\s*([0-9]{1,10}))?(?:\s*[,;]|\s|$)"


@dataclass(frozen=True)
class CompileOptions:
    """The options of `farm compile`."""

    model: Path
    folder: Path
    name: str = "model"
    targets: tuple[str, ...] = (HOST.name,)  # the best first
    level: int = 2
    threads: int = 1
    dims: Mapping[str, int | range] | None = None
    batches: tuple[int, ...] = ()  # to make code for; none leaves that to the compiler
    custom: tuple[Path, ...] = ()
    calibration: Path | None = None
    is_symmetric: bool = False
    is_direct: bool = False
    profile: bool = False
    device: str | None = None  # of the first target
    time_s: float = 120
    trials: int | None = None
    address: str | None = None
    resources: ResourceOptions = field(default_factory=ResourceOptions)
    db: str | None = None
    force: bool = False
    cpus: tuple[CpuLevel, ...] = ()  # the best first; none stands for this machine's


def _words(given: list[str] | None) -> list[str]:
    return re.findall(r"[^,;\s]+", " ".join(given or ()))


def _targets(given: list[str] | None) -> tuple[str, ...]:
    names = {word.lower() for word in _words(given)} or {HOST.name}
    if unknown := sorted(names.difference(PREFERENCE)):
        raise FarmError(f"--target {unknown[0]!r} is not a target for models; {suggestion(unknown[0], PREFERENCE)}")
    return tuple(name for name in PREFERENCE if name in names or (name == HOST.name and len(names) > 1))


def _dims(given: list[str] | None) -> dict[str, int | range]:
    """A model's names can be any text, so only `=NUMBER,` ends one."""
    dims: dict[str, int | range] = {}
    for text in given or ():
        if not re.fullmatch(f"(?:{_DIM})+", text.strip()):
            raise FarmError(f"--dim {text!r} is not of the form NAME=SIZE,NAME=LEAST..MOST")
        for name, least, most in re.findall(_DIM, text.strip()):
            sizes = range(int(least), int(most) + 1) if most else int(least)
            if dims.setdefault(name.strip(), sizes) != sizes or not sizes or not 0 < int(most or least) < 2**31:
                raise FarmError(
                    f"--dim must give {name.strip()} one size from 1 to 2**31 - 1, or one range such as 1..512"
                )
    return dims


def _batches(given: str | None) -> tuple[int, ...]:
    words = _words([given or ""])
    if not all(re.fullmatch("[0-9]{1,4}", word) and 0 < int(word) <= MAX_BATCH for word in words):
        raise FarmError(f"--batch {given!r} is not a list of sizes from 1 to {MAX_BATCH}, such as 1,32")
    return tuple(sorted(set(map(int, words))))


def compile_options(options: Namespace) -> CompileOptions:
    for option in ("threads", "trials"):
        check_count(f"--{option}", getattr(options, option))
    if options.threads > MAX_THREADS:
        raise FarmError(f"--threads {options.threads} is over the limit of {MAX_THREADS}")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,39}", options.name):
        raise FarmError(f"--name {options.name!r} must be a C identifier of at most 40 characters")
    if options.symmetric and options.int8 is None:
        raise FarmError("--symmetric goes with --int8 CALIBRATION.npz")
    is_tuned = options.time is not None or options.trials is not None
    return CompileOptions(
        options.model,
        options.to,
        options.name,
        _targets([*(options.target or ()), *[HOST.name] * bool(options.cpu)]),
        2 + is_tuned if options.level is None else options.level,
        options.threads,
        _dims(options.dim),
        _batches(options.batch),
        tuple(options.custom or ()),
        options.int8,
        options.symmetric,
        options.direct,
        options.profile,
        options.device,
        parse_duration(DEFAULT_TIME if options.time is None else options.time),
        options.trials,
        options.address,
        ResourceOptions.of(options.devices, options.wait, options.runtime_env),
        options.db,
        options.force,
        levels_named(_words(options.cpu)),
    )
