"""Times convolutions as they are compiled by default beside `--direct`, in turns, wherever the two differ."""

import time
from collections.abc import Callable
from typing import Literal

import numpy as np

from benchmarks.measuring import in_turns, new_folder, seconds
from benchmarks.report import benchmark, targets
from tests.support.networks import Net, compiled

_ROUNDS = 41
# Channels, filters, the image's side, and the filter's.
SHAPES = [
    *((64, 64, 56, 3), (128, 128, 28, 3), (256, 256, 14, 3), (512, 512, 7, 3)),
    *((16, 16, 32, 3), (32, 32, 16, 3), (64, 64, 8, 3), (24, 24, 112, 3), (32, 32, 224, 3), (48, 70, 13, 3)),
    *((16, 128, 56, 3), (128, 16, 56, 3), (20, 36, 30, 3), (96, 96, 5, 3), (16, 16, 40, 5), (48, 64, 28, 5)),
    *((64, 64, 28, 2), (64, 64, 28, 4)),
]
_ENDINGS: dict[str, Callable[[Net, str], str]] = {
    "alone": lambda _, y: y,
    "relu": lambda net, y: net.op("Relu", y),
    "pool": lambda net, y: net.op("MaxPool", net.op("Relu", y), kernel_shape=[2, 2], strides=[2, 2]),
    "mean": lambda net, y: net.op("GlobalAveragePool", y),
}


def _ratio(shape: tuple[int, int, int, int], ending: str, target: str) -> float | None:
    """The default's time over the direct one's."""
    (channels, filters, side, taps), net = shape, Net()
    y = net.conv(net.input("x", [1, channels, side, side]), channels, filters, taps)
    output, x = _ENDINGS[ending](net, y), net.random.normal(size=(1, channels, side, side)).astype(np.float32)
    default, manifest = compiled(net.save(new_folder() / "m.onnx", output), target)
    if not manifest["targets"][target]["direct_steps"]:
        return None
    models = {
        "default": default,
        "direct": compiled(net.save(new_folder() / "m.onnx", output), target, is_direct=True)[0],
    }
    times = in_turns(lambda model: seconds(lambda: model(x), time.thread_time), models, _ROUNDS)
    return float(np.median(times["default"] / times["direct"]))


@benchmark
def main(target: Literal["c", "wasm"] = "c") -> None:
    ratios = []
    for at, shape in enumerate(SHAPES):
        ratio = _ratio(shape, ending := list(_ENDINGS)[at % len(_ENDINGS)], target)
        print(f"  {shape} {ending}: {'direct' if ratio is None else f'{ratio:.2f}'}", flush=True)
        ratios += [ratio] if ratio else []
    targets.at_most("the worst time over --direct", max(ratios, default=1), 1)
