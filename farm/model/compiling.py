"""One `farm compile` from start to end. Nothing in the output's folder changes until all is built."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from farm.folders import require_writable, write_folder
from farm.loader.model import CompiledModel
from farm.loader.model_manifest import MANIFEST, Port
from farm.model import calibration, tuning
from farm.model.devices import absent_device, local_device
from farm.model.library import build_library, write_manifest
from farm.model.network import Network
from farm.model.order import Order
from farm.model.plans import Plan
from farm.model.tables import Tables
from kernelgen.compiler import deep_recursion
from kernelgen.errors import CompilerError
from kernelgen.graph.flow import Flow
from kernelgen.graph.int8 import Grid, probe_ranges
from records.errors import FarmError
from workers.arrays import Array, dtype_of
from workers.runners import cpu_device
from workers.scratch import Scratch

Note = Callable[[str], None]
Samples = Sequence[Sequence[Array]]
_PROFILE_RUNS, _PROFILE_S = 20, 2.0


def _outputs_on_this_cpu(
    order: Order, flow: Flow, grids: Mapping[str, Grid], ports: tuple[list[Port], list[Port]], samples: Samples
) -> list[list[Array]]:
    """For each output, its value on each sample."""
    plan = Plan(order := dataclasses.replace(order, profile=False, level=2), "c", cpu_device.describe(), grids)
    plan.add(1, flow)
    with tempfile.TemporaryDirectory() as folder:
        build_library(order, *ports, [Tables(plan)], Path(folder))
        with contextlib.closing(CompiledModel(Path(folder))) as model:
            return [list(values) for values in zip(*(model.run(sample) for sample in samples), strict=True)]


def _calibrated(order: Order, network: Network, samples: Samples) -> tuple[dict[str, Grid], list[list[Array]]]:
    """The grid of each product that can be quantized, and the outputs in float32."""
    names = probe_ranges(flow := network.flow(1, 2))
    probes = [Port("end", "float32", (1,), None)] * (2 * len(names))
    found = _outputs_on_this_cpu(order, flow, {}, (network.inputs, [*network.outputs, *probes]), samples)
    seen: dict[str, list[Array]] = {}
    for at, name in enumerate(names):
        seen.setdefault(name, []).extend(
            found[len(network.outputs) + 2 * at] + found[len(network.outputs) + 2 * at + 1]
        )
    grids = {
        name: Grid.covering(float(np.min(ends)), float(np.max(ends)), order.is_symmetric)
        for name, ends in seen.items()
        if np.isfinite(ends).all()
    }
    return grids, found[: len(network.outputs)]


def _plans(order: Order, network: Network, grids: Mapping[str, Grid], note: Note) -> list[Plan]:
    local = {target: local_device(order, target) for target in order.targets}
    is_remote = order.level == 3 and order.address is not None  # the cluster may have what this machine lacks
    quiet = dataclasses.replace(order, device=None)
    plans = []
    for target, device in local.items():
        device = device or (
            absent_device(quiet, target, lambda _: None) if is_remote else absent_device(order, target, note)
        )
        plans.append(plan := Plan(order, target, device, grids))
        for batch in network.batches:
            plan.add(batch, network.flow(batch, order.level))
    if order.level == 3:
        tunable = [plan for plan in plans if local[plan.target] or (is_remote and plan.target != "metal")]
        if left := [plan.target for plan in plans if plan not in tunable]:
            note(f"note: there is no device to tune {' or '.join(left)} on")
        tuning.tune(order, tunable, note)
    for plan in plans:
        if is_remote and not local[plan.target]:
            plan.device = absent_device(order, plan.target, note)
        if order.level >= 2:
            tuning.recall(order, plan)
    return plans


def _profile(folder: Path, inputs: Sequence[Port], samples: Samples, note: Note) -> dict[str, Any] | None:
    generator = np.random.default_rng(0)
    sample = (
        samples[0]
        if samples
        else [generator.uniform(0.25, 1.75, port.shape).astype(dtype_of(port.dtype)) for port in inputs]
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
def _blamed(order: Order) -> Iterator[None]:
    try:
        with deep_recursion():
            yield
    except CompilerError as error:
        raise FarmError(f"{order.model}: {error}") from None
    except MemoryError:
        raise FarmError(f"{order.model}: there is not enough memory to compile it") from None
    except OSError as error:
        raise FarmError(f"cannot compile to {order.folder}: {error.strerror}; check --to and TMPDIR") from None


def compile_model(order: Order, note: Note) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Returns what `model.json` holds, and the profile of one sample if that is asked for."""
    with _blamed(order), contextlib.closing(Scratch()) as scratch:
        require_writable(order.folder)
        network = Network(order)
        samples = calibration.read_samples(order.calibration, network.inputs) if order.calibration else []
        grids, exact = _calibrated(order, network, samples) if samples else ({}, [])
        tables = list(map(Tables, _plans(order, network, grids, note)))
        (folder := scratch.path / "model").mkdir()
        manifest = build_library(order, network.inputs, network.outputs, tables, folder)
        if samples:
            if "c" in order.targets:
                with contextlib.closing(CompiledModel(folder, "c")) as model:
                    found = [list(values) for values in zip(*map(model.run, samples), strict=True)]
            else:
                found = _outputs_on_this_cpu(
                    order, network.flow(1, 2), grids, (network.inputs, network.outputs), samples
                )
            manifest["int8"] = {
                "symmetric": order.is_symmetric,
                "products": len(grids),
                "samples": len(samples),
                "errors": list(map(calibration.error_of, (port.name for port in network.outputs), exact, found)),
            }
            write_manifest(folder, manifest)
        profile = _profile(folder, network.inputs, samples, note) if order.profile else None
        write_folder(order.folder, {name: (folder / name).read_bytes() for name in (*manifest["files"], MANIFEST)})
    return manifest, profile
