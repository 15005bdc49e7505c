"""One operator's code for a target, and how to launch it."""

import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from farm.models.plans import Piece, Plan
from farm.records import kernel
from farm.records.errors import FarmError
from farm.records.job import BuildJob, Sources
from farm.records.kernel import Arg, Geometry
from farm.records.measurement import CandidateError
from farm.spec.sources import gather
from farm.targets.cuda import ptxas
from farm.workers.building.generated import tensor_maps_of
from kernelgen.compiler import printed, programs
from kernelgen.compute import value
from kernelgen.compute.external import External
from kernelgen.compute.operator import size_arguments
from kernelgen.derive.knobs import Value
from kernelgen.errors import ScheduleError
from kernelgen.generator import scheduled
from kernelgen.graph.dims import dim, is_fixed, most
from kernelgen.machine import Cpu, Gpu, Machine
from kernelgen.printers import c
from kernelgen.printers.source import Launch, Source

_ALONE = (1, 1, 1)


@dataclass(frozen=True)
class Code:
    """One operator's source files and launches, for one target."""

    name: str
    files: Mapping[str, bytes]  # by their path within the target's folder; the first is the one to compile
    arguments: tuple[str, ...]  # the names by which the launches know a step's inputs and outputs
    launches: Sequence[Launch]
    scratch: Mapping[str, int] = field(default_factory=dict)
    scalars: Mapping[str, int | float] = field(default_factory=dict)
    sizes: tuple[str, ...] = ()  # the names by which they know its run-time sizes
    grids: Sequence[Sequence[str]] = ()  # of the launches, where they follow those sizes
    flags: tuple[str, ...] = ()
    failure: str = ""  # as an external function has it
    text: bytes = b""  # on a GPU: what the driver compiles
    binary: bytes = b""
    portable: "Code | None" = None  # where the binary is for one architecture alone: the same work, for later GPUs
    when: str = ""  # the run-time sizes at which its launches run, in Python's notation, unless they always do
    others: "Sequence[Code]" = ()  # the same work, for the other sizes

    @property
    def variants(self) -> "tuple[Code, ...]":
        return (self, *filter(None, [self.portable]), *(each for its in self.others for each in its.variants))


def _source(plan: Plan, piece: Piece, name: str, machine: Machine, config: Mapping[str, Value]) -> Source:
    is_plain = isinstance(machine, Cpu) and plan.options.level < 2  # a GPU cannot do without a schedule
    _, state = scheduled(piece.operator, machine, config, "" if is_plain else None)
    *_, (_, program) = programs(state)
    return c.source(program, name, borrows_scratch=True) if isinstance(machine, Cpu) else printed(program, name)


def _precompiled(plan: Plan, code: Code, sources: Sources, entry: str, args: tuple[Arg, ...]) -> Code:
    """With its PTX and its cubin. A user's function gets the name that it has in those."""
    first = code.launches[0]
    given: tuple[kernel.Argument, ...] = (*(arg.name for arg in args), *tensor_maps_of(first))
    launch = kernel.Launch("", entry, given, Geometry(first.grid, first.block))
    job = BuildJob(plan.target.name, "", plan.device.arch, "", sources, (launch,), {}, args, 0)
    with tempfile.TemporaryDirectory() as folder:
        build = plan.target.toolchain().build(job, Path(folder))
    launches = [dataclasses.replace(first, function=build.launches[0].function), *code.launches[1:]]
    return dataclasses.replace(
        code, launches=launches, text=build.files[ptxas.PTX], binary=build.files[build.launches[0].module]
    )


def _args(names: Sequence[str], sizes: Sequence[str]) -> tuple[Arg, ...]:
    return tuple(Arg(name, "int32", value=1) if name in sizes else Arg(name, "uint8", shape=(1,)) for name in names)


