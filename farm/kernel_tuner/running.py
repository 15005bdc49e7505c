"""One `run_kernel`."""

import sys
from collections.abc import Mapping
from typing import Any

from farm.kernel_tuner.calls import open_caller
from farm.kernel_tuner.errors import ArgumentError, KernelError
from farm.kernel_tuner.parameters import Parameters
from farm.kernel_tuner.script import Script
from farm.records.measurement import Measurement
from farm.workers.arrays import as_bytes, is_tensor


def run(given: Mapping[str, Any]) -> list[Any]:
    if not isinstance(given["params"], Mapping):
        raise ArgumentError(f"params: it must be a dict, not a {type(given['params']).__name__}")
    script = Script(given, Parameters({name: [value] for name, value in given["params"].items()}, "params"))
    with open_caller(script) as caller:
        if isinstance(outputs := caller.call(script.first), Measurement):
            raise KernelError(f"{script.kernel_name}: {outputs.status}: {outputs.error}")
    results = list(given["arguments"])
    for buffer in script.arguments.buffers:
        data, argument = outputs.get(buffer.name, buffer.data).copy(), results[buffer.index]
        if is_tensor(argument):
            flat = sys.modules["torch"].from_numpy(as_bytes(buffer.as_given(data))).view(argument.dtype)
            results[buffer.index] = flat.reshape(buffer.shape)
        else:
            results[buffer.index] = buffer.as_given(data)
    return results
