"""What a worker is asked to do, and the build that passes from one job to the next."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from farm.records.candidate import Value
from farm.records.digest import FileDigests, digest
from farm.records.kernel import Arg, Launch, Workload


@dataclass(frozen=True)
class Sources:
    """A kernel's text with all that it includes, flattened so that it builds in any one folder."""

    main: bytes
    files: Mapping[str, bytes] = field(default_factory=dict)
    flags: tuple[str, ...] = ()
    is_cpp: bool = False  # whether its suffix or its flags say that it is C++


@dataclass(frozen=True)
class Recipe:
    """What a worker generates a kernel's source from, together with the job's macros."""

    operator: str  # as JSON
    language: str
    schedule: str | None  # a hand-written one
    limits: Mapping[str, int]  # the device's
    threads: int
    checks_bounds: bool
    is_sparse: bool  # whether it is `int6_sparse_matmul`, which has a kernel of its own for sparse tensor cores


@dataclass(frozen=True)
class BuildJob:
    """Everything that decides a build, so its digest keys the build cache. `base` and `siblings` only save work."""

    target: str
    toolchain: str
    arch: str
    device: str  # its name: a C compiler tunes for the very CPU
    sources: Sources
    launches: tuple[Launch, ...]  # with no module yet, and each function as the source names it
    macros: Mapping[str, Value]
    args: tuple[Arg, ...]
    timeout_s: float
    transforms: tuple[str, ...] | None = None  # None: they are not searched, so none need be offered
    counts_cycles: bool = False  # whether the runner needs a copy of the kernel that times itself
    recipe: Recipe | None = None  # with one, `sources` holds only flags
    base: "Build | None" = None  # the same config without transforms, whose PTX need not be compiled again
    # Names that the source seems to declare, or not to use. One is defined only if the compiler then misses it.
    withheld_macros: Mapping[str, Value] = field(default_factory=dict)
    has_own_timeout: bool = False  # whether the spec sets it; if not, a slow compiler may take longer
    # The launches of some configs with other entries, and of this one. A compiler may instantiate them together.
    siblings: tuple[tuple[Launch, ...], ...] = ()

    @property
    def entry(self) -> str:
        return self.launches[0].function


@dataclass(frozen=True)
class Build:
    """A compiled candidate: modules, scratch buffers and an ordered list of launches."""

    target: str
    files: Mapping[str, bytes]  # self-contained source and the binary, as `export` writes them
    command: str  # a shell command that makes the binary from the source, in their folder
    args: tuple[Arg, ...]  # a scalar's value and a scratch array's shape may depend on the config
    launches: tuple[Launch, ...]
    code: str  # equal for builds that do the same thing: machine code, launches and scalars
    scratch: Mapping[str, int] = field(default_factory=dict)  # bytes by name
    symbols: Mapping[str, str] = field(default_factory=dict)  # a `symbol` arg's name in the binary
    resources: Mapping[str, Any] = field(default_factory=dict)
    features: Mapping[str, float] | None = None  # of the PTX before any transform
    offered: tuple[str, ...] = ()  # the transforms that apply to it; worked out only when none is applied
    support: Mapping[str, bytes] = field(default_factory=dict)  # for the runner alone; never exported
    reads: FileDigests = field(default_factory=dict)  # the node's own headers and libraries that went into it
    threads: int = 1  # the cores that it may use
    # Of generated code with run-time sizes: as in a `Sizing`, and the steps in which its loops cover the sizes.
    formulas: Mapping[str, str] = field(default_factory=dict)
    tiles: tuple[int, ...] = ()

    @property
    def workspaces(self) -> tuple[Arg, ...]:
        """Its args with the role "scratch". Unlike a generated kernel's `scratch`, they have guard zones."""
        return tuple(arg for arg in self.args if arg.role == "scratch")


def code_digest(machine_code: Any, launches: Sequence[Launch], args: Sequence[Arg]) -> str:
    """For `Build.code`."""
    workspaces = [arg.shape for arg in args if arg.role == "scratch"]
    return digest(machine_code, [each.as_json() for each in launches], [arg.value for arg in args], *workspaces)


def with_room_for(workload: Workload, builds: Sequence[Build]) -> Workload:
    """With each scratch array as large, and with as many threads, as any of the builds needs."""
    by_size = sorted((arg for build in builds for arg in build.workspaces), key=lambda arg: arg.nbytes)
    largest = {arg.name: arg for arg in by_size}
    threads = max(workload.method.threads, *(build.threads for build in builds))
    args = tuple(largest.get(arg.name, arg) for arg in workload.args)
    return dataclasses.replace(workload, args=args, method=dataclasses.replace(workload.method, threads=threads))


@dataclass(frozen=True)
class SamplingPlan:
    """When to stop sampling."""

    min_samples: int
    max_samples: int
    budget_ms: float  # kernel time for each build, once it has `min_samples`
    precision: float  # stop when every build's relative standard error is below this
    best_ms: float | None = None  # a build that is clearly slower than this is cut short


@dataclass(frozen=True)
class MeasureJob:
    """Check and time some builds on one device, interleaved."""

    workload: Workload
    builds: tuple[Build, ...]
    plan: SamplingPlan | None  # None: one checked call and nothing more
    baseline: Build | None = None  # its output is the reference, where the workload has none
    serial: int | None = None  # by which it can be cancelled on its node

    @property
    def workloads(self) -> tuple[Workload, ...]:
        return (self.workload,)

    @property
    def threads(self) -> int:
        return max(build.threads for build in (*self.builds, self.baseline) if build)


@dataclass(frozen=True)
class Check:
    """One checked call on a data set."""

    data_set: str
    workload: Workload
    jittered: tuple[Workload, ...] = ()  # an output may be off by as much as theirs differ from the expected one
    is_decisive: bool = False  # whether a failure makes the checks after it needless


@dataclass(frozen=True)
class CheckJob:
    """Load one build once, and check it on several data sets."""

    workload: Workload  # the usual data, with the deadline
    build: Build
    checks: tuple[Check, ...]
    baseline: Build | None = None
    serial: int | None = None

    @property
    def workloads(self) -> tuple[Workload, ...]:
        return (self.workload, *(each for check in self.checks for each in (check.workload, *check.jittered)))

    @property
    def threads(self) -> int:
        return max(build.threads for build in (self.build, self.baseline) if build)


@dataclass(frozen=True)
class DigestJob:
    """Tell what some files hold now, on a node that builds."""

    paths: tuple[str, ...]


Job = BuildJob | MeasureJob | CheckJob | DigestJob
