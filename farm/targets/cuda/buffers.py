"""Sets and examines buffers on the GPU itself. Only verdicts, and the first wrong element, come to the host."""

from collections.abc import Mapping, Sequence

import numpy as np

from farm.records.kernel import DTYPE_BYTES, Arg
from farm.targets.cuda.context import RESULT_WORDS, GpuContext, failing_as, word
from farm.targets.cuda.masters import Masters
from farm.workers.arrays import Array, Bytes
from farm.workers.buffers import GUARD_BYTES, Buffers, Master, Region
from farm.workers.compare import Expectation, Mismatch

# As kernelfarm_compare numbers them, by the start of a dtype's name.
_KINDS = {"bool": 0, "uint": 0, "int": 1, "float": 2, "bfloat": 3, "complex": 4}
_COMPARISONS_AT_ONCE = RESULT_WORDS // 2


def _first_wrong(result: int) -> int:
    return ~result % 2**64


class DeviceBuffers(Buffers):
    """`addresses` are of whole allocations. Where the GPU has no room for a master, the host does the work."""

    def __init__(
        self, context: GpuContext, masters: Masters, buffers: Sequence[Arg], addresses: Mapping[str, int]
    ) -> None:
        super().__init__(self._download, self._upload)
        self._context, self._driver, self._masters, self._addresses = context, context.driver, masters, addresses
        self._sizes = {arg.name: arg.nbytes + 2 * GUARD_BYTES for arg in buffers}

    @failing_as(None)
    def restore(self, region: Region) -> None:
        if (source := self._masters.address(region.master)) is None:
            super().restore(region)
            return
        to = self._addresses[region.arg.name] + region.offset
        self._driver.copy(to, source, region.master.content.size, self._context.stream)

    @failing_as(None)
    def fill(self, arg: Arg, byte: int) -> None:
        self._driver.fill(self._addresses[arg.name] + GUARD_BYTES, bytes([byte]), arg.nbytes, self._context.stream)

    @failing_as(None)
    def differences(self, regions: Sequence[Region]) -> list[int | None]:
        sources = {at: self._masters.address(region.master) for at, region in enumerate(regions)}
        on_host = [at for at, source in sources.items() if source is None]
        found = dict(zip(on_host, super().differences([regions[at] for at in on_host]), strict=True))
        kept = [(at, source) for at, source in sources.items() if source is not None]
        for start in range(0, len(kept), _COMPARISONS_AT_ONCE):
            batch, widths = kept[start : start + _COMPARISONS_AT_ONCE], []
            self._context.clear_results()
            for slot, (at, source) in enumerate(batch):
                arg, offset, master = regions[at]
                widths.append(width := min(DTYPE_BYTES[arg.dtype], 8))
                address = self._addresses[arg.name] + offset
                self._compare(slot, address, source, master.content.size // width, f"uint{8 * width}")
            results = self._context.read_results(2 * len(batch))
            for (at, _), width, count, first in zip(batch, widths, results[::2], results[1::2], strict=True):
                found[at] = _first_wrong(first) * width if count else None
        return [found[at] for at in sources]

    @failing_as(None)
    def mismatch(self, arg: Arg, expectation: Expectation, unchecked: Array | None) -> Mismatch | None:
        master = Master(expectation.key, expectation.content)
        if (
            expectation.slack is not None
            or arg.dtype.startswith("float8")
            or (source := self._masters.address(master)) is None
        ):
            return super().mismatch(arg, expectation, unchecked)
        address, width = self._addresses[arg.name] + GUARD_BYTES, DTYPE_BYTES[arg.dtype]
        tolerances = (0, 0) if arg.dtype == "bool" else (expectation.rtol, expectation.atol)
        self._context.clear_results()
        self._compare(0, address, source, arg.nbytes // width, arg.dtype, *tolerances)
        count, first = self._context.read_results(2)
        if not count:
            return None
        self._driver.download(element := np.empty(width, np.uint8), address + _first_wrong(first) * width)
        return Mismatch(count, _first_wrong(first), element)

    def distrust(self) -> None:
        self._masters.distrust()

    def _compare(
        self, slot: int, got: int, expected: int, count: int, dtype: str, rtol: float = 0, atol: float = 0
    ) -> None:
        addresses = map(word, (got, expected, self._context.results + 16 * slot))
        tolerances = (np.array(each, np.float64) for each in (rtol, atol))
        form = (np.array(each, np.uint32) for each in (DTYPE_BYTES[dtype], _KINDS[dtype.rstrip("0123456789")]))
        self._context.launch_over(count, "compare", *addresses, *tolerances, *form)

    @failing_as(None)
    def _upload(self, name: str, offset: int, content: Bytes) -> None:
        self._driver.upload(self._addresses[name] + offset, content)

    @failing_as(None)
    def _download(self, name: str) -> Bytes:
        self._driver.download(copy := np.empty(self._sizes[name], np.uint8), self._addresses[name])
        return copy
