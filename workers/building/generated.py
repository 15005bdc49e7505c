"""Generates a candidate's source from its operator and its config."""

import contextlib
import dataclasses
import gc
from collections.abc import Iterator, Mapping
from typing import Any, cast

from farm.records.candidate import Config
from farm.records.digest import digest
from farm.records.job import Build, BuildJob, Recipe, Sources
from farm.records.kernel import Geometry, Launch, TensorMap
from farm.records.measurement import CandidateError
from kernelgen.compiler import deep_recursion, source_of
from kernelgen.compute.operator import Operator
from kernelgen.errors import ScheduleError
from kernelgen.generator import scheduled
from kernelgen.machine import Cpu, Gpu, Machine
from kernelgen.printers.source import Launch as GeneratedLaunch
from kernelgen.printers.source import Source
from kernelgen.schedule.state import State
from kernelgen.schedule.steps import Schedule
from kernelgen.sparse.kernel import SparseKernel

_latest: dict[str, Source] = {}  # a build asks for its source again once the toolchain is done with it


def machine_of(language: str | None, limits: Mapping[str, int], threads: int) -> Machine:
    """What the tensor compiler schedules for. `limits` are a device's, or its target's `default_limits`."""
    assert language is not None
    if language == "c":
        return Cpu(**cast(dict[str, Any], limits), threads=threads)
    sizes: dict[str, Any] = {key: limits[key] for key in ("multiprocessors", "max_threads", "shared_bytes", "l2_bytes")}
    return Gpu(limits.get("capability", 0), **sizes, language=language, has_float64=bool(limits.get("float64", True)))


def knobs_of(config: Config) -> dict[str, int | str]:
    """The tensor compiler has no float parameters, and a spec with an `op` can list none."""
    return cast(dict[str, int | str], config)


def schedule_of(job: BuildJob, recipe: Recipe) -> tuple[Schedule, State]:
    machine = machine_of(recipe.language, recipe.limits, recipe.threads)
    return scheduled(
        Operator.from_json(recipe.operator), machine, knobs_of(job.macros), recipe.schedule, recipe.checks_bounds
    )


def sparse_kernel(job: BuildJob, recipe: Recipe) -> SparseKernel | None:
    machine = machine_of(recipe.language, recipe.limits, recipe.threads)
    return SparseKernel.on(Operator.from_json(recipe.operator), machine) if recipe.is_sparse else None


def tensor_maps_of(launch: GeneratedLaunch) -> list[TensorMap]:
    return [
        TensorMap(each.tensor, 0, each.data_type, each.sizes, each.strides, each.box, each.swizzle, False)
        for each in launch.tensor_maps
    ]


def launches_of(source: Source, module: str) -> tuple[Launch, ...]:
    return tuple(
        Launch(
            module,
            its.function,
            (*its.arguments, *tensor_maps_of(its)),
            Geometry(its.grid, its.block, its.shared_bytes),
        )
        for its in source.launches
    )


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """The compiler makes many small objects, and one full collection takes longer than most kernels do to write."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _source(job: BuildJob, recipe: Recipe) -> Source:
    if (key := digest(recipe, job.entry, job.macros)) in _latest:
        return _latest[key]
    try:
        with deep_recursion(), _no_collection():
            own = sparse_kernel(job, recipe)
            source = own.source(job.entry, job.macros) if own else source_of(schedule_of(job, recipe)[1], job.entry)
    except ScheduleError as error:
        raise CandidateError("compile_error", f"schedule: {error}") from None
    _latest.clear()
    return _latest.setdefault(key, source)


def with_formulas(build: Build, job: BuildJob, recipe: Recipe) -> Build:
    """With what its run-time sizes decide, if it has any."""
    if job.base:
        return dataclasses.replace(build, formulas=job.base.formulas, tiles=job.base.tiles)
    if (sizing := _source(job, recipe).sizing) is None:
        return build
    formulas = {f"scratch/{name}": text for name, text in sizing.scratch.items()}
    for at, grid in enumerate(sizing.grids):
        formulas |= {f"launches/{at}/geometry/grid/{axis}": text for axis, text in enumerate(grid)}
    moving = {path: text for path, text in formulas.items() if not text.isdigit()}
    return dataclasses.replace(build, formulas=moving, tiles=sizing.tiles)


def generate(job: BuildJob, recipe: Recipe) -> tuple[BuildJob, Source]:
    """The job as it would be for that source, had a user written it."""
    source = _source(job, recipe)
    sources = Sources(source.text.encode(), flags=source.flags + job.sources.flags)
    launches = (dataclasses.replace(job.launches[0], function=source.entry),)
    return dataclasses.replace(job, sources=sources, launches=launches, macros={}, recipe=None), source
