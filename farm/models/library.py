"""Writes a model's sources and weights to a folder, and builds them there."""

import concurrent.futures
import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from farm import export
from farm.export.c_templates import environment_in
from farm.models import cpus
from farm.models.options import CompileOptions
from farm.models.tables import Function, Tables
from farm.models.weights import write_weights
from farm.records.errors import FarmError
from farm.records.kernel import DTYPE_BYTES
from farm.records.measurement import CandidateError, WorkerError
from farm.runtime.model_manifest import FIXED_FORMAT_VERSION, FORMAT_VERSION, LIBRARY, MANIFEST, WASM, WEIGHTS, Port
from farm.targets import HOST
from farm.targets.c import toolchain as c_toolchain
from farm.targets.metal import toolchain as metal_toolchain
from farm.targets.wasm import toolchain as wasm_toolchain
from farm.text.formatting import plain
from farm.workers.building.source import write_files
from farm.workers.building.tool import run_tool
from kernelgen.compute.external import External
from kernelgen.compute.operator import identifier, unused
from kernelgen.graph.caches import Cache

_OWN = Path(__file__).parent
_SCREEN, _NEEDS = "runtime/screen.c", "runtime/needs.c"
_OF_A_PROGRAM = ("batch", "condition", "arena_bytes", "tensor_bytes", "product_weights_bytes")
_NATIVE = "!defined(__wasm__)"
_HIDDEN = ("-fPIC", "-fvisibility=hidden", "-pipe")
_EXPORTS = ("open_memory", "call", "call_shaped", "shapes", "layout", "error", "target", "close")


def _tensors(inputs: Sequence[Port], outputs: Sequence[Port], caches: Sequence[Cache]) -> list[dict[str, Any]]:
    tensors: list[dict[str, Any]] = []
    grown, first = {len(inputs) + cache.output: (cache.input, cache.axis) for cache in caches}, 0
    for port, role in (*((each, "in") for each in inputs), *((each, "out") for each in outputs)):
        name = unused(f"{role}_{identifier(port.name, '') or 'tensor'}", [each["parameter"] for each in tensors])
        kind = {"bool": "uint8_t", "float16": "uint16_t"}.get(port.dtype) or c_toolchain.SCALAR_TYPES[port.dtype]
        outer, inner, _ = port.layout
        is_cache = len(tensors) in (*grown, *(cache.input for cache in caches))
        axes = len(port.shape), first, -1 if port.batch_axis is None else port.batch_axis
        first += len(port.shape)
        tensors.append(
            {
                **port._asdict(),
                "parameter": name,
                "declaration": f"{'const ' * (role == 'in')}{kind} *{name}",
                "is_input": role == "in",
                "sizes": port.sizes,
                "outer": outer,
                "inner": inner,
                "entry": (DTYPE_BYTES[port.dtype], *axes, *grown.get(len(tensors), (-1, 0)), int(is_cache)),
            }
        )
    return tensors


def _target(tables: Tables, weights_at: int) -> dict[str, Any]:
    plan, support = tables.plan, tables.plan.support
    return {
        **{key: getattr(tables, key) for key in ("modules", "functions", "launches", "steps", "programs")},
        "direct_programs": tables.direct_programs,
        "faults": tables.faults,
        "sizes": tables.sizes,
        "batch_count": len({program.batch for program in plan.programs}),
        "grows_caches": plan.grows_caches,
        "name": plan.name,
        "word": plan.word,
        "folder": plan.folder,
        "has_needs": plan.target is HOST,
        "device": support.runtime.stem,
        "runtime": support.runtime,
        "condition": "defined(__wasm__)" if support.is_separate_module else _NATIVE,
        "arena_bytes": tables.arena_bytes,
        "weights_at": weights_at,
        "weights_bytes": tables.weights_bytes,
        "is_fallback": True,
    }


def _metal_check(of: Mapping[str, Any]) -> dict[str, Any]:
    """The same tables, run on the CPU. It is far too slow to be anyone's fallback."""
    counts = {launch.function: len(launch.operands) for launch in of["launches"]}
    functions = [
        Function(
            name := f"{each.name}_check",
            0,
            f"int {name}(void **, const unsigned *, const unsigned *)",
            f"return {name}(a, a[{counts[at]}], a[{counts[at] + 1}])",
        )
        for at, each in enumerate(of["functions"])
    ]
    own = {"name": "metal-check", "word": "check", "folder": "metal/check", "is_fallback": False}
    assert HOST.model is not None
    own |= {"device": HOST.model.runtime.stem, "runtime": HOST.model.runtime}
    return {**of, **own, "functions": functions, "modules": [], "condition": f"{_NATIVE} && defined(METAL_CHECK)"}


