"""Finds producers that a schedule would compute many times over.

Windows grow along a chain of stencils, and one that bound inference cannot follow is the whole tensor.
"""

import math

from kernelgen.derive.structure import volume
from kernelgen.lower.bounds import infer
from kernelgen.lower.nest import THREADED, Nest
from kernelgen.schedule.state import State

_MOST_ON_A_CPU, _MOST_ON_A_GPU = 5, 24  # where a kernel of its own costs a launch, and tiles are small
_NOT_WORTH_IT = 20_000  # elements


def _elements(nest: Nest) -> int:
    """In all iterations around it. A rolling buffer passes once along each axis that it slides on."""
    around = volume(its.var for its in nest.outer[: nest.stored_at] if its.loop.kind not in THREADED)
    sizes = zip(nest.dimensions, nest.stage.formula.buffer.shape, strict=True)
    return around * math.prod(whole if its.wraps else its.size for its, whole in sizes)


def often_repeated(state: State) -> list[str]:
    """Of the operator's own tensors, producers first."""
    hosted = [its.buffer.name for its in state.operator.formulas if its.buffer.name in state.stages]
    if not (hosted := [name for name in hosted if state[name].host]):
        return []
    nests, most = infer(state), _MOST_ON_A_GPU if state.on_gpu else _MOST_ON_A_CPU
    allowed = {name: max(_NOT_WORTH_IT, most * state[name].formula.buffer.size) for name in hosted if name in nests}
    return [name for name, limit in allowed.items() if _elements(nests[name]) > limit]
