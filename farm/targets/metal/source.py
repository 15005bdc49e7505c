"""What no C++ macro can express of Metal source: threadgroup variables, and what each parameter is bound to."""

import re

from farm.records.measurement import CandidateError

_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_ATTRIBUTE = re.compile(r"\[\[\s*(\w+)\s*(?:\(([^\]]*)\))?\s*\]\]")
# With no * or & before its first bracket, it is no pointer. A parameter has a bracket before any semicolon.
_VARIABLE = re.compile(r"\bthreadgroup\b(\s[\w\s:<>,]+?(?:\[[^\[\];]*\][\w\s,]*)*(?:__attribute__\s*\([^;{}]*\)\s*)?);")
_POSITIONS = """
threadgroup_position_in_grid thread_position_in_threadgroup thread_position_in_grid threadgroups_per_grid
threads_per_threadgroup threads_per_grid thread_index_in_threadgroup
""".split()


def _without_comments(text: str) -> str:
    return _COMMENT.sub(lambda found: found[1] or " " + "\n" * found[0].count("\n"), text)


def _declared(found: re.Match[str]) -> str:
    declarators = re.sub(r"__attribute__.*|\[.*?\]|<.*>", " ", found[1], flags=re.DOTALL).split(",")
    return f"static{found[1]};" + "".join(f" KG_SHARED({each.split()[-1]})" for each in declarators)


def as_cpp(text: str) -> str:
    """Each line keeps its number."""
    plain = _ATTRIBUTE.sub(lambda found: "kernel" * (found[1] == "kernel"), _without_comments(text))
    return _VARIABLE.sub(_declared, plain)


def _parameters(text: str, name: str) -> list[str]:
    attributes = r"(?:\[\[[^\]]*\]\]\s*)*"
    found = re.search(rf"\bkernel\b[\s\]]*{attributes}void\s+{re.escape(name)}\s*\(([^{{;]*)\)\s*{{", text)
    if found is None:
        raise CandidateError("compile_error", f"the source has no `kernel void {name}(...)`; is it misspelt?")
    return re.sub(r"<[^<>]*>", "", found[1]).split(",")


def entry_of(text: str, name: str) -> tuple[str, int]:
    """The line that gives a kernel its entry point, and how many buffers the kernel takes."""
    addresses, count = [], 0
    for parameter in _parameters(_without_comments(text), name):
        attribute, index = found.groups() if (found := _ATTRIBUTE.search(parameter)) else ("buffer", str(count))
        if attribute == "buffer" and (index or "").strip().isdecimal():
            addresses.append(f"kg_buffers[{int(index)}]")
            count = max(count, int(index) + 1)
        elif attribute in _POSITIONS:
            addresses.append(f"kg_at->{attribute}")
        else:
            raise CandidateError(
                "compile_error",
                f"the Metal check cannot supply `{' '.join(parameter.split())}`; it knows [[buffer(NUMBER)]], "
                + ", ".join(_POSITIONS),
            )
    return f"KG_ENTRY({name}, {', '.join(addresses)})", count
