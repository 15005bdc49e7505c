"""One launch of a compiled Triton kernel on the emulator, in place on the storages of its tensors."""

import ctypes
import functools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from triton.runtime import _allocation

from farm.records.device import Device
from farm.records.errors import FarmError
from farm.records.kernel import Extent, Geometry, Launch
from farm.records.measurement import CandidateError
from farm.targets.cuda.emulator import require_fit
from farm.targets.triton.parameters import Parameter, parameters_of
from farm.targets.triton.toolchain import resources_of
from farm.triton import torch_cuda
from farm.triton.source_lines import Place, SourceLines
from farm.triton.tensors import tensors_in
from farm.workers.arrays import Array, Bytes, dtype_of, packed
from ptxopt.emulator.architectures import ARCHITECTURES
from ptxopt.emulator.errors import KernelFaultError, LaunchError, UnsupportedError
from ptxopt.emulator.estimate import estimate_ms
from ptxopt.emulator.memory import Memory, Watch
from ptxopt.emulator.program import EmulatedKernel, Program
from ptxopt.parser import parse
from ptxopt.syntax import PtxError

_MOST_LOOPS = 200_000_000  # of all the threads of one block
_LOWEST = 1 << 20  # of the addresses that a tensor can have
_KINDS = {"out of bounds": "bounds", "misaligned": "alignment", "-memory race": "race", "never written": "race"}
_KINDS |= {"assertion": "assertion", "deadlocked": "deadlock"}


class LaunchFaultError(FarmError):
    """What a kernel did that it must not. `places` has the line of Python, and then the calls that led there."""

    def __init__(self, kind: str, reason: str, places: Sequence[Place]) -> None:
        super().__init__(kind, reason, places)
        self.kind, self.reason, self.places = kind, reason, list(places)

    def __str__(self) -> str:
        return f"{', called from '.join(map(str, self.places))}: {self.reason}"

    def __reduce__(self) -> Any:
        return FarmError, (str(self),)


class NotEmulatedError(FarmError):
    """The kernel needs something that the emulator lacks, which says nothing against the kernel."""


def definition_of(function: Any) -> Place:
    """Of a `@triton.jit` function."""
    decorators = next(at for at, line in enumerate(function.raw_src) if line.lstrip().startswith("def "))
    return Place(function.fn.__code__.co_filename, function.starting_line_number + decorators)


class Binary:
    """A compiled kernel. It is translated for the emulator when it is first launched."""

    def __init__(self, name: str, ptx: str, cubin: bytes) -> None:
        self.name, self.ptx, self.resources, self.memory = name, ptx, resources_of(cubin), Memory()
        self._translated: tuple[Program, EmulatedKernel] | None = None

    def translated(self) -> tuple[Program, EmulatedKernel]:
        if self._translated is None:
            program = Program(parse(self.ptx.encode()), self.memory)
            self._translated = program, program.kernel(self.name)
        return self._translated


@dataclass(eq=False)
class Region:
    """A storage that a launch can reach. `views` has the arguments in it; one behind a table of addresses has none."""

    name: str
    storage: torch.UntypedStorage
    views: dict[str, torch.Tensor] = field(default_factory=dict)
    watch: Watch | None = None

    @functools.cached_property
    def content(self) -> Bytes:
        """In place. Unlike `Tensor.numpy`, this leaves the storage resizable."""
        size = self.storage.nbytes()
        memory = (ctypes.c_uint8 * size).from_address(self.storage.data_ptr()) if size else bytearray(1)
        return np.frombuffer(memory, np.uint8)[:size]


