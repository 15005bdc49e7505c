"""What is added to a source for nvcc: shields that keep the spec's macros out of libraries, and the entries' names."""

import re
from collections.abc import Collection, Mapping, Sequence

from farm.records.kernel import Arg, Launch
from farm.targets.cuda.nvrtc import SOURCE
from farm.workers.building.macros import declares, is_tested, mentions, without_comments

_INCLUDE = re.compile(rb"(?m)^[ \t]*\#[ \t]*include[ \t]*([\"<]([^\"<>\n]+)[\">]|(?<=[ \t])\w+(?:\(.*\))?)")
_MARKER = re.compile(r"kernelfarm_name_(\d+) = (?:generic\()?([\w$]+)")
_TYPES = {
    "bool": "bool",
    "float16": "struct __half",
    "bfloat16": "struct __nv_bfloat16",
    "float8_e4m3fn": "struct __nv_fp8_e4m3",
    "float8_e5m2": "struct __nv_fp8_e5m2",
    "float32": "float",
    "float64": "double",
    "complex64": "float2",
    "complex128": "double2",
    "int8": "signed char",
    "uint8": "unsigned char",
    **{f"int{bits}": name for bits, name in ((16, "short"), (32, "int"), (64, "long"))},
    **{f"uint{bits}": f"unsigned {name}" for bits, name in ((16, "short"), (32, "int"), (64, "long"))},
}
PICK = "kernelfarm_pick"


def _hidden(text: bytes, names: Collection[str]) -> bytes:
    before = "".join(f'#pragma push_macro("{name}")\n#undef {name}\n' for name in names)
    return b"%s%s\n%s" % (before.encode(), text, "".join(f'#pragma pop_macro("{name}")\n' for name in names).encode())


def shielded(files: Mapping[str, bytes], names: Sequence[str]) -> dict[str, bytes]:
    """With these macros undefined within the node's headers, and within any header that declares the name itself."""
    shields: dict[bytes, str] = {}
    untested = [name for name in names if not any(is_tested(text, name) for text in files.values())]

    def redirect(match: re.Match[bytes]) -> bytes:
        if match[1] == b"__FILE__" or (match[2] and match[2].decode(errors="replace") in files):
            return match[0]
        return b'#include "%s"' % shields.setdefault(match[1], f"shield{len(shields)}.h").encode()

    def one(file: str, text: bytes) -> bytes:
        if not names or file.endswith((".o", ".a")):
            return text
        held = [name for name in untested if file != SOURCE and name.encode() in text]
        code = without_comments(text) if held else b""
        return _hidden(_INCLUDE.sub(redirect, text), [name for name in held if declares(code, name)])

    own = {file: one(file, text) for file, text in files.items()}
    # A macro may name one of the source's own headers, and be made of other macros.
    others = [text for file, text in files.items() if file != SOURCE]
    others += [*shields, *re.findall(rb"(?m)^[ \t]*#[ \t]*define[ \t]+\w+(.*)", files[SOURCE])]
    idle = [name for name in names if not any(mentions(text, name) for text in others)]
    return own | {
        file: _hidden(b"#include " + header, names if header[:1] in b'"<' else idle) for header, file in shields.items()
    }


def _pickers(name: str, launch: Launch, args: Mapping[str, Arg]) -> str:
    """Overloads that choose among a name's functions, and deduce its template arguments, by what the launch passes."""
    passed = [args[each] if isinstance(each, str) else None for each in launch.arguments]

    def signature(const: str, with_scalars: bool) -> list[str | None]:
        def of(arg: Arg) -> str | None:
            if arg.is_buffer:
                return f"{const * (arg.role == 'in')}{_TYPES[arg.dtype]} *"
            return _TYPES[arg.dtype] if with_scalars and not arg.is_null else None

        return [of(arg) if arg else None for arg in passed]

    tried = [signature(const, with_scalars) for with_scalars in (True, False) for const in ("const ", "")]
    tried.append([None] * len(passed))
    ending = " -> decltype(f) { return f; }"
    lines = [f"template <class... A> constexpr auto {name}(void (*f)(A...), kernelfarm_rank<5>){ending}"]
    for rank, types in zip(range(4, -1, -1), tried, strict=True):
        deduced = "".join(f"class A{at}, " for at, each in enumerate(types) if not each)
        parameters = ", ".join(each or f"A{at}" for at, each in enumerate(types))
        lines.append(
            f"template <{deduced}int = 0> constexpr auto {name}(void (*f)({parameters}), kernelfarm_rank<{rank}>)"
            + ending
        )
    return "\n".join(lines)


def markers(launches: Sequence[Launch], args: Sequence[Arg]) -> bytes:
    """C++ that has the entries instantiated and kept, and leaves their names, then the symbols', in the PTX."""
    lines = [
        '\n#line 1 "entry"',
        "struct __half; struct __nv_bfloat16; struct __nv_fp8_e4m3; struct __nv_fp8_e5m2;",
        "template <int R> struct kernelfarm_rank : kernelfarm_rank<R - 1> {};",
        "template <> struct kernelfarm_rank<0> {};",
    ]
    lines += [_pickers(f"{PICK}_{at}", each, {arg.name: arg for arg in args}) for at, each in enumerate(launches)]
    values = [f"{PICK}_{at}({each.function}, kernelfarm_rank<5>())" for at, each in enumerate(launches)]
    values += [f"&{arg.name}" for arg in args if arg.symbol]
    for at, value in enumerate(values):
        lines.append(f'#line 1 "entry"\nextern "C" {{ __device__ const void *kernelfarm_name_{at} =')
        lines.append(f'#line 1 "entry"\n(const void *){value}; }}')
    return "\n".join([*lines, ""]).encode()


def marked_names(ptx: str) -> list[str]:
    """What the PTX calls the things of `markers`, in their order."""
    return [name for _, name in sorted((int(at), name) for at, name in _MARKER.findall(ptx))]
