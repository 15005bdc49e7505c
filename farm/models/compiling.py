"""One `farm compile` from start to end. Nothing in the output's folder changes until all is built."""

import contextlib
import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from farm.files import overwriting
from farm.models import calibration, cpus, tuning
from farm.models.devices import absent_device, local_device
from farm.models.library import build_library, write_manifest
from farm.models.merged import network_of
from farm.models.network import Network
from farm.models.options import CompileOptions
from farm.models.plans import Plan
from farm.models.tables import Tables
from farm.records.errors import FarmError
from farm.runtime.model import CompiledModel
from farm.runtime.model_manifest import MANIFEST, Port
from farm.targets import HOST, TARGETS
from farm.workers import host_cpu
from farm.workers.arrays import Array, dtype_of
from farm.workers.scratch import Scratch
from kernelgen.compiler import deep_recursion
from kernelgen.errors import CompilerError
from kernelgen.graph.flow import Flow
from kernelgen.graph.int8 import Grid, add_probes

Note = Callable[[str], None]
Samples = Sequence[Sequence[Array]]
_PROFILE_RUNS, _PROFILE_S = 20, 2.0


def _runs_on_this_cpu(
    options: CompileOptions,
    flow: Flow,
    grids: Mapping[str, Grid],
    ports: tuple[list[Port], list[Port]],
    samples: Samples,
) -> Iterator[list[Array]]:
    """The outputs for each sample."""
    options = dataclasses.replace(options, profile=False, level=2, is_direct=True, cpus=())
    (plan := Plan(options, HOST.name, host_cpu.describe(), grids)).add(1, flow)
    with tempfile.TemporaryDirectory() as folder:
        build_library(options, *ports, [Tables(plan)], Path(folder))
        with contextlib.closing(CompiledModel(Path(folder))) as model:
            yield from map(model.run, samples)


def _calibrated(options: CompileOptions, network: Network, samples: Samples) -> tuple[dict[str, Grid], Samples]:
    """The grid of each product that can be quantized, and each sample's outputs in float32."""
    probes, count = add_probes(flow := network.flow(1, 2)), len(network.outputs)
    ports = network.inputs, [*network.outputs, *(Port("probe", "float32", probe.shape, None) for probe in probes)]
    seen: dict[str, Array] = {}
    exact = []
    for outputs in _runs_on_this_cpu(options, flow, {}, ports, samples):
        exact.append(outputs[:count])
        for probe, data in zip(probes, outputs[count:], strict=True):
            ends = np.vstack([probe.ends(data), *([seen[probe.site]] if probe.site in seen else [])])
            seen[probe.site] = np.stack([ends.min(0), ends.max(0)])
    finite = {site: ends for site, ends in seen.items() if np.isfinite(ends).all()}
    return {site: Grid.covering(ends[0], ends[1], options.is_symmetric) for site, ends in finite.items()}, exact


def _errors(
    options: CompileOptions, network: Network, grids: Mapping[str, Grid], samples: Samples, exact: Samples, folder: Path
) -> dict[str, Any]:
    """Every target does the same arithmetic, so the CPU answers for them all."""
    if HOST.name in options.targets and not options.cpus:
        with contextlib.closing(CompiledModel(folder, HOST.name)) as model:
            found = list(map(model.run, samples))
    else:
        found = list(_runs_on_this_cpu(options, network.flow(1, 2), grids, (network.inputs, network.outputs), samples))
    names = (port.name for port in network.outputs)
    errors = list(map(calibration.error_of, names, zip(*exact, strict=True), zip(*found, strict=True)))
    return {"symmetric": options.is_symmetric, "products": len(grids), "samples": len(samples), "errors": errors}