def _comment(text: str) -> str:
    """With nothing that could end a C comment, or its line."""
    return re.sub(r"[^\w +*/()<>=,.%-]|(?<=\*)/|/(?=\*)", "_", text, flags=re.ASCII)


def _sources(
    options: CompileOptions, tensors: list[dict[str, Any]], targets: list[dict[str, Any]], **more: Any
) -> dict[str, bytes]:
    environment = environment_in(_OWN, Path(export.__file__).with_name("dispatcher"))
    environment.filters |= {"printable": plain, "comment": _comment}
    has_batch = any(each["batch_axis"] is not None for each in tensors)
    parameters = [
        f"{options.name}_model *model",
        *["int64_t batch"] * has_batch,
        *(each["declaration"] for each in tensors),
    ]
    facts = {"name": options.name, "profile": options.profile, "tensors": tensors, "targets": targets, **more}
    facts |= {"has_batch": has_batch, "parameters": ", ".join(parameters)}
    texts = {name: environment.get_template(f"{name}.jinja").render(facts) for name in ("model.h", "model.c")}
    texts["names.h"] = f"#define NAMED(word) {options.name}_##word\n"
    for target in targets:
        texts[f"{target['folder']}/tables.inc"] = environment.get_template("tables.inc.jinja").render(target=target)
    runtime = [
        "plan.h",
        "memory.inc",
        "checksum.inc",
        "errors.inc",
        "threads.inc",
        "shapes.inc",
        "run.inc",
        "needs.c",
        "extensions.h",
    ]
    runtime += [Path(_SCREEN).name for target in targets if target["direct_programs"]]
    copied = {f"runtime/{name}": (_OWN / "runtime" / name).read_bytes() for name in runtime}
    for path in (target["runtime"] for target in targets):
        copied |= {f"runtime/{each.name}": each.read_bytes() for each in (path, *path.parent.glob("lib*.h"))}
    return {name: text.encode() for name, text in texts.items()} | copied


def _units(tables: Tables, with_external: bool = True) -> dict[str, tuple[str, ...]]:
    """The C files to compile, with their flags."""
    codes = (code for operator, code in tables.codes.items() if with_external or not isinstance(operator, External))
    units = {f"{tables.plan.folder}/{next(iter(its.files))}": its.flags for code in codes for its in code.variants}
    return units | ({_SCREEN: ("-O3",)} if tables.direct_programs else {})


def _kernel_commands(options: CompileOptions, every: Sequence[Tables]) -> list[list[str]]:
    """`every` has the best CPU first. What has one name for them all is built for the last."""
    shared = [*["-fopenmp"] * (options.threads > 1), *["-Og", "-g"] * (not options.level)]
    commands = {}
    for tables in every:
        plan, is_last = tables.plan, tables is every[-1]
        cpu = plan.cpu.flags if plan.cpu else (c_toolchain.native_flag(),)
        needs = [*_HIDDEN, *cpu, f"-DNEEDS=needs_{plan.word}", "-c", _NEEDS]
        commands[plan.word] = [*needs, "-o", f"{plan.folder}/needs.o"]
        units = _units(tables, is_last) | ({_SCREEN: ("-O3",)} if any(its.direct_programs for its in every) else {})
        commands |= {
            name: [*_HIDDEN, *its, *cpu, *shared, "-c", name, "-o", f"{name}.o"] for name, its in units.items()
        }
    return list(commands.values())


def _build_native(options: CompileOptions, every: Mapping[str, Tables], folder: Path) -> list[str]:
    """Returns the commands that do so again, on any machine."""
    compiler, cross = cpus.compiler_for(options.cpus), cpus.cross_compiler(options.cpus)
    commands = _kernel_commands(options, [tables for tables in every.values() if tables.plan.target is HOST])
    threads = ["-pthread", *["-fopenmp"] * (options.threads > 1)]
    commands.append(main := ["-O2", "-g", *_HIDDEN, *threads, "-c", "model.c", "-o", "model.c.o"])
    objects = [command[-1] for command in commands]
    checked = [tables for tables in every.values() if tables.plan.support.has_cpu_check and not cross]
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        here = [[*main, *["-DMETAL_CHECK"] * len(checked)], *commands[:-1]]
        list(pool.map(lambda command: run_tool([*compiler, *command], folder), here))
        check = [word for tables in checked for word in _check_objects(tables, folder, pool)]
    link, movable = ["-shared", "-Wl,-z,defs", *threads, *objects, "-lm", "-ldl", "-Xlinker"], f"lib{options.name}.so"
    # A program looks for a library by its soname, or else by the path as typed, which may hold in one folder only.
    for name, soname in ((LIBRARY, options.folder.resolve() / LIBRARY), (movable, movable)):
        run_tool([*compiler, *check, *link, f"-soname={soname}", "-o", name], folder)
    for path in list(folder.rglob("*.o")):
        path.unlink()
    lines = [
        *map(shlex.join, commands),
        f'{shlex.join(link)} "-soname=$PWD/{LIBRARY}" -o {LIBRARY}',
        f"{shlex.join(link)} -soname={movable} -o {movable}",
    ]
    return [*(f"${{CC:-{cross or 'cc'}}} {line}" for line in lines), shlex.join(["rm", *objects])]


