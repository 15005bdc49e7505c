"""What this machine's CPU is, and which of its cores a timing should use."""

import os
import platform
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from farm.records.device import Device

_CPUS = Path("/sys/devices/system/cpu")
# The flags that change what a compiler emits. Others, such as mitigations, come and go with the kernel.
_INSTRUCTION_SET = re.compile(
    "s?sse|avx|amx|fma|f16c|bmi|abm|adx|v?aes|gfni|sha|v?pclmul|popcnt|movbe|clflushopt|apx|xop"
    "|asimd|sve|fphp|bf16|i8mm|atomics|crc32"
)


class Vectors(NamedTuple):
    """A CPU's widest vector registers."""

    name: str
    width: int
    registers: int

    @property
    def limits(self) -> dict[str, int]:
        return {"vector_bytes": self.width, "vector_registers": self.registers}


def vectors_of(flags: Collection[str]) -> Vectors:
    known = (("avx512f", 64, 32), ("avx2", 32, 16), ("avx", 32, 16), ("asimd", 16, 32))
    return Vectors(*next((entry for entry in known if entry[0] in flags), ("sse2", 16, 16)))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _rank(cpu: int) -> tuple[int, int]:
    """Sorts a hybrid CPU's big cores first, and core 0, which takes most interrupts, last among equals."""
    folder = _CPUS / f"cpu{cpu}"
    capacity = int(_read(folder / "cpu_capacity") or 0)
    half_gigahertz = int(_read(folder / "cpufreq/cpuinfo_max_freq") or 0) // 500_000
    return -(capacity + half_gigahertz), -cpu


def timing_cpus(count: int) -> list[int]:
    """`count` of the CPUs that this process may use; two threads of one core only if there are no others."""
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0), key=_rank):
        cores.setdefault(_read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu), []).append(cpu)
    ordered = [siblings[0] for siblings in cores.values()]
    return (ordered + [cpu for siblings in cores.values() for cpu in siblings[1:]])[:count]


def memory_bytes() -> int:
    """The machine's memory, or the container's if that is less."""
    limits = [_read(Path("/sys/fs/cgroup", name)) for name in ("memory.max", "memory/memory.limit_in_bytes")]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(int(limit) for limit in limits if limit.isdigit())])


def _cache_bytes(cpu: int, level: int, usual: int) -> int:
    for cache in (_CPUS / f"cpu{cpu}/cache").glob("index*"):
        size = _read(cache / "size")
        if _read(cache / "level") == str(level) and _read(cache / "type") != "Instruction" and size[-1:] == "K":
            return int(size[:-1]) << 10
    return usual


def describe() -> Device:
    first_cpu = _read(Path("/proc/cpuinfo")).partition("\n\n")[0]
    info = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first_cpu.splitlines())}
    all_flags = (info.get("flags") or info.get("Features", "")).split()
    flags = sorted(flag for flag in all_flags if _INSTRUCTION_SET.match(flag))
    vectors = vectors_of(flags)
    # Virtual machines give several generations one name, so the name carries the family and the model too.
    generation = ".".join(info[key] for key in ("cpu family", "model", "CPU implementer", "CPU part") if key in info)
    brand = " ".join((info.get("model name") or platform.machine()).split())
    cpu = timing_cpus(1)[0]
    return Device(
        kind="cpu",
        name=f"{brand} ({generation}, {vectors.name})",
        arch=" ".join([platform.machine(), *flags]),
        driver="",
        memory_bytes=memory_bytes(),
        limits={
            **vectors.limits,
            "l1_bytes": _cache_bytes(cpu, 1, 32 << 10),
            "l2_bytes": _cache_bytes(cpu, 2, 512 << 10),
        },
        cores=len(os.sched_getaffinity(0)),
    )


def lacking(arch: str) -> list[str]:
    """The instruction sets of a `Device.arch` that this CPU does not have."""
    here = describe().arch.split()
    return [name for name in arch.split() if name not in here]
