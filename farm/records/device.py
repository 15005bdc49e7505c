"""What a node reports about itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from farm.records.digest import digest


@dataclass(frozen=True)
class Device:
    """One thing that times candidates: a node's CPU, a runtime on it, one GPU, or one core's stand-in for a GPU."""

    kind: str  # its target's `device_kind`, or `emulator`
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
    is_simulated: bool = False  # it runs a device's code without the device, so its times are estimates

    @property
    def is_gpu(self) -> bool:
        """Whether its kernels run elsewhere than on the node's cores."""
        return not self.is_simulated and self.uid != "cpu"

    @property
    def evidence(self) -> str:
        """What the times that it gives are."""
        return "estimated" if self.is_simulated else "measured"


@dataclass(frozen=True)
class DeviceId:
    """One device of a cluster, the same for every target that can use it."""

    node_id: str
    node: str  # as users know it
    index: int
    uid: str


@dataclass(frozen=True)
class DeviceType:
    """A make of device with a toolchain. Its devices are interchangeable: they share a search and a winner."""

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
    gpu_ids: Mapping[str, str] = field(default_factory=dict)  # by `uid`, the ids under which a cluster hands them out
