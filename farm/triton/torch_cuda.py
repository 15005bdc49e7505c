"""Makes torch show one CUDA device, whose memory is the CPU's. Nothing else in the project patches torch.

Every tensor is really a CPU tensor. Each storage is remembered to be on the device or on the host, as it would be with
a GPU, and Python is told so; compiled code sees the CPU. docs/check.md has the limits.
"""

import contextlib
import functools
import os
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils._device
import torch.utils.checkpoint
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from farm.records.device import Device
from ptxopt.emulator.architectures import ARCHITECTURES

DEVICE = torch.device("cuda", 0)

_LEAST_MS = 0.002  # between two events: torch's own operations are not timed, and scripts divide by times
_EMPTY = frozenset(("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"))
_LOCATED: dict[Any, Any] = {
    torch.Tensor.device.__get__: DEVICE,
    torch.Tensor.is_cuda.__get__: True,  # type: ignore[attr-defined]
    torch.Tensor.is_cpu.__get__: False,  # type: ignore[attr-defined]
    torch.Tensor.get_device: 0,
}


class Gpu:
    """The device's state. A check sets the two observers."""

    def __init__(self, device: Device) -> None:
        self.device, self.clock_ms = device, 0.0
        self.capability: tuple[int, int] = divmod(device.limits["capability"], 10)
        self.on_empty: Callable[[torch.Tensor], None] = lambda tensor: None
        self.on_operation: Callable[[str, list[torch.Tensor]], None] = lambda name, tensors: None


# By a storage's Python object, which lives as long as the storage.
_on_device: weakref.WeakKeyDictionary[torch.UntypedStorage, bool] = weakref.WeakKeyDictionary()
_exposed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def exposed_storages() -> list[torch.UntypedStorage]:
    """Those whose address has been asked for, so that a kernel may be given it as a number."""
    return list(_exposed)


def suspended() -> contextlib.AbstractContextManager[Any]:
    """Within it, this thread sees tensors as they are."""
    return torch._C.DisableTorchFunction()


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    try:
        return tensor.untyped_storage() if tensor.is_cpu else None
    except RuntimeError:  # a sparse tensor, or a wrapper
        return None


def _tensors(*values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple | list) and value and not isinstance(value[0], int | float):
            yield from _tensors(*value)


def _type_of(device: Any) -> str | None:
    if isinstance(device, int) and not isinstance(device, bool):
        return "cuda"
    return device.partition(":")[0] if isinstance(device, str) else getattr(device, "type", None)


