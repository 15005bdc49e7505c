"""What the compiler needs to know of a device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cpu:
    """A CPU's vector registers, caches and threads."""

    vector_bytes: int = 16
    vector_registers: int = 16
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    threads: int = 1  # that a kernel may use
    has_dot4: bool = True  # whether sums of bytes go four at a time; an x86 CPU without VNNI is quicker with two


@dataclass(frozen=True)
class Gpu:
    """A GPU's limits, and the language that is printed for it."""

    capability: int = 80  # CUDA's, and 0 in any other language
    multiprocessors: int = 108
    max_threads: int = 1024
    shared_bytes: int = 48 << 10  # the most for one block
    l2_bytes: int = 4 << 20
    language: str = "cuda"  # or opencl, or metal
    has_float64: bool = True
    is_portable: bool = False  # whether later GPUs must be able to run its code too

    @property
    def has_warpgroups(self) -> bool:
        """Whether it has wgmma, which only sm_90 does."""
        return self.capability == 90 and not self.is_portable

    @property
    def has_warps(self) -> bool:
        """Whether 32 threads run in step, as shuffles and tensor cores need."""
        return self.language == "cuda"

    @property
    def may_branch_to_barriers(self) -> bool:
        """OpenCL allows it, but PoCL miscompiles some kernels that have barriers on both sides of an `if`."""
        return self.language != "opencl"


Machine = Cpu | Gpu
