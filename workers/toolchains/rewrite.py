"""Applies a candidate's transforms to its PTX, under what the farm's own buffers let a proof assume."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ptxopt import cycles, transforms
from ptxopt.analysis.assumptions import Assumptions
from ptxopt.features import features
from ptxopt.parser import parse
from ptxopt.syntax import PtxError
from records.job import BuildJob
from workers.targets import TARGETS


@dataclass(frozen=True)
class Rewritten:
    ptx: bytes
    features: Mapping[str, float] | None = None
    offered: tuple[str, ...] = ()
    timed: bytes | None = None  # the same, counting its cycles


def rewrite(job: BuildJob, ptx: bytes, entry: str) -> Rewritten:
    try:
        module = parse(ptx)
    except PtxError:
        return Rewritten(ptx)  # ptxas is the judge of it; if that takes it, it is tuned without transforms
    if entry not in module.kernels or job.geometry is None:
        return Rewritten(ptx)
    passed = [arg for arg in job.args if not arg.symbol]
    pointers = frozenset(at for at, arg in enumerate(passed) if arg.is_buffer)
    assumptions = Assumptions(TARGETS[job.target].alignment, True, pointers, math.prod(job.geometry.block))
    transformed, _ = transforms.apply(module, job.transforms or (), assumptions, entry)
    return Rewritten(
        str(transformed).encode() if job.transforms else ptx,
        features(module.kernels[entry]),
        transforms.applicable(module, entry, assumptions) if job.transforms == () else (),
        str(cycles.instrumented(transformed, entry)).encode() if job.counts_cycles else None,
    )