class _Mode(TorchFunctionMode):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self._gpu = gpu
        self._is_used = False  # from then on, what autograd makes in compiled code is taken to be on the device

    def _is_on_device(self, tensor: torch.Tensor) -> bool:
        return (storage := storage_of(tensor)) is not None and _on_device.get(storage, self._is_used)

    def place(self, result: Any, is_on_device: bool) -> Any:
        self._is_used |= is_on_device
        for tensor in _tensors(result):
            if (storage := storage_of(tensor)) is not None:
                _on_device.setdefault(storage, is_on_device)
        return result

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name in ("__get__", "get_device"):
            is_located = function in _LOCATED and self._is_on_device(args[0])
            result = _LOCATED[function] if is_located else function(*args, **kwargs)
            return self.place(result, self._is_on_device(args[0])) if isinstance(result, torch.Tensor) else result
        if name == "data_ptr" and (storage := storage_of(args[0])) is not None:
            _exposed.add(storage)
        if name in ("record_stream", "pin_memory", "is_pinned"):
            return {"record_stream": None, "pin_memory": args[0], "is_pinned": True}[name]
        if name == "_parse_to":
            return function(*args, **kwargs)
        inputs = list(_tensors(*args, *kwargs.values()))
        self._gpu.on_operation(name, inputs)
        if name in ("to", "cuda", "cpu") and function is getattr(torch.Tensor, name):
            return self._moved(name, *args, **kwargs)
        device = kwargs.get("device")
        if device is None and function in torch.utils._device._device_constructors():
            device = torch.utils._device.CURRENT_DEVICE
        kwargs |= {"device": "cpu"} if _type_of(device) == "cuda" else {}
        kwargs |= {"pin_memory": False} if "pin_memory" in kwargs else {}
        is_on_device = any(map(self._is_on_device, inputs)) if device is None else _type_of(device) == "cuda"
        result = function(*args, **kwargs)
        if name in ("as_tensor", "asarray") and is_on_device and not any(map(self._is_on_device, inputs)):
            result = result.clone()  # it may share the memory of an array
        if name in _EMPTY and isinstance(result, torch.Tensor) and storage_of(result) is not None:
            self._gpu.on_empty(result)
        return self.place(result, is_on_device)

    def _moved(self, name: str, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Between the host and the device, it is copied."""
        was = self._is_on_device(tensor)
        if name != "to":
            args, kwargs = (name,), {"memory_format": kwargs.get("memory_format", torch.preserve_format)}
        if args and isinstance(args[0], torch.Tensor):
            args = (DEVICE if self._is_on_device(args[0]) else args[0].device, args[0].dtype, *args[1:])
        is_copy = kwargs.pop("copy", False) or (len(args) > 2 and args[-2:] in ((False, True), (True, True)))
        args = args[:-1] if len(args) > 2 and all(isinstance(each, bool) for each in args[-2:]) else args
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        will = was if device is None else device.type == "cuda"
        options: dict[str, Any] = {"memory_format": layout} if layout else {}
        result = tensor.to("cpu" if will else device, dtype, copy=is_copy or will != was, **options)
        return self.place(result, will)  # type: ignore[no-any-return]

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For Python that torch or a new thread calls, where the mode is off."""

        @functools.wraps(function)
        def within(*args: Any, **kwargs: Any) -> Any:
            with contextlib.nullcontext() if self in _get_current_function_mode_stack() else self:  # type: ignore[no-untyped-call]
                return function(*args, **kwargs)

        return within


def _ignored(*args: Any, **kwargs: Any) -> None:
    pass


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


class _Scope(contextlib.ContextDecorator):
    """Selects the only device, or a stream."""

    __init__ = __enter__ = __exit__ = _ignored


def _queries(gpu: Gpu) -> dict[str, Any]:
    """The attributes of `torch.cuda`. A launch has ended when it returns, so streams and events order nothing."""
    known, limits, (major, minor) = ARCHITECTURES[gpu.device.arch], gpu.device.limits, gpu.capability

    class Event:
        __init__ = synchronize = wait = _ignored
        query, clock_ms = _constant(True), 0.0

        def record(self, stream: Any = None) -> None:
            self.clock_ms = gpu.clock_ms

        def elapsed_time(self, end: "Event") -> float:
            return max(end.clock_ms - self.clock_ms, _LEAST_MS)

    class Stream(_Scope):
        synchronize = wait_event = wait_stream = _ignored
        is_capturing = _constant(False)
        query, device, device_index, cuda_stream, priority = _constant(True), DEVICE, 0, 0, 0

        def record_event(self, event: Event | None = None) -> Event:
            (event := event or Event()).record()
            return event

    properties = types.SimpleNamespace(
        name=f"NVIDIA {gpu.device.name}",
        major=major,
        minor=minor,
        total_memory=gpu.device.memory_bytes,
        multi_processor_count=known.multiprocessors,
        max_threads_per_multi_processor=32 * known.warps,
        max_threads_per_block=limits["max_threads"],
        regs_per_multiprocessor=65536,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=limits["shared_bytes"],
        shared_memory_per_multiprocessor=limits["shared_bytes"] + 1024,
        L2_cache_size=limits["l2_bytes"],
        warp_size=32,
        is_integrated=0,
        is_multi_gpu_board=0,
        gcnArchName=gpu.device.arch,
    )
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": properties,
        "get_device_name": properties.name,
        "get_device_capability": gpu.capability,
        "get_arch_list": [gpu.device.arch],
        "is_bf16_supported": major >= 8,
        "is_tf32_supported": major >= 8,
        "is_current_stream_capturing": False,
        "memory_summary": "",
        "mem_get_info": (gpu.device.memory_bytes,) * 2,
        **dict.fromkeys(("current_stream", "default_stream"), Stream()),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"), 0),
    }
    ignored = "init synchronize set_device set_stream empty_cache ipc_collect reset_peak_memory_stats"
    ignored += " reset_max_memory_allocated reset_accumulated_memory_stats _sleep"
    generator = torch.default_generator  # the device draws from the CPU's
    return {
        **{name: _constant(value) for name, value in answers.items()},
        **{name: _constant(None) for name in ignored.split()},  # Dynamo needs a function of its own for each
        **dict.fromkeys(("device", "device_of", "stream", "StreamContext", "_DeviceGuard"), _Scope),
        **{name: lambda seed: generator.manual_seed(int(seed)) for name in ("manual_seed", "manual_seed_all")},
        **{name: lambda: generator.seed() for name in ("seed", "seed_all")},
        **dict.fromkeys(("Stream", "ExternalStream"), Stream),
        "Event": Event,
        "default_generators": (generator,),
        "initial_seed": generator.initial_seed,
        "get_rng_state": lambda device=None: generator.get_state(),
        "get_rng_state_all": lambda: [generator.get_state()],
        "set_rng_state": lambda state, device=None: generator.set_state(state),
        "set_rng_state_all": lambda states: generator.set_state(states[0]),
    }


