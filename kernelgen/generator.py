"""From an operator and a config to a schedule, and the version that results are keyed by."""

import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path

from kernelgen.compute.operator import Operator
from kernelgen.derive.knobs import Value
from kernelgen.derive.space import derive_schedule
from kernelgen.machine import Machine
from kernelgen.schedule.state import State
from kernelgen.schedule.steps import Schedule, Step, parse, replay


@functools.cache
def generator_version() -> str:
    """A key of the compiler's own text, so that no change to it can leave an old result standing."""
    paths = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".jinja", ".cu"))
    return hashlib.sha256(b"\0".join(path.read_bytes().replace(b"\r\n", b"\n") for path in paths)).hexdigest()[:32]


def scheduled(
    operator: Operator, machine: Machine, config: Mapping[str, Value], written: str | None, checks_bounds: bool = False
) -> tuple[Schedule, State]:
    """By a hand-written schedule, whose names the config gives values to, or else by the derived one."""
    if written is None:
        do = derive_schedule(operator, machine, config)
        steps, state = tuple(do.steps), do.state
    else:
        state = replay(operator, machine, steps := parse(written, config))
    if checks_bounds:
        steps += (Step("check_bounds", ()),)
        steps[-1].apply(state)
    return steps, state
