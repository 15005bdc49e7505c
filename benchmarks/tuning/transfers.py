"""The bytes that a trial of a 4096-cubed SGEMM moves between host and GPU, as the stand-in driver counts them.

NumPy does the product in the kernel's place. The checks are the real ones, on the emulator. It needs `make install`.
"""

import dataclasses

from benchmarks import CONFIGS
from benchmarks.measuring import new_folder
from benchmarks.report import benchmark, targets
from tests.support import standin
from tests.support.rig import Rig

_SIZE = 4096


@benchmark
def main() -> None:
    log, moved = new_folder() / "log", []
    environment = standin.environment("Stand-in:sm_90", STANDIN_GEMM=_SIZE, STANDIN_LOG=log)
    with Rig(CONFIGS / "sgemm_cuda.toml", dict.fromkeys("MNK", _SIZE), environment) as rig:
        rig.workload = dataclasses.replace(rig.workload, method=dataclasses.replace(rig.workload.method, timeout_s=600))
        for change in ({}, {"BM": 128, "BN": 128, "TM": 8, "TN": 8, "STAGES": 2}):
            log.write_text("")
            measurement = rig.trial(**change)
            assert measurement.status == "ok", measurement.error
            lines = map(str.split, log.read_text().splitlines())
            moved.append(sum(int(words[2]) for words in lines if words[1] == "moved") / 2**20)
    print(f"the first trial moves {moved[0]:.1f} MiB, and the next {1024 * moved[1]:.1f} KiB, its cubin included")
    targets.at_most("MiB moved by a trial after the first", moved[1], 1)
