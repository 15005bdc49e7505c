"""Calls a WebAssembly kernel on wasmtime, pinned to a core, with the machine's builds paused while it is timed."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from farm.records.device import Device
from farm.records.job import Build
from farm.records.kernel import Workload
from farm.records.measurement import CandidateError
from farm.targets.c import runner as c_runner
from farm.targets.wasm.instance import Instance, api, engine, passed
from farm.workers import host_cpu
from farm.workers.arrays import Bytes, filled, scalar
from farm.workers.buffers import GUARD_BYTES
from farm.workers.runner import HostCheckedRunner, Loaded
from farm.workers.sandbox import child


def _timer(instance: Instance, name: str, types: list[str]) -> Any:
    wasmtime, entry = api(), instance.exports[name]
    signature = entry.type(instance.store)
    if (taken := [str(each) for each in signature.params]) != types:
        raise CandidateError(
            "launch_error", f"{name} takes ({', '.join(taken)}), but the args are ({', '.join(types)})"
        )
    text = Path(__file__).with_name("timer.wat").read_text().replace("TYPES", " ".join(types))
    text = text.replace("RESULTS", " ".join(map(str, signature.results)))
    text = text.replace("ARGUMENTS", " ".join(f"(local.get {at + 1})" for at in range(len(types))))
    # Only the loop is linked to WASI, for its clock.
    instance.store.set_wasi(wasmtime.WasiConfig())
    (linker := wasmtime.Linker(engine())).define_wasi()
    linker.define(instance.store, "kernel", "entry", entry)
    return linker.instantiate(instance.store, wasmtime.Module(engine(), text)).exports(instance.store)["time_batch"]


class _Module(Loaded):
    def __init__(self, runner: "WasmRunner", build: Build) -> None:
        (launch,) = build.launches
        self._runner, self.instance = runner, Instance(build.files[launch.module])
        self._places: dict[str, tuple[int, int]] = {}
        arguments = []
        for arg in build.args:
            if arg.is_buffer:
                size = runner.sizes[arg.name] + 2 * GUARD_BYTES
                self._places[arg.name] = (start := self.instance.allocate(size), size)
            arguments.append(passed(np.array(start + GUARD_BYTES, np.uint32) if arg.is_buffer else scalar(arg)))
        self._restored = runner.restored | {arg.name: filled(arg) for arg in build.workspaces if arg.fill is not None}
        self._values = [value for _, value in arguments]
        self._timer = _timer(self.instance, launch.function, [kind for kind, _ in arguments])

    def buffer(self, name: str) -> Bytes:
        return self.instance.view(*self._places[name])

    def _batch_ns(self, calls: int) -> int:
        return max(1, int(self.instance.call(self._timer, calls, *self._values)))

    def call(self) -> float:
        self._runner.move_to(self)
        return self._batch_ns(1) / 1e6

    def time(self, calls: int) -> float:
        runner, total_ns = self._runner, 0
        runner.move_to(self)
        if not self._restored:
            return self._batch_ns(calls) / calls / 1e6
        for _ in range(calls):
            for name, content in self._restored.items():
                runner.write(name, GUARD_BYTES, content)
            total_ns += self._batch_ns(1)
        return total_ns / calls / 1e6


class WasmRunner(HostCheckedRunner):
    """A module can reach only its own memory, so the buffers move to whichever module is called."""

    RUNS_ON_THIS_THREAD: ClassVar[bool] = True

    @staticmethod
    def devices(arch: str | None) -> list[Device]:
        api()
        host = host_cpu.describe()
        # Cranelift does not use the 16 more registers of AVX-512.
        registers = 16 if host.arch.startswith("x86") else host.limits["vector_registers"]
        return [
            dataclasses.replace(
                host,
                kind="wasm",
                name=f"wasmtime on {host.name}",
                arch="wasm32 simd128",
                driver=f"wasmtime {metadata.version('wasmtime')}",
                memory_bytes=min(host.memory_bytes, 4 << 30),
                limits={**host.limits, "vector_bytes": 16, "vector_registers": registers},
                cores=1,
            )
        ]

    def __init__(self, device: Device, workload: Workload, data: Mapping[str, Bytes], folder: Path) -> None:
        self._cpus = host_cpu.timing_cpus(1)
        os.sched_setaffinity(0, self._cpus)
        buffers = [arg for arg in workload.args if arg.is_buffer]
        self.sizes = {arg.name: arg.nbytes for arg in buffers}
        self.restored = {arg.name: data[arg.name] for arg in buffers if arg.is_output and arg.has_data}
        self._modules: list[_Module] = []
        self._holder: _Module | None = None

    def move_to(self, module: _Module) -> None:
        if self._holder is not None and self._holder is not module:
            for name in self.sizes:
                module.buffer(name)[:] = self._holder.buffer(name)
        self._holder = module

    def write(self, name: str, offset: int, content: Bytes) -> None:
        self.read(name)[offset : offset + content.size] = content

    def read(self, name: str) -> Bytes:
        assert self._holder is not None, "a build is loaded before its buffers are set up"
        return self._holder.buffer(name)

    def load(self, build: Build) -> _Module:
        with child.paused():  # compiling is the runtime's work
            self._modules.append(module := _Module(self, build))
        self.move_to(module)
        return module

    def timing(self) -> contextlib.AbstractContextManager[dict[str, Any]]:
        return c_runner.quietly(self._cpus)

    def close(self) -> None:
        while self._modules:
            self._modules.pop().instance.store.close()


RUNNER = WasmRunner
