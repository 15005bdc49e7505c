"""Writes the function that takes all of a job's args flat and in order, and makes the job's launches with them.

Each call is in a file that includes the user's, so it reaches what is static, inline or a template.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from farm.records.job import BuildJob
from farm.records.kernel import DTYPE_BYTES, Arg, Argument, Launch, Struct
from farm.workers.building.macros import mentions
from farm.workers.building.source import CPP_SUFFIXES

HEADER = "farm_call.hpp"
# A section whose one byte says whether the C++ function takes the flat args as they are, and the symbol that keeps it.
DIRECT, DIRECT_SYMBOL = ".farm.direct", "farm_is_direct"

_QUIET = ("pedantic", "unused-parameter", "missing-declarations", "redundant-decls", "padded", "cast-function-type")
_QUIET_IN_C = ("missing-prototypes", "strict-prototypes", "declaration-after-statement")


def is_flat(job: BuildJob) -> bool:
    """Whether it is one call, of a function with a plain name, with all args in order."""
    return [each.arguments for each in job.launches] == [tuple(arg.name for arg in job.args)] and is_plain(job.entry)


def is_plain(function: str) -> bool:
    return re.fullmatch(r"[\w$]+", function) is not None


def base_name(function: str) -> str:
    return re.split(r"[^\w$]+", function.partition("<")[0].strip())[-1]


def _kind(arg: Arg) -> str:
    """As call.hpp names it."""
    if arg.dtype in ("float32", "float64"):
        return "kFloat_"
    return "kInteger_" if re.search("int|bool", arg.dtype) else "kBits_"


class EntryWriter:
    """The generated files of one job. `types` has the C type of each dtype's scalars."""

    def __init__(self, job: BuildJob, types: Mapping[str, str]) -> None:
        self._job, self._args = job, {arg.name: arg for arg in job.args}
        self._variables = {arg.name: f"farm_a{at}" for at, arg in enumerate(job.args)}
        # The user's file may define _GNU_SOURCE, or these names themselves, so no header can supply them.
        self._types = {
            dtype: re.sub(r"(u?int\d+)_t", lambda match: f"__{match[1].upper()}_TYPE__", name)
            for dtype, name in types.items()
        }

    def write(self, files: Mapping[str, bytes], units: Sequence[str], name: str, prelude: str) -> dict[str, bytes]:
        """The new files. `units` are those that are compiled, the main one first; see `unit_name`."""
        homes = [self._home(launch, files, units) for launch in self._job.launches]
        written = {}
        for number, unit in enumerate(units):
            if (own := [at for at, home in enumerate(homes) if home == unit]) or number == 0:
                is_cpp = unit.endswith(CPP_SUFFIXES)
                lines = [f'#include "{HEADER}"'] * is_cpp + [prelude, f'#include "{unit}"']
                lines += [f'#pragma GCC diagnostic ignored "-W{each}"' for each in _QUIET + _QUIET_IN_C * (not is_cpp)]
                for at in own:
                    lines += self._cpp_call(at) if is_cpp else self._c_call(at, files)
                lines += self._entry(name, is_cpp) if number == 0 else []
                written[unit_name(number, unit)] = "".join(f"{line}\n" for line in lines if line).encode()
        if any(each.endswith(CPP_SUFFIXES) for each in written):
            written[HEADER] = Path(__file__).with_name("call.hpp").read_bytes()
        return written

    @staticmethod
    def _home(launch: Launch, files: Mapping[str, bytes], units: Sequence[str]) -> str:
        """The file in which its function can be named."""
        name = re.escape(base_name(launch.function))
        return next((unit for unit in units if units[1:] and mentions(files[unit], name)), units[0])

    def _type(self, arg: Arg, is_cpp: bool) -> str:
        if arg.is_buffer:
            return "void *"
        return "bool" if is_cpp and arg.dtype == "bool" else self._types[arg.dtype]

    def _heading(self, name: str, is_cpp: bool, visibility: str = "hidden") -> str:
        parameters = ", ".join(f"{self._type(arg, is_cpp)} {self._variables[arg.name]}" for arg in self._job.args)
        heading = f'__attribute__((__visibility__("{visibility}"))) void {name}({parameters})'
        # An exception then ends the process with its message, whoever the caller is.
        return f'extern "C" {heading} noexcept' if is_cpp else heading

    def _entry(self, name: str, is_cpp: bool) -> list[str]:
        calls = [f"farm_launch{at}" for at in range(len(self._job.launches))]
        return [
            *(f"{self._heading(call, is_cpp)};" for call in calls),
            f"{self._heading(name, is_cpp, 'default')} {{",
            *(f"    {call}({', '.join(self._variables.values())});" for call in calls),
            "}",
        ]

    def _struct(self, struct: Struct, name: str, is_cpp: bool) -> list[str]:
        """With no field for padding, which would change the registers that it is passed in."""
        fields, end = [], 0
        for number, (offset, field) in enumerate(struct.fields):
            arg = self._args[field]
            size = 8 if arg.is_buffer else DTYPE_BYTES[arg.dtype]
            align = next(1 << power for power in range(32) if end + -end % (1 << power) >= offset)
            attribute = f" __attribute__((__aligned__({align})))" * (align > 1)
            fields.append(f"{self._type(arg, is_cpp)} farm_f{number}{attribute};")
            end = offset + size
        values = ", ".join(self._variables[field] for _, field in struct.fields)
        return [
            f"    struct __attribute__((__aligned__({struct.align}))) {name}_t {{ {' '.join(fields)} }};",
            f"    struct {name}_t {name} = {{{values}}};",
        ]

    def _passed(self, launch: Launch, is_cpp: bool) -> tuple[list[str], list[str], list[str]]:
        """The statements that make its structs, and each argument's type and variable."""
        lines, types, variables = [], [], []
        for at, each in enumerate(launch.arguments):
            if isinstance(each, Struct):
                lines += self._struct(each, f"farm_s{at}", is_cpp)
            types.append(
                f"struct farm_s{at}_t" if isinstance(each, Struct) else self._type(self._args[str(each)], is_cpp)
            )
            variables.append(f"farm_s{at}" if isinstance(each, Struct) else self._variables[str(each)])
        return lines, types, variables

    def _c_call(self, number: int, files: Mapping[str, bytes]) -> list[str]:
        function = (launch := self._job.launches[number]).function
        lines, types, variables = self._passed(launch, is_cpp=False)
        texts = [text for name, text in files.items() if not name.endswith((".o", ".a", ".s", ".S"))]
        is_declared = any(mentions(text, re.escape(function)) or b"##" in text for text in texts)
        signature = ", ".join(types) or "void"
        return [
            # A function that is only `inline` gets its symbol from this.
            f"extern __typeof__({function}) {function};" if is_declared else f"void {function}(void);",
            f"{self._heading(f'farm_launch{number}', is_cpp=False)} {{",
            *lines,
            # C cannot name a parameter's type, so the compiler must not see that ours only look like the function's.
            f"    void (*volatile farm_callee)({signature}) = (void (*)({signature})){function};",
            f"    farm_callee({', '.join(variables)});",
            "}",
        ]

    def _holder(self, at: int, passed: Argument, own_type: str) -> str:
        if isinstance(passed, Struct):
            return f"kernelfarm::Value_<{at}, kernelfarm::kAggregate_, {own_type}>"
        if (arg := self._args[str(passed)]).is_null:
            return f"kernelfarm::Array_<{at}, kernelfarm::kBits_, void, 0, false>"
        if not arg.is_buffer:
            return f"kernelfarm::Value_<{at}, kernelfarm::{_kind(arg)}, {own_type}>"
        item = f"kernelfarm::Bits_<{DTYPE_BYTES[arg.dtype]}>" if _kind(arg) == "kBits_" else self._types[arg.dtype]
        facts = ["bool" if arg.dtype == "bool" else item, arg.nbytes, str(arg.role == "scratch").lower()]
        return f"kernelfarm::Array_<{at}, kernelfarm::{_kind(arg)}, {', '.join(map(str, facts))}>"

    def _cpp_call(self, number: int) -> list[str]:
        function = (launch := self._job.launches[number]).function
        lines, types, variables = self._passed(launch, is_cpp=True)
        holders = [self._holder(at, each, types[at]) for at, each in enumerate(launch.arguments)]
        nulls = {self._variables[arg.name] for arg in self._job.args if arg.is_null}
        values = ", ".join("{nullptr}" if each in nulls else f"{{{each}}}" for each in variables)
        callee, call = f"farm_callee{number}", f"({function})(static_cast<farm_T &&>(farm_given)...)"
        caller = f"kernelfarm::farm_caller<{', '.join([str(number), callee, *holders])}>"
        direct = f'extern "C" __attribute__((__section__("{DIRECT}"), __visibility__("default"))) const bool'
        return [
            f"namespace {{ struct {callee} {{",
            "    template <class farm_T> static auto farm_only(farm_T farm_tag)",
            f"        -> decltype(farm_signature(farm_tag, ({function})));",
            "    template <class... farm_T> static auto farm_call(farm_T &&...farm_given)",
            f"        -> decltype(void({call})) {{ static_cast<void>({call}); }}",
            "}; }",
            f"{self._heading(f'farm_launch{number}', is_cpp=True)} {{",
            *lines,
            f"    {caller}::with_({values});",
            "}",
            f"{direct} {DIRECT_SYMBOL} = {caller}::kIsDirect_;" if is_flat(self._job) else "",
        ]


def unit_name(number: int, unit: str) -> str:
    """Of the generated file, if there is one, that is compiled in the place of a job's file."""
    return f"farm_entry{number or ''}{'.cpp' if unit.endswith(CPP_SUFFIXES) else '.c'}"
