"""What a node reports about itself."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from farm.records.digest import digest

_CPU_LIMITS = ("vector_bytes", "vector_registers", "l1_bytes", "l2_bytes")
_GROUP_LIMITS = ("multiprocessors", "max_threads", "shared_bytes", "l2_bytes", "float64")
_GPU_LIMITS = ("capability", "multiprocessors", "max_threads", "shared_bytes", "l2_bytes")
# The limits that every device of a kind reports. A spec's expressions see them as `device_NAME`.
LIMITS: Mapping[str, tuple[str, ...]] = {
    "cpu": _CPU_LIMITS,
    "cuda": _GPU_LIMITS,
    "emulator": _GPU_LIMITS,
    "opencl": _GROUP_LIMITS,
    "wasm": _CPU_LIMITS,
    "metal": _GROUP_LIMITS,
}
# The kinds that run a device's code without the device. Metal's is a check that runs on the CPU.
STAND_INS = ("emulator", "metal")


@dataclass(frozen=True)
class Device:
    """One thing that times candidates: a node's CPU, a runtime on it, one GPU, or one core's stand-in for a GPU."""

    kind: str  # a key of LIMITS
    name: str
    arch: str  # what code is built for: `sm_86`, or a CPU's instruction set
    driver: str
    memory_bytes: int
    limits: Mapping[str, int]
    cores: int = 1  # how many threads a CPU kernel may ask for
    index: int = 0  # its place among the node's devices of this kind
    uid: str = "cpu"  # names the physical device on its machine, so that all farms lock the same thing
    measures_energy: bool = False
    cuda_version: int = 0  # the newest CUDA that its driver supports, as 12040 for 12.4
    binding: str = ""  # what launches on an NVIDIA GPU: pycuda, or ctypes

    @property
    def is_gpu(self) -> bool:
        """Whether its kernels run elsewhere than on the node's cores."""
        return self.kind not in STAND_INS and self.uid != "cpu"

    @property
    def evidence(self) -> str:
        """What the times that it gives are."""
        return "estimated" if self.kind in STAND_INS else "measured"


@dataclass(frozen=True)
class DeviceType:
    """A device model with a toolchain. Its devices are interchangeable: they share a search and a winner."""

    device: Device  # any one of them
    toolchain: str

    @cached_property
    def key(self) -> str:
        return digest(self.device.kind, self.device.name, self.device.arch, self.device.driver, self.toolchain)


@dataclass(frozen=True)
class NodeReport:
    """What one node can do for one target."""

    name: str
    cores: int
    toolchain: str | None
    devices: tuple[Device, ...]
    problems: tuple[str, ...] = ()  # why the toolchain or the devices are missing