def _generated(plan: Plan, piece: Piece, name: str, machine: Machine, config: Mapping[str, Value]) -> Code:
    prefix = plan.options.name.lower() + f"_{plan.word}" * bool(plan.cpu)
    source = _source(plan, piece, f"{prefix}_{name}", machine, config)
    arguments, text = tuple(each.buffer.name for each in piece.operator.arguments), source.text.encode()
    sizes, grids = tuple(size_arguments(piece.operator.sizes)), source.sizing.grids if source.sizing else ()
    launches = source.launches or [Launch(source.entry, (*arguments, *sizes, *source.scratch), _ALONE, _ALONE, 0)]
    code = Code(
        name,
        {f"{name}.{plan.target.suffix}": text},
        arguments,
        launches,
        source.scratch,
        sizes=sizes,
        grids=grids,
        flags=source.flags,
    )
    if plan.support.is_precompiled:
        sources = Sources(text, flags=source.flags)
        return _precompiled(plan, code, sources, launches[0].function, _args(launches[0].arguments, sizes))
    return dataclasses.replace(code, text=text) if source.launches else code


def _joined(code: Code, others: Sequence[Code]) -> Code:
    """With their files. Only one of them runs, so they share their scratch memory."""
    every = [code, *others]
    names = dict.fromkeys(name for each in every for name in each.scratch)
    scratch = {name: max(each.scratch.get(name, 0) for each in every) for name in names}
    files = {name: content for each in every for name, content in each.files.items()}
    return dataclasses.replace(code, files=files, scratch=scratch)


def _in_config(plan: Plan, piece: Piece, name: str, config: Mapping[str, Value], when: str) -> Code:
    code = dataclasses.replace(_generated(plan, piece, name, machine := plan.machine, config), when=when)
    if not isinstance(machine, Gpu) or b".target sm_90a" not in code.text:
        return code
    portable = _generated(plan, piece, f"{name}_portable", dataclasses.replace(machine, is_portable=True), {})
    return dataclasses.replace(_joined(code, [portable]), text=b"", portable=dataclasses.replace(portable, when=when))


def generated_code(plan: Plan, piece: Piece) -> Code:
    choices = [(each.config, each.when) for each in piece.parts] or [(piece.winner.get("config", {}), "")]
    if all(when for _, when in choices):
        choices.append(({}, f"not ({' or '.join(when for _, when in choices)})"))
    try:
        code, *others = (
            _in_config(plan, piece, piece.name + f"_{at}" * bool(at), *choice) for at, choice in enumerate(choices)
        )
    except (ScheduleError, CandidateError) as error:
        raise FarmError(f"cannot be built for {plan.target.name}: {error}") from None
    return dataclasses.replace(_joined(code, others), others=others)


def external_code(plan: Plan, function: External, folder: str) -> Code:
    """`folder` is the one of its source file, which several functions may share."""
    language = plan.target.language or ""
    if language not in function.sources:
        remedy = f"give kg.external {language}=..., or " if language in ("c", "cuda") else ""
        raise FarmError(f"has no function for {plan.target.name}; {remedy}define it with kg.compute")
    path, entry = function.sources[language]
    sources, _ = gather(path.parent, path.name, (), ())
    given = {f"a{at}": each for at, each in enumerate((*function.arguments, *function.outputs))}
    scalars = {name: each for name, each in given.items() if isinstance(each, int | float)}
    sizes = tuple(name for name, each in given.items() if isinstance(each, value.Value))
    if language == "cuda" and not is_fixed(*(block := tuple(map(dim, function.block)))):
        raise FarmError(f"has the block {block}; only its grid can follow a symbolic dimension")
    x, y, z, *block_sizes = (most(dim(size)) for size in (*function.grid, *function.block))
    files = {f"source.{plan.target.suffix}": sources.main, **sources.files}
    code = Code(
        entry,
        {f"{folder}/{name}": content for name, content in files.items()},
        tuple(name for name in given if name not in (*scalars, *sizes)),
        [Launch(entry, tuple(given), (x, y, z), (block_sizes[0], block_sizes[1], block_sizes[2]), 0)],
        scalars=scalars | dict.fromkeys(sizes, 0),
        sizes=sizes,
        flags=("-O3",),
        failure=function.failure,
    )
    if not plan.support.is_precompiled:
        return code
    args = tuple(
        Arg(name, "int64" if isinstance(code.scalars[name], int) else "float32", value=code.scalars[name])
        if name in code.scalars
        else Arg(name, "uint8", shape=(1,))
        for name in given
    )
    try:
        return _precompiled(plan, code, sources, entry, args)
    except CandidateError as error:
        raise FarmError(f"{path.name} does not build: {error}") from None