def _check_objects(tables: Tables, folder: Path, pool: concurrent.futures.Executor) -> list[str]:
    """What the linker needs for the Metal check."""
    made = pool.map(
        lambda code: metal_toolchain.check_object(code.text.decode(), [each.function for each in code.launches]),
        tables.modules,
    )
    write_files(objects := {f"check{at}.o": content for at, content in enumerate(made)}, folder)
    return ["-Wl,--allow-multiple-definition", *objects]


def _build_wasm(options: CompileOptions, tables: Tables, folder: Path) -> list[str]:
    units = _units(tables)
    flags = [*dict.fromkeys(flag for its in units.values() for flag in its), *["-O1", "-g"] * (not options.level)]
    exported = [f"{options.name}_{each}" for each in (*_EXPORTS, *["run"] * (not tables.plan.dimensions.free))]
    (folder / "model.mjs").write_bytes((_OWN / "model.mjs").read_bytes())
    return [wasm_toolchain.build_module(folder, ["model.c", *units], exported, flags, WASM)]


def _description(tables: Tables) -> dict[str, Any]:
    steps = [
        {key: value for key, value in step.items() if key not in ("first", "sized_flops")} for step in tables.steps
    ]
    usual = sum(program["steps"] for program in tables.programs)
    return {
        "device": (tables.plan.cpu or tables.plan.device).name,
        "arch": tables.plan.device.arch,
        "threads": tables.plan.threads,
        "arena_bytes": tables.arena_bytes,
        "weights_bytes": tables.weights_bytes,
        "programs": [{key: each[key] for key in _OF_A_PROGRAM} for each in tables.programs],
        "steps": steps[:usual],
        "direct_steps": steps[usual:],
    }


def build_library(
    options: CompileOptions, inputs: Sequence[Port], outputs: Sequence[Port], every: Sequence[Tables], folder: Path
) -> dict[str, Any]:
    """Into an empty folder. Returns what `model.json` holds."""
    weights = write_weights(folder / WEIGHTS, every)
    by_name, targets = {each.plan.name: each for each in every}, list(map(_target, every, weights.starts))
    targets += [_metal_check(target) for target in targets if by_name[target["name"]].plan.support.has_cpu_check]
    dimensions, tensors = every[0].plan.dimensions, _tensors(inputs, outputs, every[0].plan.dimensions.caches)
    sizes = [size for port in (*inputs, *outputs) for size in port.shape]
    if dimensions.free:
        sizes = [dimensions.in_c(dimensions.text(length)) for shape in dimensions.shapes for length in shape]
    shapes = {"dimensions": dimensions, "sources": dimensions.sources(), "lengths": sizes}
    write_files(_sources(options, tensors, targets, weights=weights, **shapes), folder)
    for tables in every:
        for code in tables.codes.values():
            write_files(code.files, folder / tables.plan.folder)
    try:
        separate = [tables for tables in every if tables.plan.support.is_separate_module]
        commands = _build_native(options, by_name, folder) if len(separate) < len(every) else []
        commands += [command for tables in separate for command in _build_wasm(options, tables, folder)]
    except (CandidateError, WorkerError) as error:
        raise FarmError(f"the model's code does not build:\n{error}") from None
    (folder / "build.sh").write_text("\n".join(["#!/bin/sh", "set -e", 'cd "$(dirname "$0")"', *commands, ""]))
    manifest = {
        "format_version": FORMAT_VERSION if dimensions.free else FIXED_FORMAT_VERSION,
        "name": options.name,
        "level": options.level,
        "profile": options.profile,
        "inputs": [port._asdict() for port in inputs],
        "outputs": [port._asdict() for port in outputs],
        **dimensions.description(),
        "targets": {name: _description(tables) for name, tables in by_name.items()},
        "int8": None,
        "build_command": "sh build.sh",
        "files": sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()),
    }
    write_manifest(folder, manifest)
    return manifest


def write_manifest(folder: Path, manifest: Mapping[str, Any]) -> None:
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
