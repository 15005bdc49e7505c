"""What it means for a check when Triton will not compile or load a kernel."""

from typing import Any

from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources, PTXASError

from farm.results.verdicts import Finding
from farm.triton.launch import definition_of


def refusal(error: BaseException, function: Any) -> Finding:
    """`function` is the `@triton.jit` one."""
    place, causes = definition_of(function), [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    if isinstance(error, OutOfResources):
        what = {"shared memory": "bytes of", "tensor memory": "columns of"}.get(error.name, "") + f" {error.name}"
        return Finding("does_not_fit", reason=f"it needs {error.required} {what.strip()}; the limit is {error.limit}")
    if isinstance(error, CompilationError):
        place = place._replace(line=place.line + getattr(error.node, "lineno", 1) - 1)
    text = str(getattr(causes[-1], "error_message", None) or causes[-1]).strip()
    if any(isinstance(each, CompileTimeAssertionFailure) for each in causes):
        message = getattr(causes[-1], "error_message", None)
        return Finding("excluded", None, "a `tl.static_assert` fails" + f": {message}" * bool(message), [place])
    if isinstance(error, PTXASError):  # Triton's autotuner passes over these too
        errors = [line for line in text.splitlines() if "ptxas" in line and ("error" in line or "fatal" in line)]
        return Finding("does_not_fit", reason=(errors or [text])[-1].strip())
    reason = f"it does not compile or launch: {type(causes[-1]).__name__}: {(text.splitlines() or [''])[0]}"
    return Finding("fault", "compile", reason, [place])
