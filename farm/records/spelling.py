"""How a message names an option: as a flag on the command line, and as a keyword in Python."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

DEVICE_VARIABLE = "FARM_DEVICE"

_in_python = ContextVar("in_python", default=False)


class DeviceFromEnvironment(str):
    """The value of FARM_DEVICE. A message about it names the variable, since the user gave no such option."""


@contextlib.contextmanager
def keywords() -> Iterator[None]:
    """Options are named as keywords in this thread, until the block or the decorated function ends."""
    token = _in_python.set(True)
    try:
        yield
    finally:
        _in_python.reset(token)


def either(for_command: str, for_python: str) -> str:
    return for_python if _in_python.get() else for_command


def command(name: str) -> str:
    return either(f"`farm {name}`", f"`farm.{name}`")


def option(name: str, value: object = None, quoted: bool = False) -> str:
    """`--trials` or `trials=`, with the value if there is one. In Python, text is always `quoted`."""
    if isinstance(value, DeviceFromEnvironment):
        return f"{DEVICE_VARIABLE}={value!r}"
    if value is None:
        return either(f"--{name}", f"{name}=")
    return either(f"--{name} {repr(value) if quoted else value}", f"{name}={value!r}")
