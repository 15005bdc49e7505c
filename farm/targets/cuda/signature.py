"""Checks a launch's arguments against the kernel's parameters. The driver takes them as bytes, and would launch any."""

import dataclasses
import re
from collections.abc import Mapping

from farm.records.kernel import Arg, Argument, Launch, Struct, TensorMap
from farm.records.measurement import CandidateError
from ptxopt import tensor_maps
from ptxopt.parser import kernel_signatures
from ptxopt.syntax import Variable


def _alignment(parameter: Variable) -> int:
    written = [int(word.split()[1]) for word in parameter.qualifiers if word.startswith("align ")]
    return written[0] if written and parameter.dimensions else parameter.element_bytes


def _is_pointer(parameter: Variable, ptx: str) -> bool:
    """A struct that only wraps a pointer is one too."""
    if not parameter.dimensions:
        return parameter.nbytes == 8 and not (parameter.type or "").startswith("f")
    loaded = re.findall(rf"ld\.param\.[ub]64\s+(%?\w+),\s*\[{re.escape(parameter.name)}(?:\+0)?\]", ptx)
    return parameter.nbytes == 8 and any(re.search(rf"cvta\.to\.global\.u64[^;]*,\s*{each};", ptx) for each in loaded)


def _fits(arg: Arg, parameter: Variable, ptx: str) -> bool:
    if arg.is_buffer or arg.is_null:
        return _is_pointer(parameter, ptx) or (arg.is_null and parameter.nbytes == 8 and _alignment(parameter) == 8)
    kind = (parameter.type or "b")[0]
    return parameter.nbytes == arg.nbytes and (kind == "b" or (kind == "f") == ("float" in arg.dtype))


def fitted_launch(ptx: str, launch: Launch, entry: str, args: Mapping[str, Arg]) -> Launch:
    """With structs and tensor maps aligned as the kernel declares them. `entry` names the function in messages."""
    try:
        signatures = kernel_signatures(ptx)
    except ValueError as error:
        raise CandidateError("compile_error", f"cannot read the parameters of {entry}: {error}") from None
    if (declared := signatures.get(launch.function)) is None:
        names = ", ".join(signatures) or "none"
        raise CandidateError("compile_error", f"there is no kernel {launch.function!r}; the module has {names}")
    if len(declared) != len(launch.arguments):
        passed = len(launch.arguments)
        raise CandidateError("launch_error", f"{entry} takes {len(declared)} arguments; `args` passes {passed}")
    arguments: list[Argument] = []
    for each, parameter in zip(launch.arguments, declared, strict=True):
        if isinstance(each, Struct):
            align = _alignment(parameter)
            fits, given = each.size + -each.size % align == parameter.nbytes, f"a struct of {each.size} bytes"
            name, each = each.name, dataclasses.replace(each, size=parameter.nbytes, align=align)
        elif isinstance(each, TensorMap):
            fits = parameter.nbytes == tensor_maps.BYTES and _alignment(parameter) >= each.align
            given = "a tensor map, which a kernel takes as `const __grid_constant__ CUtensorMap`"
            name, each = f"the map of {each.name}", dataclasses.replace(each, align=_alignment(parameter))
        else:
            assert isinstance(each, str)
            name, arg = each, args[each]
            fits, given = _fits(arg, parameter, ptx), "a pointer" if arg.is_buffer or arg.is_null else arg.dtype
            given += "; describe the struct with `fields`" * bool(parameter.dimensions)
        if not fits:
            taken = f"a struct of {parameter.nbytes} bytes, by value" if parameter.dimensions else f".{parameter.type}"
            raise CandidateError("launch_error", f"{entry} takes {name} as {taken}; `args` passes {given}")
        arguments.append(each)
    return dataclasses.replace(launch, arguments=tuple(arguments))