def regions_of(named: Sequence[tuple[str, Any]]) -> list[Region]:
    """The storages of these arguments, and all those that 64-bit integers among them point into."""
    regions: dict[int, Region] = {}
    tables: list[tuple[str, Array]] = []
    for name, value in named:
        tables += [(name, np.array([value], np.uint64))] if type(value) is int and _LOWEST <= value < 2**64 else []
        for tensor in tensors_in(value):
            storage = tensor.untyped_storage()
            regions.setdefault(storage.data_ptr(), Region(name, storage)).views.setdefault(name, tensor)

    def words(region: Region) -> tuple[str, Array]:
        return region.name, region.content[: region.content.size // 8 * 8].view(np.uint64)

    wide = (torch.int64, torch.uint64)
    tables += [words(each) for each in regions.values() if any(view.dtype in wide for view in each.views.values())]
    exposed = torch_cuda.exposed_storages() if tables else []
    while tables:
        name, table = tables.pop()
        addresses = np.unique(table[(table >= _LOWEST) & (table < 2**57)])
        for storage in exposed if addresses.size else ():
            start = storage.data_ptr()
            low, high = np.searchsorted(addresses, np.array([start, start + storage.nbytes()], np.uint64))
            if low < high and start not in regions:
                regions[start] = Region(f"a tensor that {name} points to", storage)
                tables.append((name, words(regions[start])[1]))
    return list(regions.values())


class EmulatedLaunch:
    """`values` has one for each argument of the `@triton.jit` function."""

    def __init__(
        self, binary: Binary, source: Any, metadata: Any, grid: Extent, values: Sequence[Any], device: Device
    ) -> None:
        self.binary, self.source, self.metadata, self.grid, self.device = binary, source, metadata, grid, device
        self.values, self.function = values, source.fn
        self.parameters = parameters_of(source, metadata, values)
        tensors = [(name, value[0] if kind == "tensor_map" else value) for name, kind, value in self.parameters]
        self.regions, self.estimate_ms = regions_of(tensors), 0.0
        blocks, (x, y, z) = metadata.num_ctas, grid
        self._geometry = Geometry(
            (x * blocks, y, z),
            (32 * metadata.num_warps, 1, 1),
            metadata.shared,
            (blocks, 1, 1) if blocks > 1 else None,
            metadata.launch_cooperative_grid,
        )

    @functools.cached_property
    def _lines(self) -> SourceLines:
        return SourceLines(self.binary.ptx, definition_of(self.function))

    def fault(self, kind: str, reason: str, ptx_line: int = 0) -> LaunchFaultError:
        return LaunchFaultError(kind, f"{self.function.__name__}: {reason}", self._lines.places(ptx_line))

    def snapshot(self) -> list[Bytes]:
        return [region.content.copy() for region in self.regions]

    def restore(self, snapshot: Sequence[Bytes]) -> None:
        for region, content in zip(self.regions, snapshot, strict=True):
            if not np.array_equal(region.content, content):  # an input may be mapped read-only
                region.content[:] = content

    def run(self) -> None:
        """Raises `LaunchFaultError` or `NotEmulatedError`.

        Triton's threads often read what nobody filled or another writes, and throw the result away. Such a read is
        let pass if very different contents of that memory give the same outputs.
        """
        if not math.prod(self.grid):
            return None
        before = self.snapshot()
        try:
            try:
                return self._run_once(None)
            except KernelFaultError as fault:
                if not fault.is_doubtful_read:
                    raise
                outputs = []
                for unwritten in (0xFF, 0x7B, 0xFB):  # a NaN, which a maximum ignores, and a huge number of each sign
                    self.restore(before)
                    self._run_once(unwritten)
                    outputs.append(self.snapshot())
                    if not all(map(np.array_equal, outputs[0], outputs[-1])):
                        raise
        except KernelFaultError as fault:
            raise self._located(str(fault)) from None
        except (LaunchError, CandidateError) as error:
            raise self.fault("launch", str(error)) from None
        except (UnsupportedError, PtxError) as error:
            self.restore(before)
            line = re.match(r"PTX line (\d+): ", reason := str(error))
            reason = re.sub(r"^PTX line \d+: `(?:@\S+ )?(\w+)\S*.*`: ", r"it uses `\1`: ", reason, flags=re.DOTALL)
            raise NotEmulatedError(str(self.fault("", reason, int(line[1]) if line else 0))) from None

    def _located(self, message: str) -> LaunchFaultError:
        """With lines of Python in the place of those of PTX."""
        line, who, what = re.findall(r"PTX line (\d+), (.*?): (.*)", message, re.DOTALL)[0]
        what = re.sub(r"on line (\d+)", lambda match: f"at {self._lines.places(int(match[1]))[0]}", what)
        kind = next((kind for words, kind in _KINDS.items() if words in what), "crash")
        hint = "; is a `tl.multiple_of` or `tl.max_contiguous` false?" if kind == "alignment" else ""
        return self.fault(kind, f"{who}: {what}{hint}", int(line))

    def _run_once(self, unwritten: int | None) -> None:
        if any(each.kind == "tensor_map" for each in self.parameters):
            raise UnsupportedError("it takes a tensor map (TMA), which the emulator lacks")
        (program, kernel), memory, geometry = self.binary.translated(), self.binary.memory, self._geometry
        launch = Launch("", self.binary.name, (), geometry)
        require_fit(self.binary.resources, launch, self.device, program.module.kernels[self.binary.name])
        allocations = {}
        try:
            for region in self.regions:
                allocations[region.storage.data_ptr()] = allocation = memory.adopt(region.content, region.name)
                allocation.is_mapped, allocation.watch = True, region.watch
                if region.watch:
                    region.watch.flags &= Watch.UNSET | Watch.FOREIGN
            scratch = 0
            if size := self.metadata.global_scratch_size * math.prod(geometry.grid):
                _allocation._allocator.get()(size, self.metadata.global_scratch_align, 0)  # a GPU needs it to be set
                scratch = allocations.setdefault(-1, memory.allocate(size, "Triton's scratch memory")).address
            addresses = {start: each.address for start, each in allocations.items()}
            arguments = packed([*self._arguments(addresses), np.array([scratch, 0], np.uint64)])
            counts = kernel.launch(
                *(geometry.grid, geometry.block, geometry.shared_bytes, arguments, None, unwritten),
                stale=None if unwritten is None else unwritten == 0xFF,
                cluster=geometry.cluster,
                cooperative=geometry.cooperative,
                most_loops=_MOST_LOOPS,
            )
        finally:
            for allocation in allocations.values():
                memory.free(allocation.address)
        known, footprint = ARCHITECTURES[self.device.arch], sum(region.content.size for region in self.regions)
        self.estimate_ms = estimate_ms(
            known, counts, geometry.block[0], self.binary.resources, geometry.shared_bytes, footprint
        )

    def _arguments(self, addresses: dict[int, int]) -> Iterator[Array]:
        for parameter in self.parameters:
            if parameter.kind != "pointer":
                yield _scalar(parameter)
            elif not hasattr(parameter.value, "data_ptr"):
                yield np.array(parameter.value or 0, np.uint64)
            else:
                (tensor,) = tensors_in(parameter.value)
                offset = int(tensor.storage_offset()) * tensor.element_size()
                yield np.array(addresses[tensor.untyped_storage().data_ptr()] + offset, np.uint64)


def _scalar(parameter: Parameter) -> Array:
    """A number that is too large for its type wraps round or overflows, as in Triton's own launcher."""
    with np.errstate(over="ignore"):
        return np.array(parameter.value).astype(dtype_of(parameter.kind))
