"""Compiles one call of a Triton kernel with Triton's own compiler. It needs neither a GPU nor torch."""

import dataclasses
import functools
import json
import math
import pickle
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from farm.records.extras import import_extra
from farm.records.job import Build, BuildJob, code_digest
from farm.records.kernel import Address, Arg, Argument, Geometry, Launch, TensorMap
from farm.records.measurement import CandidateError
from farm.targets.cuda.ptxas import CUBIN, PTX, machine_code
from farm.targets.cuda.rewrite import rewrite
from farm.targets.triton.parameters import Parameter, parameters_of
from farm.workers.building import elf
from farm.workers.building.tool import compile_error

SOURCE, FACTS = "kernel.py", "triton.json"  # of a build
FUNCTION, CALL = "function.pickle", "call.pickle"  # of a job's sources

_SCRATCH = "$scratch"
_REGISTERS, _STACK_BYTES = 0x2F, 0x12  # attributes in a cubin
_HOST_DATA_TYPES, _TF32 = {8: 10, 9: 8, 10: 9}, 11  # the driver numbers these otherwise than the device does


def identify() -> str:
    return f"Triton {import_extra('triton', 'triton', 'a Triton kernel').__version__}"


@functools.cache
def _driver(arch: str) -> Any:
    from triton.backends.compiler import GPUTarget

    class CompilingDriver:
        """All that Triton asks of a driver before a launch."""

        def get_current_device(self) -> str:
            return arch  # Triton keeps compiled kernels by device

        def get_current_stream(self, device: str) -> int:
            return 0

        def get_current_target(self) -> GPUTarget:
            return GPUTarget("cuda", int(arch.removeprefix("sm_")), 32)

    return CompilingDriver()


def _log(error: BaseException | None) -> str:
    """The place and the cause first. The errors within the functions that a kernel calls are the causes of its own."""
    from farm.targets.triton.portable import PLACES

    parts, place, cause = [], "", ""
    while error is not None:
        parts.append(f"{type(error).__name__}: {error}".strip())
        if known := PLACES.get(getattr(error, "src", "")):
            place = f"{Path(known[0]).name}:{known[1] + getattr(vars(error).get('node'), 'lineno', 1) - 1}: "
        is_quoting = hasattr(error, "error_message")
        cause = (vars(error)["error_message"] or type(error).__name__) if is_quoting else parts[-1]
        error = error.__cause__
    return "\n".join([f"{place}error: {' '.join(cause.split())[:300]}", *parts])


def _compiled(job: BuildJob) -> tuple[Any, list[Parameter]]:
    import triton

    triton.runtime.driver.set_active(_driver(job.arch))
    try:
        function, (args, kwargs) = (pickle.loads(job.sources.files[name]) for name in (FUNCTION, CALL))
        compiled = function.run(*args, grid=(1,), warmup=True, **kwargs)
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise compile_error(_log(error)) from None
    bound = function.signature.bind(*args, **{name: kwargs[name] for name in function.arg_names if name in kwargs})
    bound.apply_defaults()
    return compiled, parameters_of(compiled.src, compiled.metadata, list(bound.arguments.values()))


def tensor_map_of(descriptor: Any, layout: Any, name: str, offset: int) -> TensorMap:
    """Of a descriptor whose tensor starts so many bytes into the array of this name."""
    if layout.get("is_im2col"):
        raise CandidateError("launch_error", "the farm cannot pass an im2col descriptor")
    *outer, inner = descriptor.shape
    data_type = _TF32 if getattr(descriptor, "round_f32_to_tf32", False) else layout["elem_type"]
    return TensorMap(
        name,
        offset,
        _HOST_DATA_TYPES.get(data_type, data_type),
        (inner * (2 if layout["fp4_padded"] else 1), *outer[::-1]),
        tuple(layout["elem_size"] * each for each in descriptor.strides[-2::-1]) if outer else (),
        tuple(layout["block_size"][::-1]),
        layout["swizzle"],
        descriptor.padding == "nan",
    )


