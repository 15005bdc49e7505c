"""Calls a compiled model."""

import contextlib
import os
import platform
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from farm.records.errors import FarmError
from farm.records.kernel import Arg
from farm.runtime import model_arrays
from farm.runtime.model_caches import Cache, Caches, filled_part
from farm.runtime.model_engines import SHAPED_WORDS, Native, Wasm, model_support
from farm.runtime.model_manifest import MANIFEST, Port, read_model
from farm.targets import HOST
from farm.targets.binding import require_layout, returned, shape_of
from farm.workers.arrays import Array, as_array, dtype_of

_OPEN: "weakref.WeakSet[CompiledModel]" = weakref.WeakSet()


def _renew_locks() -> None:
    """The thread that held one at a fork is not there to release it."""
    for model in _OPEN:
        model._lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_locks)


class CompiledModel:
    """A compiled model as a function. The inputs go in order or by name, and `target` says where it runs."""

    def __init__(self, folder: Path, target: str | None = None) -> None:
        self._manifest = manifest = read_model(folder)
        self._inputs: list[Port] = manifest["inputs"]
        self._outputs: list[Port] = manifest["outputs"]
        self._lock = threading.Lock()
        _OPEN.add(self)
        names = list(manifest["targets"])
        target = target.strip().lower() if target else names[0] if len(names) == 1 else None
        separate = [name for name in names if (its := model_support(name)) and its.is_separate_module]
        kind = Wasm if target in separate else Native
        if kind is Native and names == separate:
            raise FarmError(f"{folder}: the model was not compiled for the target {target}")
        machines = {its["arch"].partition(" ")[0] for name, its in manifest["targets"].items() if name.startswith("c:")}
        if kind is Native and machines - {platform.machine()}:
            raise FarmError(f"{folder}: the model was compiled for {min(machines)}, and this is {platform.machine()}")
        self._engine = kind(folder, manifest["name"], target)
        self.target = self._engine.target
        if self._engine.layout != [size for port in (*self._inputs, *self._outputs) for size in port.layout]:
            raise FarmError(f"{folder / MANIFEST} does not describe the library beside it; compile the model again")
        self._counted: Any = 0
        self._is_shaped = bool(manifest.get("dims"))
        in_place = kind is Native and self.target.partition(":")[0] == HOST.name
        self._caches = [Cache(**each) for each in manifest.get("caches", ()) if in_place]
        self._rooms = Caches(self._caches, manifest.get("spare_rows", 0))
        self._switch: int | None = manifest.get("switch")
        self._dtypes = [dtype_of(port.dtype) for port in (*self._inputs, *self._outputs)]

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        rest = [port.name for port in self._inputs[len(inputs) :]]
        if len(inputs) > len(self._inputs) or named.keys() != set(rest):
            names = ", ".join(port.name for port in self._inputs)
            given = ", ".join([f"{len(inputs)} in order", *named])
            raise TypeError(f"the model takes {len(self._inputs)} inputs ({names}), but was given {given}")
        return returned(self.run([*inputs, *(named[name] for name in rest)]))

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """Always gives a list of the outputs."""
        if any(map(model_arrays.on_gpu, inputs)):
            return self._enqueue(inputs)
        if self._is_shaped:
            arrays = [np.asarray(as_array(each)) for each in inputs]
            if self._caches:
                with contextlib.suppress(FarmError):  # as where a sample would overwrite rows of its cache
                    return self._run_shaped(arrays, self._caches)
            return self._run_shaped(arrays, [])
        arrays = [np.asarray(as_array(each), order="C") for each in inputs]
        batch = self._batch([array.shape for array in arrays])
        for port, array in zip(self._inputs, arrays, strict=True):
            if array.dtype != dtype_of(port.dtype) or array.shape != port.shape_at(batch):
                require_layout(self._arg(port, batch), str(array.dtype), array.shape)
        outputs = [np.empty(port.shape_at(batch), dtype_of(port.dtype)) for port in self._outputs]
        with self._lock:
            self._engine.call(batch, arrays, outputs)
        return outputs

    def wait(self) -> None:
        """For all calls on device arrays so far, also in CUDA graphs. Raises if one met an index out of range."""
        if isinstance(self._engine, Native):
            with self._lock:
                self._engine.wait()

    def profile(self) -> dict[str, Any]:
        """The mean time of each step that has run since the last call of this."""
        if not self._manifest["profile"] or not isinstance(self._engine, Native):
            raise FarmError("only a model that was compiled with --profile has one, and not on wasm")
        target = self._manifest["targets"][self.target.removesuffix("-check")]
        listed = [*target["steps"], *target.get("direct_steps", ())]
        with self._lock:
            counted = self._engine.times((2 + self._is_shaped) * len(listed))
        new, self._counted = (counted - self._counted).tolist(), counted
        seconds, calls = new[: 2 * len(listed) : 2], new[1 : 2 * len(listed) : 2]
        flops = new[2 * len(listed) :] or [step["flops"] * count for step, count in zip(listed, calls, strict=True)]
        steps = [
            step
            | {"calls": int(count), "time_ms": 1e3 * spent / count, "share": spent / (sum(seconds) or 1)}
            | {"flops": round(work / count), "gflops": 1e-9 * work / (spent or np.inf)}
            for step, spent, count, work in zip(listed, seconds, calls, flops, strict=True)
            if count
        ]
        peak = target["arena_bytes"] + target["weights_bytes"]
        return {
            "target": self.target,
            "time_ms": sum(each["time_ms"] for each in steps),
            "peak_bytes": peak,
            "steps": steps,
        }

    def close(self) -> None:
        with self._lock:
            self._engine.close()

    def _table(self, shapes: Sequence[Sequence[int]], read: Mapping[int, Array]) -> tuple[Array, list[tuple[int, ...]]]:
        """The list of tensors that the library takes, without their addresses, and the outputs' shapes."""
        rows = [[0, len(shape), *shape, *[0] * SHAPED_WORDS][:SHAPED_WORDS] for shape in shapes]
        table = np.zeros((len(self._dtypes), SHAPED_WORDS), np.int64)
        table[: len(self._inputs)] = rows
        self._engine.fill_shapes(table, read)
        return table, [tuple(row[2 : 2 + row[1]]) for row in table[len(rows) :].tolist()]

    def _run_shaped(self, arrays: list[Array], caches: Sequence[Cache]) -> list[Any]:
        for port, array, dtype in zip(self._inputs, arrays, self._dtypes[: len(self._inputs)], strict=True):
            if array.dtype != dtype:
                require_layout(Arg(port.name, port.dtype, shape=array.shape), str(array.dtype), array.shape)
        switch = {} if self._switch is None else {self._switch: arrays[self._switch]}
        (table, shapes), count = self._table([array.shape for array in arrays], switch), len(arrays)
        placed: dict[int, Array] = {}
        rooms = self._rooms.rooms(arrays, shapes, all(map(np.all, switch.values()))) if caches else []
        for cache, room in zip(caches, rooms, strict=True):
            placed[cache.input] = placed[count + cache.output] = room
            table[count + cache.output, 2 + cache.axis] = room.shape[cache.axis]
        inputs = [placed[at] if at in placed else np.asarray(each, order="C") for at, each in enumerate(arrays)]
        outputs = [
            placed[at] if at in placed else np.empty(its, self._dtypes[at]) for at, its in enumerate(shapes, count)
        ]
        table[:, 0] = [getattr(each, "address", 0) or each.ctypes.data for each in (*inputs, *outputs)]
        with self._lock:
            self._engine.call_shaped(table, inputs, outputs)
        for cache, room in zip(caches, rooms, strict=True):
            outputs[cache.output] = filled_part(room, shapes[cache.output], cache.axis)
        return outputs

    @staticmethod
    def _arg(port: Port, batch: int) -> Arg:
        return Arg(port.name, port.dtype, shape=port.shape_at(batch))

    def _batch(self, shapes: Sequence[Sequence[int]]) -> int:
        for port, shape in zip(self._inputs, shapes, strict=True):
            if len(shape) != len(port.shape):
                raise ValueError(f"{port.name} must have the shape ({', '.join(port.sizes)}), not {tuple(shape)}")
            if port.batch_axis is not None:
                return shape[port.batch_axis]
        return 1

    def _enqueue(self, inputs: Sequence[Any]) -> list[Any]:
        is_able = (support := model_support(self.target)) and support.takes_device_arrays
        if not isinstance(self._engine, Native) or not is_able or not all(map(model_arrays.on_gpu, inputs)):
            raise TypeError(f"the model runs on {self.target}; only on cuda may its inputs be on the GPU, and then all")
        ports, shapes = (*self._inputs, *self._outputs), [tuple(shape_of(each)) for each in inputs]
        if self._switch is not None:
            raise TypeError(f"the model takes its branch from {ports[self._switch].name}, so pass it NumPy arrays")
        if self._is_shaped:
            table, more = self._table(shapes, {})
            args = [Arg(port.name, port.dtype, shape=shape) for port, shape in zip(ports, shapes + more, strict=True)]
        else:
            batch = self._batch(shapes)
            args = [self._arg(port, batch) for port in ports]
        addresses = list(map(model_arrays.address_of, args, inputs))
        with model_arrays.on_their_device(inputs) as (device, stream), self._lock:
            if device != self._engine.gpu:
                raise ValueError(f'the arrays lie on GPU {device}; load the model with target="cuda:{device}"')
            outputs = [model_arrays.new_array(arg, inputs[0], device, stream) for arg in args[len(inputs) :]]
            addresses += map(model_arrays.address_of, args[len(inputs) :], outputs)
            if self._is_shaped:
                table[:, 0] = addresses
                self._engine.enqueue_shaped(table, stream)
            else:
                self._engine.enqueue(batch, addresses, stream)
        return outputs
