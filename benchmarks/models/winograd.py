"""Times convolutions as they are compiled by default beside `--direct`, in turns, wherever the two differ."""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import farm
from benchmarks.report import Targets, print_machine
from farm.models.compiling import compile_model
from farm.models.options import CompileOptions
from tests.support.networks import Net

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


def _ratio(folder: Path, shape: tuple[int, int, int, int], ending: str, target: str) -> float | None:
    """The default's time over the direct one's."""
    (channels, filters, side, taps), net = shape, Net()
    y = net.conv(net.input("x", [1, channels, side, side]), channels, filters, taps)
    path, models = net.save(folder / "m.onnx", _ENDINGS[ending](net, y)), []
    for is_direct in (False, True):
        options = CompileOptions(
            path, folder / str(is_direct), targets=(target,), is_direct=is_direct, db=str(folder / "none.db")
        )
        if not compile_model(options, lambda _: None)[0]["targets"][target]["direct_steps"] and not is_direct:
            return None
        models.append(farm.load(options.folder))
    x = net.random.normal(size=(1, channels, side, side)).astype(np.float32)

    def seconds(model: Callable[..., object]) -> float:
        began = time.thread_time()
        model(x)
        return time.thread_time() - began

    return statistics.median(seconds(models[0]) / seconds(models[1]) for _ in range(_ROUNDS))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=["c", "wasm"], default="c")
    target, ratios = parser.parse_args().target, []
    print_machine()
    for at, shape in enumerate(SHAPES):
        with tempfile.TemporaryDirectory() as folder:
            ratio = _ratio(Path(folder), shape, ending := list(_ENDINGS)[at % len(_ENDINGS)], target)
        print(f"  {shape} {ending}: {'direct' if ratio is None else f'{ratio:.2f}'}", flush=True)
        ratios += [ratio] if ratio else []
    (targets := Targets()).at_most("the worst time over --direct", max(ratios, default=1), 1)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
