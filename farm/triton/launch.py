"""One launch of a compiled Triton kernel on the emulator, in place on the storages of its tensors."""

import ctypes
import dataclasses
import functools
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import triton
from triton.runtime import _allocation

from farm.records.device import Device
from farm.records.errors import FarmError
from farm.records.kernel import Extent, Geometry, Launch
from farm.records.measurement import CandidateError
from farm.results.source_lines import Place, SourceLines
from farm.results.verdicts import Finding, kind_of
from farm.targets.cuda.emulator import require_fit
from farm.targets.triton.parameters import Parameter, parameters_of
from farm.targets.triton.toolchain import resources_of
from farm.triton import torch_cuda
from farm.triton.tensors import tensors_in
from farm.workers.arrays import Array, Bytes, dtype_of, packed
from ptxopt.emulator.architectures import ARCHITECTURES
from ptxopt.emulator.errors import KernelFaultError, LaunchError, UnsupportedError
from ptxopt.emulator.estimate import estimate_ms
from ptxopt.emulator.memory import Memory, Watch
from ptxopt.emulator.program import EmulatedKernel, Program
from ptxopt.parser import parse
from ptxopt.syntax import PtxError

_MOST_LOOPS = 500_000_000  # of all the threads of one block
_MOST_WAITS = 5_000_000  # likewise, in a kernel whose loops may be waiting for another block
_WAITING = re.compile(r"\batom\S*\.(cas|exch)|\bld\S*\.(volatile|acquire)")
_LOWEST = 1 << 20  # of the addresses that a tensor can have


class _FindingError(FarmError):
    def __init__(self, kernel: str, finding: Finding) -> None:
        super().__init__(str(dataclasses.replace(finding, reason=f"{kernel}: {finding.reason}")))
        self.finding = finding

    def __reduce__(self) -> Any:
        return FarmError, self.args


class LaunchFaultError(_FindingError):
    """A kernel did what it must not."""


class NotEmulatedError(_FindingError):
    """A kernel needs something that the emulator lacks, which says nothing against the kernel."""


def definition_of(function: Any) -> Place:
    """Of a `@triton.jit` function."""
    decorators = next(at for at, line in enumerate(function.raw_src) if line.lstrip().startswith("def "))
    return Place(function.fn.__code__.co_filename, function.starting_line_number + decorators)


class Binary:
    """A compiled kernel. It is translated for the emulator when it is first launched."""

    def __init__(self, name: str, ptx: str, cubin: bytes) -> None:
        self.name, self.ptx, self.resources, self.memory = name, ptx, resources_of(cubin), Memory()
        self.most_loops = _MOST_WAITS if _WAITING.search(ptx) else _MOST_LOOPS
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
        memory: Any = (ctypes.c_uint8 * size).from_address(self.storage.data_ptr()) if size else bytearray(1)
        return np.frombuffer(memory, np.uint8)[:size]

    @property
    def address(self) -> int:
        return self.storage.data_ptr()

    def restore(self, content: Bytes) -> None:
        if not np.array_equal(self.content, content):  # an input may be mapped read-only
            self.content[:] = content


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
        library, definition = os.path.dirname(triton.__file__) + os.sep, definition_of(self.function)
        # Triton's cache may give the PTX of the same source in another file.
        own = dict.fromkeys(re.findall(r'\.file\s+1\s+"([^"]*)"', self.binary.ptx), definition.file)
        return SourceLines(
            self.binary.ptx, lambda path: own.get(path, None if path.startswith(library) else path), definition
        )

    def fault(self, kind: str, reason: str, ptx_line: int = 0) -> LaunchFaultError:
        return LaunchFaultError(self.function.__name__, Finding("fault", kind, reason, self._lines.places(ptx_line)))

    def snapshot(self) -> list[Bytes]:
        return [region.content.copy() for region in self.regions]

    def restore(self, snapshot: Sequence[Bytes]) -> None:
        for region, content in zip(self.regions, snapshot, strict=True):
            region.restore(content)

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
            reason, places = self._lines.located(str(error))
            reason = re.sub(r"^`(?:@\S+ )?([\w.:]+).*", r"it uses `\1`, which the emulator lacks", reason)
            if product := re.search(r"\b(wgmma|tcgen05)\.", self.binary.ptx):  # the fences before it would say little
                reason = f"it uses `{product[1]}`, which the emulator lacks"
            raise NotEmulatedError(self.function.__name__, Finding("unchecked", None, reason, places)) from None

    def _located(self, message: str) -> LaunchFaultError:
        (reason, places), kind = self._lines.located(message), kind_of(message) or "crash"
        reason += "; is a `tl.multiple_of` or `tl.max_contiguous` false?" if kind == "alignment" else ""
        return LaunchFaultError(self.function.__name__, Finding("fault", kind, reason, places))

    def _run_once(self, unwritten: int | None) -> None:
        if any(each.kind == "tensor_map" for each in self.parameters):
            raise UnsupportedError("it takes a tensor map (TMA), which the emulator lacks")
        (program, kernel), memory, geometry = self.binary.translated(), self.binary.memory, self._geometry
        launch = Launch("", self.binary.name, (), geometry)
        require_fit(self.binary.resources, launch, self.device, program.module.kernels[self.binary.name])
        allocations = {}
        try:
            for region in self.regions:
                allocations[region.address] = allocation = memory.adopt(region.content, region.name)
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
                has_replicas=True,
                most_loops=self.binary.most_loops,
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
