"""Runs one launch under watch, for the faults that the emulator cannot see in a single access."""

from collections.abc import Sequence

import numpy as np

from farm.triton import coverage
from farm.triton.launch import EmulatedLaunch, LaunchFaultError, Region
from farm.triton.uninitialised import unset_bytes
from farm.workers.arrays import Array, Bytes
from ptxopt.emulator.memory import Watch

_FILLS = (0x00, 0xFF, 0x7B, 0xFB)  # zero, a NaN, and a huge number of each sign


def unset_in(region: Region) -> Array:
    unset = np.zeros(region.content.size, bool)
    for dtype in {view.dtype for view in region.views.values()}:
        unset |= unset_bytes(region.content, dtype)
    return unset


def watch_of(region: Region) -> Watch:
    assert region.watch
    return region.watch


def inspect(launch: EmulatedLaunch, harmless: set[tuple[str, int]]) -> list[coverage.Remainder]:
    """Raises as `launch.run` does. `harmless` has, and gains, the doubtful reads of this launch that were tested."""
    for region in launch.regions:
        region.watch = watch = Watch(region.content.size)
        watch.flags[unset_in(region)] = Watch.UNSET
        if (outside := coverage.outside_views(region)) is not None:
            watch.flags[outside] |= Watch.FOREIGN
    before, sizes = launch.snapshot(), coverage.Sizes(launch)
    launch.run()
    for region in launch.regions:
        watch = watch_of(region)
        if (line := watch.line_of("foreign store")) and (past := coverage.overrun(region, Watch.STORED, sizes)):
            raise launch.fault("bounds", f"it writes out of bounds, past {past}; is a mask missing?", line)
    for region in launch.regions:
        watch = watch_of(region)
        if (line := watch.line_of("foreign load")) and (region.name, line) not in harmless:
            past = coverage.overrun(region, Watch.LOADED, sizes)
            if past and (output := _dependent(launch, before, region, Watch.FOREIGN)):
                reason = f"it reads out of bounds, past {past}, and {output} depends on that; is a mask missing?"
                raise launch.fault("bounds", reason, line)
            harmless.add((region.name, line))
        if (line := watch.line_of("unset load")) and (region.name, -line) not in harmless:
            if output := _dependent(launch, before, region, Watch.UNSET):
                first = int(np.argmax(watch.having(Watch.UNSET) & watch.having(Watch.LOADED)))
                reason = (
                    f"it reads uninitialised memory, at byte {first} of {region.name}, and {output} depends on that"
                )
                raise launch.fault("uninitialised", reason, line)
            harmless.add((region.name, -line))
    return coverage.remainders(launch, sizes)


def _dependent(launch: EmulatedLaunch, before: Sequence[Bytes], region: Region, flag: int) -> str | None:
    """What changes with the bytes of a region that have this flag. The launch's own results are left in place."""
    after, watches, varied = launch.snapshot(), [each.watch for each in launch.regions], watch_of(region).having(flag)
    try:
        for each in launch.regions:
            each.watch = None
        for fill in _FILLS:
            launch.restore(before)
            region.content[varied] = fill
            launch.run()
            for each, usual, start in zip(launch.regions, after, before, strict=True):
                differs = each.content != usual
                if each is region:  # what is left alone, or stored back as it was loaded, is no result
                    differs &= ~(varied & (each.content == fill) & (usual == start))
                if differs.any():
                    return each.name
    except LaunchFaultError:
        return "an address"
    finally:
        launch.restore(after)
        for each, watch in zip(launch.regions, watches, strict=True):
            each.watch = watch
    return None