def _arguments(parameters: Sequence[Parameter]) -> tuple[list[Argument], list[Arg]]:
    """With the scalars among them."""
    arguments: list[Argument] = []
    scalars: list[Arg] = []
    for name, kind, value in parameters:
        if kind == "tensor_map":
            arguments.append(tensor_map_of(value[0], value[1], value[0].base.name, value[0].base.offset))
        elif kind == "pointer" and hasattr(value, "name") and value.name:
            arguments.append(Address(value.name, value.offset))
        else:
            dtype, number = ("uint64", value if isinstance(value, int) else 0) if kind == "pointer" else (kind, value)
            scalars.append(Arg(f"{name}${len(arguments)}", dtype, value=number))
            arguments.append(scalars[-1].name)
    return arguments, scalars


def resources_of(cubin: bytes) -> dict[str, int]:
    """Triton's kernels have no arrays of their own, so the stack holds only what is spilled."""
    (content,) = (each.content for each in elf.sections(cubin) if each.name == ".nv.info")
    found, at = {_REGISTERS: 0, _STACK_BYTES: 0}, 0
    while at < len(content):
        form, attribute, size = struct.unpack_from("<BBH", content, at)
        if attribute in found and (value := struct.unpack_from("<i", content, at + 8)[0]) > found[attribute]:
            found[attribute] = value
        at += 4 + size * (form == 4)
    spilled = dict.fromkeys(("stack_bytes", "spill_store_bytes", "spill_load_bytes"), found[_STACK_BYTES])
    return {"registers": found[_REGISTERS], "shared_bytes": 0, **spilled}


def _assembled(ptx: bytes, arch: str, options: dict[str, Any]) -> bytes:
    from triton.compiler import make_backend

    backend = make_backend(target := _driver(arch).get_current_target())
    try:
        return bytes(backend.make_cubin(ptx.decode(), {}, backend.parse_options(options), target.arch))
    except OSError:
        raise
    except Exception as error:
        raise compile_error(_log(error)) from None


def _plain(job: BuildJob) -> Build:
    from farm.targets.triton.keys import ptx_key

    compiled, parameters = _compiled(job)
    metadata, ptx, (wanted,) = compiled.metadata, compiled.asm["ptx"].encode(), job.launches
    assert wanted.geometry is not None
    (x, y, z), cluster = wanted.geometry.grid, (metadata.num_ctas, 1, 1) if metadata.num_ctas > 1 else None
    grid, block = (x * metadata.num_ctas, y, z), (32 * metadata.num_warps, 1, 1)
    geometry = Geometry(grid, block, metadata.shared, cluster, metadata.launch_cooperative_grid)
    scratch = {_SCRATCH: metadata.global_scratch_size * math.prod(grid)} if metadata.global_scratch_size else {}
    arguments, scalars = _arguments([*parameters, *[Parameter("", "pointer", None)] * 2])
    arguments[-2] = _SCRATCH if scratch else arguments[-2]
    options = {name: getattr(metadata, name) for name in ("enable_fp_fusion", "ptx_options")}
    facts = {"source_key": job.macros["source_key"], "ptx_key": ptx_key(ptx), "options": options}
    files = {SOURCE: job.sources.main, PTX: ptx, CUBIN: compiled.asm["cubin"], FACTS: json.dumps(facts).encode()}
    launch = Launch(CUBIN, metadata.name, tuple(arguments), geometry, wanted.fills)
    return Build(job.target, files, "", (*job.args, *scalars), (launch,), "", scratch)


def build(job: BuildJob, folder: Path) -> Build:
    built = job.base or _plain(job)
    files = dict(built.files)
    if job.transforms is not None:
        rewritten = rewrite(job, files[PTX], built.launches, assumes_nothing=True)
        built = dataclasses.replace(built, features=rewritten.features, offered=rewritten.offered)
        if job.transforms:
            options = json.loads(files[FACTS])["options"]
            files |= {PTX: rewritten.ptx, CUBIN: _assembled(rewritten.ptx, job.arch, options)}
    code = code_digest(machine_code(files[CUBIN]), built.launches, built.args)
    return dataclasses.replace(built, files=files, code=code, resources=resources_of(files[CUBIN]))
