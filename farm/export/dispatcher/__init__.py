"""The C function that hands a call to the winner for its shape and device. It holds the binaries that were timed."""

import re
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from farm.export.c_templates import DRIVER_HEADER, environment_in, identifier
from farm.records.errors import FarmError
from farm.records.measurement import CandidateError, WorkerError
from farm.targets.c import toolchain as c_toolchain
from farm.workers.building.source import write_files
from farm.workers.building.tool import run_tool
from farm.workers.target import Target

SOURCES = ("dispatch.h", "dispatch.c", "binaries.inc")
_FLAGS = ["-O2", "-shared", "-fPIC", "-pthread", "dispatch.c", "-o", c_toolchain.BINARY, "-ldl", "-lm"]


def _is_given(arg: Mapping[str, Any]) -> bool:
    """An integer is most likely a size, and belongs to the winner."""
    if "shape" in arg:
        return bool(arg["role"] != "scratch")
    return not re.search("int|bool", arg["dtype"]) and "is_tuned" not in arg


def _variable(name: str) -> str:
    return "arg_" + name.replace(".", "__")


def _parameter(arg: Mapping[str, Any]) -> str:
    kind = c_toolchain.SCALAR_TYPES[arg["dtype"]]
    if "shape" not in arg:
        return f"{kind} {_variable(arg['name'])}"
    return f"{'const ' * (arg['role'] == 'in')}{kind.replace('_Float16', 'uint16_t')} *{_variable(arg['name'])}"


class CDispatcher:
    """The sources of an export's C dispatcher. `manifests` are those of the winners' own exports, by rank.

    `prefix` begins the files' names. With `trees`, those choose the winner, whose numbers may be expressions in C.
    """

    command = shlex.join(["cc", *_FLAGS])

    def __init__(
        self,
        target: Target,
        variables: Sequence[str],
        manifests: Sequence[Mapping[str, Any]],
        files: Sequence[Mapping[str, bytes]],
        prefix: str = "",
        trees: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        first = manifests[0]
        if any(manifest["shape"].keys() != first["shape"].keys() for manifest in manifests):
            raise FarmError(f"the winners of {first['kernel']} have different shape variables; choose one with --shape")
        self.entry = identifier(first["kernel"]) + "_dispatch"
        assert target.dispatcher is not None
        environment = environment_in(Path(__file__).parent, target.dispatcher.parent)
        environment.filters |= {"variable": _variable}
        environment.tests["given"] = _is_given
        on_gpu = target.can("launch")
        parameters = [
            *(f"int64_t shape_{name}" for name in variables),
            *map(_parameter, filter(_is_given, first["args"])),
        ]
        winners = [{**manifest, "contents": its} for manifest, its in zip(manifests, files, strict=True)]
        facts = {
            "entry": self.entry,
            "prefix": prefix,
            "parameters": ", ".join([*parameters, *["void *stream"] * on_gpu]),
            "variables": variables,
            "args": first["args"],
            "winners": winners,
            "trees": trees,
            "types": c_toolchain.SCALAR_TYPES,
            "on_gpu": on_gpu,
            "driver_header": DRIVER_HEADER.read_text(),
        }
        self.sources = {
            prefix + name: environment.get_template(f"{name}.jinja").render(facts).encode() for name in SOURCES
        }

    def build(self) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory() as folder:
            write_files(self.sources, Path(folder))
            try:
                run_tool([*c_toolchain.compiler(), *_FLAGS], Path(folder))
            except (CandidateError, WorkerError) as error:
                raise FarmError(str(error)) from None
            return {c_toolchain.BINARY: Path(folder, c_toolchain.BINARY).read_bytes()}
