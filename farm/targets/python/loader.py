"""Gives an exported function with its winner's config bound."""

import contextlib
import copy
import importlib
import sys
import tempfile
from pathlib import Path
from typing import Any, cast

from farm.records.errors import FarmError
from farm.records.export import Export
from farm.records.kernel import Arg
from farm.records.measurement import CandidateError
from farm.targets import binding
from farm.targets.binding import Call
from farm.targets.cuda.libcuda import driver
from farm.targets.loader import Allocator, Loader
from farm.targets.plan import Plan, Planner
from farm.targets.python import TARGET, ArrayKind
from farm.targets.python.arrays import Arrays, arrays_of, to_host
from farm.targets.python.calling import Bound, scalar_value
from farm.targets.python.function import DESCRIPTION, Description, imported, unpacked
from farm.workers import host_cpu
from farm.workers.arrays import filled, is_tensor, shaped

Values = dict[str, Any]  # by an arg's name


def _is_for_gpus(export: Export) -> bool:
    return str(export.assumes["arch"]).startswith("sm_")


def _gpus() -> int:
    with contextlib.suppress(FarmError):
        return driver().device_count()
    return 0


def _handed_over(call: Call, arg: Arg, result: Any, values: list[Any]) -> Any:
    """In `out`, or else as a tensor for tensors and as a NumPy array for NumPy arrays."""
    if out := call.outs.get(arg.name):
        if result is not values[out.slot]:
            arrays_of(cast("ArrayKind", out.layout.kind), out.layout.gpu).assign(values[out.slot], result)
        return values[out.slot]
    if (tensor := call.tensor) and not is_tensor(result):
        return arrays_of("torch", tensor.layout.gpu).copy(arg, result)
    return to_host(result) if all(given.layout.kind == "numpy" for _, given in call.arrays) else result