def _plans(options: CompileOptions, network: Network, grids: Mapping[str, Grid], note: Note) -> list[Plan]:
    local = {target: local_device(options, TARGETS[target]) for target in options.targets}
    is_remote = options.level == 3 and options.address is not None  # the cluster may have what this machine lacks
    quiet = dataclasses.replace(options, device=None)
    plans = []
    for target, device in local.items():
        device = device or (
            absent_device(quiet, target, lambda _: None) if is_remote else absent_device(options, target, note)
        )
        named = [
            Plan(options, target, cpu.device, grids, cpu, network.dimensions)
            for cpu in options.cpus
            if target == HOST.name
        ]
        plans += named or [Plan(options, target, device, grids, None, network.dimensions)]
    for plan in plans:
        for program in network.programs(options.level):
            plan.add(*program)
    if options.level == 3:
        tunable = [plan for plan in plans if local[plan.target.name] or (is_remote and not plan.support.has_cpu_check)]
        tunable = [plan for plan in tunable if not plan.cpu or plan.device.name != plan.cpu.name]
        if left := [plan.name for plan in plans if plan not in tunable]:
            note(f"note: there is no device to tune {' or '.join(left)} on")
        tuning.tune(options, tunable, note)
    for plan in plans:
        if is_remote and not local[plan.target.name]:
            plan.device = absent_device(options, plan.target.name, note)
        if options.level >= 2:
            tuning.recall(options, plan)
    return plans


def _profile(folder: Path, network: Network, samples: Samples, note: Note) -> dict[str, Any] | None:
    generator = np.random.default_rng(0)
    sample = (  # as integers these are 0, which is in range as any index
        samples[0]
        if samples
        else [
            generator.uniform(0.25, 1, shape).astype(dtype_of(port.dtype))
            for port, shape in zip(network.inputs, network.dimensions.usual_shapes, strict=False)
        ]
    )
    try:
        with contextlib.closing(CompiledModel(folder)) as model:
            model.run(sample)
            first = model.profile()  # which has touched every page
            for _ in range(max(1, min(_PROFILE_RUNS, int(1000 * _PROFILE_S / max(first["time_ms"], 1e-3))))):
                model.run(sample)
            return model.profile()
    except FarmError as error:
        note(f"note: there is no profile to show, since the model was not run: {error}")
        return None


@contextlib.contextmanager
def _blamed(options: CompileOptions) -> Iterator[None]:
    try:
        with deep_recursion():
            yield
    except CompilerError as error:
        raise FarmError(f"{options.model}: {error}") from None
    except MemoryError:
        raise FarmError(f"{options.model}: there is not enough memory to compile it") from None
    except OSError as error:
        raise FarmError(f"cannot compile to {options.folder}: {error.strerror}; check --to and TMPDIR") from None


def _source(options: CompileOptions) -> str:
    return os.path.relpath(options.model.resolve(), options.folder.resolve())


def _objection(options: CompileOptions, network: Network, earlier: dict[str, Any]) -> str | None:
    """An older manifest does not say which file it is from."""
    ports = [port.name for port in (*network.inputs, *network.outputs)]
    its_ports = [port["name"] for key in ("inputs", "outputs") for port in earlier.get(key, ())]
    is_same = earlier["source"] == _source(options) if "source" in earlier else ports == its_ports
    if is_same and earlier.get("name") == options.name:
        return None
    return f"holds another model ({earlier.get('name')}, from {earlier.get('source', 'an unknown file')})"


def compile_model(options: CompileOptions, note: Note) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Returns what `model.json` holds, and the profile of one sample if that is asked for."""
    with _blamed(options), contextlib.closing(Scratch()) as scratch:
        cpus.compiler_for(options.cpus)  # to fail before the work
        network = network_of(options)
        objection = functools.partial(_objection, options, network)
        overwriting.require_folder(options.folder, MANIFEST, objection, options.force)
        samples = calibration.read_samples(options.calibration, network.inputs) if options.calibration else []
        for text in network.notes:
            note(f"note: {text}")
        sampled = network.fixed_at([each.shape for each in samples[0]]) if samples else network
        grids, exact = _calibrated(options, sampled, samples) if samples else ({}, [])
        tables = list(map(Tables, _plans(options, network, grids, note)))
        (folder := scratch.path / "model").mkdir()
        manifest = build_library(options, network.inputs, network.outputs, tables, folder)
        if samples:
            manifest["int8"] = _errors(options, sampled, grids, samples, exact, folder)
            write_manifest(folder, manifest)
        profile = _profile(folder, network, samples, note) if options.profile else None
        files, manifest["source"] = {name: (folder / name).read_bytes() for name in manifest["files"]}, _source(options)
        manifest = overwriting.write_folder(options.folder, MANIFEST, manifest, files, objection, options.force)
    return manifest, profile
