"""What gpu_check.py takes to a bare GPU host: kernels that are built already, in a folder with pycuda."""

import gzip
import pickle
from dataclasses import dataclass
from pathlib import Path

from records.candidate import Candidate, Shape
from records.job import Build
from records.kernel import Workload

JOBS, MODELS, SAMPLES = "jobs.pickle.gz", "models", "samples.npz"
LIMIT_BYTES = 64 << 20


@dataclass(frozen=True)
class Batch:
    """Candidates of one kernel at one shape, the default first."""

    kernel: str
    shape: Shape
    workload: Workload
    reference: tuple[str, str] | None  # a file, relative to the checkout, and a function
    builds: dict[Candidate, Build]
    operator: str | None = None  # a generated kernel's


@dataclass(frozen=True)
class Bundle:
    arch: str
    agreement: list[Batch]  # run on the GPU and on the emulator
    hazards: Batch
    gemms: list[Batch]  # tuned, and compared with cuBLAS
    generated: list[Batch]  # checked against the evaluator
    int6: list[tuple[Batch, Build, int]]  # each with its default's compute_peak, and the operations of a call of that
    transforms: list[Batch]  # one config each, under many sequences

    def save(self, folder: Path) -> None:
        (folder / JOBS).write_bytes(gzip.compress(pickle.dumps(self)))

    @staticmethod
    def load(folder: Path) -> "Bundle":
        """The file is one that you prepared: it holds code to run, and is trusted as a spec is."""
        bundle: Bundle = pickle.loads(gzip.decompress((folder / JOBS).read_bytes()))
        return bundle