class FunctionLoader(Loader):
    """Takes the inputs, as any loaded kernel does, or else all the function's own arguments. It returns the outputs."""

    def __init__(self, export: Export) -> None:
        try:
            description = Description.of(export.files)
        except (ValueError, TypeError):
            raise FarmError(f"the {DESCRIPTION} of {export.name} is damaged; export the kernel again") from None
        self._export, self._kind, self._folder = export, description.arrays, tempfile.TemporaryDirectory()
        try:
            function = imported(export.files, unpacked(export.files, Path(self._folder.name)))
        except ImportError as error:
            raise FarmError(f"{export.name} cannot run here: {error}") from None
        self._bound = Bound(function, description.config, export.args)

    def plan(self, call: Call, allocator: Allocator | None) -> Plan:
        export, passed = call.export, {arg.name for arg in self._bound.passed}
        if export is not self._export:  # the function stays the same, with all that it has compiled
            resized = copy.copy(self)
            resized._export, resized._bound = export, Bound(self._bound.function, self._bound.config, export.args)
            return resized.plan(call, allocator)
        is_whole = any(not arg.is_input and arg.name in call.inputs for arg in export.args)
        if is_whole and call.inputs.keys() != passed:
            binding.parameters(export, len(call.inputs))  # raises, since they are not the inputs either
        gpu = next((given.layout.gpu for _, given in call.arrays if given.layout.gpu is not None), None)
        for name, given in call.outs.items():
            if given.layout.gpu != gpu:
                raise ValueError(f"{name} in out= lies on {given.layout.place}, but another array on GPU {gpu}")
        on_gpu = None if self._kind == "numpy" else 0 if gpu is None and self._needs_a_gpu(call) else gpu
        arrays, planner = arrays_of(self._kind, on_gpu), Planner(call)
        planner.guard(call.outs)
        slots = {arg.name: planner.slot() for arg in self._bound.outputs}

        def run(values: list[Any], words: list[Any]) -> None:
            inputs, outs = ({name: values[each.slot] for name, each in its.items()} for its in (call.inputs, call.outs))
            with self._on(arrays.gpu):
                results = self._results(inputs, outs, arrays, is_whole)
                for arg in self._bound.outputs:
                    values[slots[arg.name]] = _handed_over(call, arg, results[arg.name], values)

        planner.steps.append(run)
        return planner.plan(slots)

    def _results(self, inputs: Values, outs: Values, arrays: Arrays, is_whole: bool) -> Values:
        bound, values = self._bound, {}
        for arg in bound.passed:
            value, out = inputs.get(arg.name, arg.value), outs.get(arg.name)
            if out is None:
                values[arg.name] = self._value(arg, value, arrays, is_whole)
            elif arrays.owns(out) and arrays.is_plain(out):
                if arg.is_input:
                    arrays.assign(out, value)
                values[arg.name] = self._value(arg, out, arrays, is_whole=True)
            else:
                values[arg.name] = arrays.copy(arg, value) if arg.is_input else self._value(arg, None, arrays, False)
        outcome = bound.function(*values.values(), **bound.config)
        try:
            results = bound.results(outcome, values)
        except CandidateError as error:
            raise FarmError(f"{self._export.name}: {error}") from None
        for arg, array in results.items():
            if arg in bound.passed:
                arrays.assign(values[arg.name], array)
            elif arrays.owns(array) and tuple(array.shape) == arg.shape:
                values[arg.name] = array
            else:
                values[arg.name] = arrays.copy(arg, array)
        return values

    def _needs_a_gpu(self, call: Call) -> bool:
        return _is_for_gpus(self._export)

    def _on(self, gpu: int | None) -> contextlib.AbstractContextManager[Any]:
        if gpu is None:
            return contextlib.nullcontext()
        if not (sys.modules["torch"].cuda.is_available() if self._kind == "torch" else _gpus()):
            raise FarmError(f"{self._export.name} was tuned for {self._export.device}, and can use no GPU here")
        if self._kind == "cuda":
            return driver().visiting(gpu)
        cuda = sys.modules[self._kind].cuda
        return (cuda.device if self._kind == "torch" else cuda.Device)(gpu)  # type: ignore[no-any-return]

    def _value(self, arg: Arg, value: Any, arrays: Arrays, is_whole: bool) -> Any:
        if not arg.is_buffer:
            return scalar_value(arg, value)
        if value is None:
            return arrays.new(arg) if arg.fill is None else arrays.copy(arg, shaped(arg, filled(arg)))
        if arg.role == "in":
            return arrays.contiguous(arg, value)
        if arrays.owns(value) and arrays.is_plain(value) and (is_whole or arrays.gpu is not None):
            if arg.fill is not None and not arg.is_input:
                arrays.assign(value, shaped(arg, filled(arg)))
            return value
        if is_whole:
            place = "the host" if arrays.gpu is None else "the GPU"
            raise TypeError(f"{arg.name} is written, so it must be a contiguous, aligned {self._kind} array on {place}")
        return arrays.copy(arg, value)

    @staticmethod
    def parameters(export: Export, count: int) -> list[Arg]:
        own = (list(export.args), [arg for arg in export.args if arg.role != "out"])
        return next((passed for passed in own if len(passed) == count), None) or binding.parameters(export, count)

    @staticmethod
    def device_names(gpu: int | None) -> list[str]:
        gpus = [driver().device_name(gpu or 0)] if _gpus() else []
        return [host_cpu.describe().name, *gpus] if gpu is None else gpus

    @staticmethod
    def can_run(export: Export, gpu: int | None) -> bool:
        return not _is_for_gpus(export) or bool(_gpus())

    @staticmethod
    def emulator_for(export: Export) -> "type[Loader] | None":
        return None if _gpus() else _EmulatedLoader


class _EmulatedLoader(FunctionLoader):
    def __init__(self, export: Export) -> None:
        importlib.import_module(str(TARGET.emulator_module)).activate(export.assumes["arch"])
        super().__init__(export)

    def _needs_a_gpu(self, call: Call) -> bool:
        return call.tensor is None  # the emulator takes the host's tensors as they are


LOADER = FunctionLoader
