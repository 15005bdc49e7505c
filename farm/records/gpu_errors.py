"""Whose fault an error of NVIDIA's driver is."""

import re

# The machine's, by CUresult, with the words by which the driver tells of each.
MACHINE_FAULTS = {
    2: "out of memory",
    3: "initialization error",
    4: "driver shutting down",
    46: "busy or unavailable",
    100: "no CUDA-capable device",
    200: "device kernel image is invalid",
    209: "no kernel image is available",
    214: "uncorrectable ECC error",
    220: "uncorrectable NVLink error",
    221: "PTX JIT compiler library not found",
    222: "compiled with an unsupported toolchain",
    226: "Invalid access of peer GPU memory over nvlink or a hardware error",
    304: "OS call failed",
    802: "system not yet initialized",
    803: "unsupported display driver",
    **dict.fromkeys(range(805, 812), "MPS"),
    911: "outside of CUDA",
    999: "unknown error",
}
# A kernel's own, after which its context is of no more use. Any later call may be the one to report it.
KERNEL_FAULTS = frozenset({700, 702, 710, 714, 715, 716, 717, 718, 719, 721})

_FAILED_CALL = re.compile(r"cu\w+ failed(?:: (.*)| with the driver's error (\d+))")


def tells_of_machine_fault(message: str) -> bool:
    """Whether a stored trial's error is one of those, which an earlier release took for the candidate's."""
    if not (match := _FAILED_CALL.match(message)):
        return False
    return int(match[2]) in MACHINE_FAULTS if match[2] else any(text in match[1] for text in MACHINE_FAULTS.values())
