"""What a target declares: where its code is, and what it can do. Each folder of `farm.targets` has one `Target`."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, cast

from farm.records.device import Device
from farm.records.job import Build, BuildJob

if TYPE_CHECKING:
    from farm.workers.runner import Runner

Capability = Literal[
    "launch",  # kernels run as a grid of blocks, so a spec has a [launch] table
    "keywords",  # the kernel is a Python function, which takes the config as keywords
    "launches",  # a spec may list several calls
    "cluster",  # a launch may have a `cluster`, or be `cooperative`
    "structs",  # an argument may be a struct or a null pointer
    "tensor_map",  # an argument may be a descriptor for tensor copies
    "shared_bytes",  # launch.shared_bytes
    "symbol",  # an argument may be copied to a variable of the module
    "templates",  # the source is always C++, so the entry may be a C++ name
    "transforms",  # PTX transforms are searched
    "timer",  # measure.timer
    "energy",  # measure.objective = "energy"; the runner has `sensors`
    "threads",  # measure.threads
    "cold_cache",  # measure.cache = "cold"
    "fence",  # the runner has `fence`
    "native",  # only a node that has the device can build for it
    "reuse_sandbox",  # a kernel cannot touch the process, so off the CPU one serves candidates until one fails
]


class Toolchain(Protocol):
    """A module that compiles a candidate."""

    def identify(self) -> str:
        """Name the tools and their versions. Raise `FarmError`, with the remedy, if they are missing."""

    def build(self, job: BuildJob, folder: Path) -> Build:
        """Build in the empty `folder`. Raise `CandidateError` for a fault of the candidate's own."""


@dataclass(frozen=True)
class ModelSupport:
    """How `farm compile` builds a model for a target."""

    rank: int  # a compiled model runs on the present target with the lowest rank
    runtime: Path  # the C code that runs a model's steps on the device; any `lib*.h` beside it goes with it
    is_precompiled: bool = False  # the toolchain builds each operator ahead of time
    is_separate_module: bool = False  # the toolchain's `build_module` builds the model, outside the shared library
    has_cpu_check: bool = False  # the toolchain's `check_object` builds each operator for the CPU too
    takes_device_arrays: bool = False
    open_as: Callable[[], str] | None = None  # gives the name under which the library opens the target


@dataclass(frozen=True)
class Target:
    """A kernel language with the devices that run it. Its modules are named, so that they load on first use."""

    name: str
    device_kind: str  # the `kind` of its devices, which `--device` takes
    toolchain_module: str  # has the functions of `Toolchain`
    runner_module: str  # names a `Runner` class in `RUNNER`
    loader_module: str | None = None  # names a `Loader` class in `LOADER`; without one, `farm.load` refuses
    capabilities: frozenset[Capability] = frozenset()
    # The limits that each device reports, with the values to assume where one does not, or there is none.
    default_limits: Mapping[str, int] = field(default_factory=dict)
    alignment: int = 16  # that a kernel, and a transform of it, may assume of every buffer, in bytes
    debug_flags: tuple[str, ...] = ("-g",)
    language: str | None = None  # in which the tensor compiler writes an `op` for it
    suffix: str = ""  # of a source file in that language
    emulator_module: str | None = None  # a runner for `--device emulator:ARCH`
    default_arch: str = ""  # to emulate where there is no device
    dispatcher: Path | None = None  # the template of `dispatch.c`, for an export of several winners
    model: ModelSupport | None = None
    takes_specs: bool = True  # or else its kernels come from a running script
    preload: tuple[str, ...] = ()  # packages that are slow to import and may be missing
    environment: Mapping[str, str] = field(default_factory=dict)  # of its sandboxes; {scratch} is the node's folder
    libraries: tuple[str, ...] = ()  # the packages that its kernels import, whose versions are part of the toolchain
    extra: str | None = None  # of kernelfarm, which a node needs for it
    fallback_kind: str | None = None  # of the devices that it runs on when asked to, or where there are no others
    can_use: Callable[[Device], bool] | None = None  # asked in a sandbox on the device's node
    # Why a device cannot load what the toolchain of that name builds, with the remedy; None if it can.
    objection: Callable[[str, Device], str | None] | None = None

    @property
    def key(self) -> str:
        """Kernels whose targets have the same one can share workers."""
        return " ".join([self.name, self.runner_module, *self.libraries]) if self.libraries else self.name

    def can(self, capability: Capability) -> bool:
        return capability in self.capabilities

    def toolchain(self) -> Toolchain:
        return cast(Toolchain, importlib.import_module(self.toolchain_module))

    def runner_module_for(self, emulate: str | None) -> str:
        return self.emulator_module if emulate and self.emulator_module else self.runner_module

    def runner(self, emulate: str | None = None) -> "type[Runner]":
        """The runner of its devices or, with an architecture to `emulate`, of its emulator."""
        return cast("type[Runner]", importlib.import_module(self.runner_module_for(emulate)).RUNNER)
