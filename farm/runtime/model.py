"""Calls a compiled model."""

import os
import platform
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from farm.records.errors import FarmError
from farm.records.kernel import DTYPE_BYTES, Arg
from farm.runtime import model_arrays
from farm.runtime.model_engines import Native, Wasm, model_support
from farm.runtime.model_manifest import MANIFEST, Port, read_model
from farm.targets.binding import require_layout, returned, shape_of
from farm.workers.arrays import as_array, dtype_of


def _sizes(port: Port) -> tuple[int, int, int]:
    """As the library has them."""
    at = port.batch_axis or 0
    outer, inner = (int(np.prod(part, dtype=object)) for part in (port.shape[:at], port.shape[at:]))
    return outer, inner * DTYPE_BYTES[port.dtype], port.batch_axis is not None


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
        if self._engine.layout != [size for port in (*self._inputs, *self._outputs) for size in _sizes(port)]:
            raise FarmError(f"{folder / MANIFEST} does not describe the library beside it; compile the model again")
        self._counted: Any = 0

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
            counted = self._engine.times(len(listed))
        (seconds, calls), self._counted = (counted - self._counted).T.tolist(), counted
        steps = [
            step
            | {"calls": int(count), "time_ms": 1e3 * spent / count, "share": spent / (sum(seconds) or 1)}
            | {"gflops": 1e-9 * step["flops"] * count / (spent or np.inf)}
            for step, spent, count in zip(listed, seconds, calls, strict=True)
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
        batch = self._batch([shape_of(each) for each in inputs])
        addresses = [
            model_arrays.address_of(self._arg(port, batch), each)
            for port, each in zip(self._inputs, inputs, strict=True)
        ]
        with model_arrays.on_their_device(inputs) as (device, stream), self._lock:
            if device != self._engine.gpu:
                raise ValueError(f'the arrays lie on GPU {device}; load the model with target="cuda:{device}"')
            args = [self._arg(port, batch) for port in self._outputs]
            outputs = [model_arrays.new_array(arg, inputs[0], device, stream) for arg in args]
            self._engine.enqueue(batch, [*addresses, *map(model_arrays.address_of, args, outputs)], stream)
        return outputs
