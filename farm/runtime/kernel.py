"""An exported kernel as a function. It checks each set of layouts once, and keeps a plan for it."""

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from farm.records.candidate import Shape
from farm.records.export import Export
from farm.runtime.dispatch import Dispatch
from farm.runtime.readers import READERS, layout_of, read
from farm.targets import binding
from farm.targets.loader import Allocator, Loader
from farm.targets.plan import Plan
from farm.text.options import parse_shape

MOST_PLANS = 4096

_modules = sys.modules


def loaded_kernel(dispatch: Dispatch, allocator: Allocator | None = None) -> Callable[..., Any]:
    """A plain function with the attribute `torch_op`, since Python calls one faster than it does an object."""

    def kernel(*inputs: Any, out: Any = None, shape: Shape | str | None = None) -> Any:
        """Takes the inputs in order, and returns the one output or a tuple of them. Threads may call it at once.

        `out` has an array, or None, for each output. `shape` settles it where the inputs fit several.
        """
        if "torch._dynamo" in _modules and _modules["torch"].compiler.is_dynamo_compiling():
            # Traced code would free an array as soon as it had taken the address.
            return _modules["torch"].compiler.disable(kernel)(*inputs, out=out, shape=shape)
        key: tuple[Any, ...]
        if out is None:
            key, values = (), [*inputs]
        else:
            key, values = (len(inputs),), [*inputs, *out] if isinstance(out, (tuple, list)) else [*inputs, out]
        if shape is not None:
            key += (repr(shape),)
        words = []
        for value in values:
            layout, word = READERS.get(type(value), read)(value)
            key += layout
            words.append(word)
        own, steps, result = known.get(key) or plans.add(key, values, len(inputs), out is not None, shape)
        values += own
        words += own
        for step in steps:
            step(values, words)
        return result(values)

    def torch_op(name: str, *, shape: Shape | str | None = None) -> Any:
        """Registers the kernel as the custom operator `namespace::name`, and returns that."""
        from farm.runtime.torch_op import register

        return register(name, kernel, dispatch, parse_shape(shape) or {})

    plans = _Plans(kernel, dispatch, allocator)
    known = plans.known
    vars(kernel).update(torch_op=torch_op)
    return kernel


class _Plans:
    """A kernel's plans, of which the oldest gives way to a new one, and its loaded binaries."""

    def __init__(self, kernel: Callable[..., Any], dispatch: Dispatch, allocator: Allocator | None) -> None:
        self._kernel, self._dispatch, self._allocator, self._lock = kernel, dispatch, allocator, threading.RLock()
        self.known: dict[tuple[Any, ...], Plan] = {}
        self._loaders: dict[int, tuple[Export, Loader]] = {}  # by the id of an export's files
        if not dispatch.exports[1:]:
            self._loader(dispatch.exports[0])  # one that cannot run here says so at once

    def add(self, key: tuple[Any, ...], values: Sequence[Any], count: int, has_out: bool, shape: Any) -> Plan:
        dispatch, layouts = self._dispatch, list(map(layout_of, values))
        inputs, outs = layouts[:count], layouts[count:] if has_out else None
        passed = dispatch.loader.parameters(dispatch.exports[0], count)
        unclear = [(at, arg) for at, arg in enumerate(passed) if binding.needs_converting(arg, inputs[at])]

        def convert_and_call(values: list[Any]) -> Any:
            for at, arg in unclear:
                values[at] = binding.converted(arg, values[at])
            return self._kernel(*values[:count], out=values[count:] if has_out else None, shape=shape)

        if unclear:
            return [], [], convert_and_call
        with self._lock:
            gpu = next((layout.gpu for layout in layouts if layout.gpu is not None), None)
            export = dispatch.choose(inputs, parse_shape(shape) or {}, gpu)
            call = binding.bind(export, dispatch.loader.parameters(export, count), inputs, outs)
            plan = self._loader(export).plan(call, self._allocator)
            if len(self.known) >= MOST_PLANS:
                del self.known[next(iter(self.known))]
            self.known[key] = plan
        return plan

    def _loader(self, export: Export) -> Loader:
        """Exports that share their `files`, as one binary at several shapes does, share a loader."""
        if id(export.files) not in self._loaders:
            self._loaders[id(export.files)] = export, self._dispatch.loader(export)
        return self._loaders[id(export.files)][1]
