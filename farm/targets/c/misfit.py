"""Puts in words how a launch's args fail to fit its C++ function, from what call.hpp has made the compiler say."""

import re

from farm.records.job import BuildJob
from farm.records.kernel import DTYPE_BYTES, Arg, Argument, Struct
from farm.records.measurement import CandidateError

_WRONG_COUNT, _NO_OVERLOAD = -1, -2
_FIRST_ERROR = re.compile(r"\berror: .*")
_MISFIT = re.compile(r"'(?:struct )?farm_misfit<(\d+), (-?\d+), (.*?) ?>'")


def _described(passed: Argument, args: dict[str, Arg]) -> str:
    if isinstance(passed, Struct):
        return f"{passed.name} is a struct of {passed.size} bytes"
    if (arg := args[str(passed)]).is_null:
        return f"{arg.name} is a null pointer"
    if arg.shape is None:
        return f"{arg.name} is a scalar of {arg.dtype}"
    return f"{arg.name} is an array of {arg.nbytes // DTYPE_BYTES[arg.dtype]} {arg.dtype}"


def explained(error: CandidateError, job: BuildJob) -> CandidateError:
    """A launch error if that is the compiler's first complaint, and else `error`."""
    if not (first := _FIRST_ERROR.search(error.message)) or not (match := _MISFIT.search(first[0])):
        return error
    launch, at, found = job.launches[int(match[1])], int(match[2]), match[3]
    given = [_described(each, {arg.name: arg for arg in job.args}) for each in launch.arguments]
    if at == _WRONG_COUNT:
        message = f"{launch.function} is declared as `{found}`, but the spec passes it {len(given)} args"
    elif at == _NO_OVERLOAD:
        message = (
            f"no one overload or instance of {launch.function} takes these args: {', '.join(given) or 'none'}; "
            "check them, or give a template's arguments in `entry`"
        )
    else:
        message = f"parameter {at + 1} of {launch.function} is `{found}`, but {given[at]}"
    return CandidateError("launch_error", message)
