"""The expected outputs of a generated operator, and how far rounding alone may move them."""

from collections.abc import Mapping

import numpy as np

from farm.workers.arrays import Array
from farm.workers.compare import RTOL, widened
from kernelgen.compute.evaluator import evaluate
from kernelgen.compute.near_ties import with_near_ties_changed
from kernelgen.compute.operator import Operator

_JITTERED = (np.float32, np.float64)  # the tolerance of a 16-bit type is far above any such noise
_JITTER, _MARGIN = 2, 16  # in units in the last place; and over what that is seen to do


def evaluated(operator: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
    return evaluate(Operator.from_json(operator), inputs)


def undecided(operator: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Which elements of each output depend on the order of near ties in a top-k, and so have several right values."""
    if (others := with_near_ties_changed(Operator.from_json(operator), inputs)) is None:
        return {}
    outputs = evaluated(operator, inputs)

    def differs(a: Array, b: Array) -> Array:
        rtol = RTOL.get(a.dtype.name)
        return np.asarray(a != b if rtol is None else ~np.isclose(widened(a), widened(b), rtol / 2, 0, equal_nan=True))

    return {name: differs(values, others[name]) for name, values in outputs.items()}


def rounding_noise(operator: str, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> dict[str, float]:
    """How far each output moves when the inputs move in their last bits. Where terms cancel, that is all there is."""
    if not any(values.dtype in _JITTERED for values in inputs.values()):
        return dict.fromkeys(outputs, 0.0)
    generator = np.random.default_rng(0)

    def jittered(values: Array) -> Array:
        if values.dtype not in _JITTERED:
            return values
        steps = generator.integers(-_JITTER, _JITTER + 1, values.shape, np.int8)
        return np.asarray(values * (1 + np.finfo(values.dtype).eps * steps.astype(values.dtype)), values.dtype)

    moved = evaluated(operator, {name: jittered(values) for name, values in inputs.items()})
    with np.errstate(all="ignore"):
        gaps = {name: np.abs(moved[name].astype(np.float64) - outputs[name].astype(np.float64)) for name in outputs}
    # With the zeros, so that the few elements that cross a step of the operator do not count.
    return {
        name: _MARGIN * float(np.quantile(np.nan_to_num(gap, posinf=0), 0.9, method="lower"))
        for name, gap in gaps.items()
    }
