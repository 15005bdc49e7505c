"""A decoder's caches, which grow in place while each call is given what the last one returned."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from farm.workers.arrays import Array

_LEAST_SPARE_ROWS = 128


class Cache(NamedTuple):
    """The positions of an input and of the output that continues it along an axis."""

    input: int
    output: int
    axis: int


class _Room(np.ndarray[Any, Any]):
    """A cache with its spare rows. The rows that have been handed out never change again."""

    filled: set[int]  # their number, which the one call that may add more takes out
    address: int


def _claimed(past: Array, axis: int) -> _Room | None:
    """The room of which `past` is all that has been handed out, unless another call has continued it."""
    room = past.base
    if not isinstance(room, _Room) or (room.strides, room.dtype) != (past.strides, past.dtype):
        return None
    rows = past.shape[axis]
    if past.shape != (*room.shape[:axis], rows, *room.shape[axis + 1 :]) or past.ctypes.data != room.address:
        return None
    try:
        room.filled.remove(rows)  # in one step, since other threads and models may have the same cache
    except KeyError:
        return None
    return room


class Caches:
    """Finds the memory for each call's caches."""

    def __init__(self, caches: Sequence[Cache], most_spare_rows: int) -> None:
        self._caches, self._most_spare_rows = caches, most_spare_rows

    def rooms(self, inputs: Sequence[Array], shapes: Sequence[Sequence[int]], continues: bool) -> list[_Room]:
        """For each cache, memory with room for its output's rows. It has its input's if the call `continues` those."""
        wanted = [(inputs[cache.input], shapes[cache.output], cache.axis) for cache in self._caches]
        found = [(_claimed(past, axis) if continues else None, shape[axis], axis) for past, shape, axis in wanted]
        spare = {-1 if room is None else room.shape[axis] - rows for room, rows, axis in found}
        if len(spare) == 1 and 0 <= min(spare) <= self._most_spare_rows:
            return [room for room, _, _ in found if room is not None]
        more = min(max(_LEAST_SPARE_ROWS, *(shape[axis] for _, shape, axis in wanted)), self._most_spare_rows)
        return [_new_room(*each, more, continues) for each in wanted]


def _new_room(past: Array, shape: Sequence[int], axis: int, spare: int, continues: bool) -> _Room:
    room = _Room((*shape[:axis], shape[axis] + spare, *shape[axis + 1 :]), past.dtype)
    if continues:
        room[(slice(None),) * axis + (slice(past.shape[axis]),)] = past
    room.filled, room.address = set(), room.ctypes.data
    return room


def filled_part(room: _Room, shape: Sequence[int], axis: int) -> Array:
    """It is read-only, since later results share its memory."""
    part = np.ndarray(shape, room.dtype, room, 0, room.strides)
    part.flags.writeable = False
    room.filled.add(shape[axis])
    return part
