"""A loaded module, whose kernels can be launched."""

import collections
import ctypes
import itertools
import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ptxopt.emulator import native
from ptxopt.emulator.errors import KernelFaultError, LaunchError, UnsupportedError
from ptxopt.emulator.layout import Globals, offsets
from ptxopt.emulator.memory import Bytes, Memory
from ptxopt.emulator.translate import Translation, translate
from ptxopt.syntax import Directive, Function, Module

Extent = tuple[int, int, int]

MAX_BLOCK, MAX_GRID = (1024, 1024, 64), (2**31 - 1, 65535, 65535)
MAX_SHARED_SPAN = 1 << 20  # as in memory.c
# Beyond this many instructions, optimising the C takes longer than it saves.
_OPTIMISED_INSTRUCTIONS = 2500

_one_at_a_time = threading.Lock()  # the runtime's state is global


@dataclass(frozen=True)
class Counts:
    """What a launch did. Where only some blocks ran, the totals are scaled up to all of them."""

    blocks: int
    blocks_run: int
    code_size: int  # in instructions
    totals: Mapping[str, int]  # native.COUNTERS, and warp instructions as `UNIT_instructions`
    most_written_by_a_block: int | None  # bytes; known only where blocks were sampled


def sampled_blocks(grid: Extent) -> list[int]:
    """The first and the last, the other corners, the middle of each edge and face, and the centre."""
    axes = [sorted({0, length // 2, length - 1}) for length in grid]
    return sorted(x + grid[0] * (y + grid[1] * z) for x, y, z in itertools.product(*axes))


def _check_geometry(function: Function, grid: Extent, block: Extent) -> None:
    for what, extent, limits in (("grid", grid, MAX_GRID), ("block", block, MAX_BLOCK)):
        if not all(1 <= length <= limit for length, limit in zip(extent, limits, strict=True)):
            raise LaunchError(f"the {what} {extent} exceeds the limit of {limits}")
    most, required = function.directive("maxntid"), function.directive("reqntid")
    if math.prod(block) > (limit := min(MAX_BLOCK[0], math.prod(most.numbers) if most else MAX_BLOCK[0])):
        raise LaunchError(f"needs {math.prod(block)} threads in a block; the limit for it is {limit}")
    if required and (*required.numbers, 1, 1)[:3] != tuple(block):
        raise LaunchError(f"the block {block} is not the {required.numbers} that .reqntid requires")


def _window(content: Bytes, name: str, marks: Bytes | None = None) -> native.Window:
    return native.Window(content.ctypes.data, None if marks is None else marks.ctypes.data, content.size, name.encode())


class Kernel:
    def __init__(self, function: Function, translation: Translation, module_globals: Globals, memory: Memory) -> None:
        self._function, self._translation, self._globals, self._memory = function, translation, module_globals, memory
        self._size = sum(block.total() for block in translation.basic_blocks)
        self._library = native.load(translation.text, optimise=self._size <= _OPTIMISED_INSTRUCTIONS)
        self.parameter_offsets, self.parameter_bytes = offsets(function.parameters)
        self.static_shared_bytes = translation.shared.static_bytes

    def launch(
        self,
        grid: Extent,
        block: Extent,
        shared_bytes: int,
        parameters: bytes,
        budget: int | None = None,
        unwritten: int | None = None,
    ) -> Counts:
        """Run every block or, if that would take more than `budget` thread instructions, `sampled_blocks`.

        Reading shared memory that was never written is a fault, unless `unwritten` gives the byte that it holds.
        """
        _check_geometry(self._function, grid, block)
        if len(parameters) < self.parameter_bytes:
            raise LaunchError(f"the kernel takes {self.parameter_bytes} bytes of arguments, not {len(parameters)}")
        if self._translation.shared.dynamic_start + shared_bytes > MAX_SHARED_SPAN:
            raise LaunchError(f"needs {self.static_shared_bytes + shared_bytes} bytes of shared memory")
        total = math.prod(grid)

        def run(blocks: Sequence[int]) -> collections.Counter[str]:
            return self._run(grid, block, shared_bytes, parameters, blocks, unwritten)

        first = run([0])
        # Starting a thread costs about as much as 50 instructions, and a tensor core's product as one.
        cost = first["thread_instructions"] + 50 * math.prod(block) + first["tensor_work"]
        if budget is None or cost * total <= budget or len(sample := sampled_blocks(grid)) == total:
            return Counts(total, total, self._size, dict(first + run(range(1, total))), None)
        each = [first, *(run([number]) for number in sample[1:])]
        weights = [self._weight(number, grid) for number in sample]
        totals = {
            key: sum(w * counts[key] for w, counts in zip(weights, each, strict=True)) for key in sum(each, first)
        }
        return Counts(total, len(sample), self._size, totals, max(counts["written_bytes"] for counts in each))

    @staticmethod
    def _weight(number: int, grid: Extent) -> int:
        """How many blocks a sampled one stands for: along each axis, an end for itself and the middle for the rest."""
        place = (number % grid[0], number // grid[0] % grid[1], number // grid[0] // grid[1])
        return math.prod(1 if at in (0, length - 1) else length - 2 for at, length in zip(place, grid, strict=True))

    def _run(
        self,
        grid: Extent,
        block: Extent,
        shared_bytes: int,
        parameters: bytes,
        blocks: Sequence[int],
        unwritten: int | None,
    ) -> collections.Counter[str]:
        translation, allocations = self._translation, self._memory.windows
        windows = (native.Window * (max(allocations, default=native.GLOBAL) + 1))()
        arguments = np.frombuffer(parameters + bytes(1), np.uint8)[: self.parameter_bytes]
        windows[native.PARAMETER] = _window(arguments, "the parameters")
        windows[native.CONSTANT] = _window(self._globals.constant_bank, "constant memory")
        for number, allocation in allocations.items():
            windows[number] = _window(allocation.content, allocation.name, allocation.marks)
        visits, occupied = np.zeros(len(translation.basic_blocks), np.uint64), translation.shared.occupied(shared_bytes)
        launch = native.Launch(
            entry=ctypes.cast(self._library.entry, ctypes.c_void_p),
            windows=windows,
            window_count=len(windows),
            shared_layout=occupied,
            shared_span=len(occupied),
            dynamic_shared=shared_bytes,
            total_shared=self.static_shared_bytes + shared_bytes,
            sites=len(translation.sites),
            basic_blocks=len(visits),
            unwritten=256 if unwritten is None else unwritten,
            grid=tuple(grid),
            block=tuple(block),
            warp_visits=visits.ctypes.data,
        )
        numbers = np.fromiter(blocks, np.uint64, len(blocks))
        with _one_at_a_time:
            if native.runtime().emu_run(ctypes.byref(launch), numbers.ctypes, ctypes.c_uint64(len(numbers))):
                raise KernelFaultError(launch.message.decode(errors="replace"))
        counts = collections.Counter(dict(zip(native.COUNTERS, launch.counts, strict=True)))
        for times, mix in zip(visits.tolist(), translation.basic_blocks, strict=True):
            counts.update({f"{unit}_instructions": times * count for unit, count in mix.items()})
        return counts


class Program:
    """Its global variables are allocated in `memory`. A kernel is translated when it is first asked for."""

    def __init__(self, module: Module, memory: Memory) -> None:
        if not any(
            isinstance(item, Directive) and (item.name, item.text) == ("address_size", "64") for item in module.items
        ):
            raise UnsupportedError("the emulator needs .address_size 64")
        self.module, self._memory = module, memory
        self._globals = Globals(module, memory)
        self._kernels: dict[str, Kernel] = {}

    def kernel(self, name: str) -> Kernel:
        """Raises KeyError if the module has none of this name."""
        if name not in self._kernels:
            function = self.module.kernels[name]
            translation = translate(self.module, function, self._globals)
            self._kernels[name] = Kernel(function, translation, self._globals, self._memory)
        return self._kernels[name]

    def variable(self, name: str) -> Bytes:
        """A global or constant variable's bytes, to read or to write. Raises KeyError if there is none."""
        return self._globals.contents[name]

    def unload(self) -> None:
        self._globals.free()
