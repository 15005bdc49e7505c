"""Applies a candidate's transforms to its PTX, under what the farm's own buffers let a proof assume."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from farm.records.job import BuildJob
from farm.records.kernel import Launch
from farm.targets.cuda import TARGET
from ptxopt import cycles, transforms
from ptxopt.analysis.assumptions import Assumptions
from ptxopt.features import features
from ptxopt.parser import parse
from ptxopt.syntax import PtxError


@dataclass(frozen=True)
class Rewritten:
    """A candidate's PTX after its transforms."""

    ptx: bytes
    features: Mapping[str, float] | None = None
    offered: tuple[str, ...] = ()
    timed: bytes | None = None  # the same, counting its cycles


def _assumptions(job: BuildJob, launches: Sequence[Launch], function: str) -> Assumptions:
    """What holds in every launch of the function. A launch may pass one buffer twice."""
    scalars, its = (
        {arg.name for arg in job.args if not arg.is_buffer},
        [each for each in launches if each.function == function],
    )
    pointers = [
        frozenset(at for at, name in enumerate(each.arguments) if isinstance(name, str) and name not in scalars)
        for each in its
    ]
    buffers = [[name for name in each.names if name not in scalars] for each in its]
    no_alias = all(len(set(names)) == len(names) for names in buffers)
    threads = {math.prod(each.geometry.block) for each in its if each.geometry}
    return Assumptions(
        TARGET.alignment, no_alias, frozenset.intersection(*pointers), min(threads) if len(threads) == 1 else None
    )


def rewrite(job: BuildJob, ptx: bytes, launches: Sequence[Launch], assumes_nothing: bool = False) -> Rewritten:
    """Every kernel gets the sequence. The longest one gives the features, and says which transforms apply.

    `assumes_nothing` is for a kernel whose callers promise neither aligned nor separate buffers.
    """
    try:
        module = transformed = parse(ptx)
    except PtxError:
        return Rewritten(ptx)  # ptxas is the judge of it; if that takes it, it is tuned without transforms
    if any(launch.function not in module.kernels or launch.geometry is None for launch in launches):
        return Rewritten(ptx)
    assumed = {launch.function: _assumptions(job, launches, launch.function) for launch in launches}
    assumed = dict.fromkeys(assumed, Assumptions()) if assumes_nothing else assumed
    for function, assumptions in assumed.items():
        transformed, _ = transforms.apply(transformed, job.transforms or (), assumptions, function)
    main = max(launches, key=lambda launch: len(str(module.kernels[launch.function]))) if launches[1:] else launches[0]
    return Rewritten(
        str(transformed).encode() if job.transforms else ptx,
        features(module.kernels[main.function]),
        transforms.applicable(module, main.function, assumed[main.function]) if job.transforms == () else (),
        str(cycles.instrumented(transformed, main.function)).encode() if job.counts_cycles else None,
    )