def _for_the_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """For one that takes the name of a kind of device."""

    def named(value: Any) -> Any:
        return {"cuda": "cpu", "CUDA": "CPU"}.get(value, value) if isinstance(value, str) else value

    @functools.wraps(function)
    def renamed(*args: Any, **kwargs: Any) -> Any:
        return function(*map(named, args), **{key: named(value) for key, value in kwargs.items()})

    return renamed


def _patch_autocast() -> None:
    """The CPU's stands in for the device's, whose dtype is float16 by default."""
    torch.set_autocast_dtype("cpu", torch.float16)
    torch.autocast.__init__ = _for_the_cpu(torch.autocast.__init__)  # type: ignore[method-assign]
    is_enabled = _for_the_cpu(torch.is_autocast_enabled)
    torch.is_autocast_enabled = lambda device_type="cuda": is_enabled(device_type)
    torch.get_autocast_dtype = _for_the_cpu(torch.get_autocast_dtype)
    torch.get_autocast_gpu_dtype = lambda: torch.get_autocast_dtype("cpu")


def _patch_generator() -> None:
    real = torch.Generator

    class Meta(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real)

        def __call__(cls, device: Any = "cpu") -> torch.Generator:
            return real("cpu" if _type_of(device) == "cuda" else device)

    torch.Generator = Meta("Generator", (real,), {})  # type: ignore[misc]


def _patch_others() -> None:
    vars(torch.cuda.nvtx).update({name: _constant(0) for name in ("range_push", "range_pop", "mark")})
    vars(torch.cuda.profiler).update(start=_constant(None), stop=_constant(None))
    vars(torch._C).update(_cuda_getCurrentRawStream=_constant(0))
    answers = {"current_accelerator": torch.device("cuda"), "is_available": True, "device_count": 1}
    answers |= {"current_device_index": 0, "current_stream": torch.cuda.current_stream()}
    answers |= dict.fromkeys(("synchronize", "empty_cache", "set_device_index", "set_stream"))
    vars(torch.accelerator).update({name: _constant(value) for name, value in answers.items()}, device_index=_Scope)
    # A checkpoint compares devices that it saw within an operation, where the mode is off, with those seen outside.
    checks = torch.utils.checkpoint._allowed_determinism_checks_to_fns
    checks["default"] = lambda tensor: {"shape": tensor.shape, "dtype": tensor.dtype}
    torch.serialization.register_package(0, _constant(None), _restored)


def _restored(storage: Any, location: str) -> Any:
    """For `torch.load`."""
    _on_device[storage] = _type_of(location) == "cuda"
    return storage if _type_of(location) in ("cpu", "cuda") else None


def install(gpu: Gpu) -> None:
    """For good, in this thread and those that are started later. A real GPU is hidden from torch."""
    mode = _Mode(gpu)
    vars(torch.cuda).update(queries := _queries(gpu))
    vars(torch.cuda.memory).update({name: queries[name] for name in queries.keys() & vars(torch.cuda.memory).keys()})
    _patch_others()
    torch.version.cuda = torch.version.cuda or "12.8"  # libraries tell NVIDIA's GPUs from others by it
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # `torch.compile` would generate code for the device that it is shown
    _patch_autocast()
    _patch_generator()
    from_numpy, start, register = torch.from_numpy, threading.Thread.start, _for_the_cpu(torch.library.Library.impl)

    def start_within(thread: threading.Thread) -> None:
        thread.run = mode.around(thread.run)  # type: ignore[method-assign]
        start(thread)

    def register_within(library: Any, op_name: Any, fn: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = "CUDA" in (*args, *kwargs.values(), library.dispatch_key)
        module = getattr(fn, "__module__", None) or "torch"
        if library.ns == "aten" or (module.partition(".")[0] == "torch" and not module.endswith(".custom_ops")):
            return register.__wrapped__(library, op_name, fn, *args, **kwargs)  # type: ignore[attr-defined]
        if is_ours and not (args[:1] and args[0]) and "dispatch_key" not in kwargs:
            args = ("CPU", *args[1:])
        return register(library, op_name, mode.around(fn), *args, **kwargs)

    def on_the_host(array: Any) -> Any:
        tensor = from_numpy(array)
        with suspended():
            return mode.place(tensor, False)

    torch.from_numpy = on_the_host  # type: ignore[assignment]
    threading.Thread.start = start_within  # type: ignore[method-assign, assignment]
    torch.library.Library.impl = register_within  # type: ignore[method-assign, assignment]
    torch.autograd._engine_run_backward = mode.around(torch.autograd._engine_run_backward)  # type: ignore[attr-defined]
    mode.__enter__()  # type: ignore[no-untyped-call]
