"""Compiles real models, and times each beside ONNX Runtime, interleaved. It downloads them from Hugging Face."""

import contextlib
import dataclasses
import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import farm
from benchmarks.measuring import in_turns, new_folder
from benchmarks.models import exports
from benchmarks.report import Names, benchmark, targets
from farm.models.calibration import error_of
from farm.models.compiling import compile_model
from farm.models.options import CompileOptions
from farm.workers import host_cpu
from farm.workers.arrays import Array
from tests.support import networks

ROUNDS, ROUND_S, PHOTOS = 15, 0.3, 32
Inputs = Mapping[str, Array]


def _photos(seed: int, count: int) -> Array:
    """Crops of the two photographs that come with scikit-learn, normalised as for ImageNet."""
    from sklearn.datasets import load_sample_images

    random, images, crops = np.random.default_rng(seed), load_sample_images().images, []
    for at in range(count):
        image, side = images[at % 2], random.integers(224, 427)
        rows, columns = (random.integers(size - side) + np.arange(224) * side // 224 for size in image.shape[:2])
        crops.append((image[np.ix_(rows, columns)] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])
    return np.ascontiguousarray(np.array(crops, np.float32).transpose(0, 3, 1, 2))


def _tokens() -> Inputs:
    ids = np.random.default_rng(0).integers(1000, 30_000, (1, 128))
    return {"input_ids": ids, "attention_mask": (np.arange(128) < 120) + 0 * ids, "token_type_ids": 0 * ids}


@dataclasses.dataclass(frozen=True)
class Case:
    make: Callable[[Path], object]
    inputs: Callable[[], Inputs]
    tuning_s: float
    target: float
    dims: Mapping[str, int] | None = None


CASES = {
    "resnet-50": Case(exports.export_resnet, lambda: {"pixel_values": _photos(1, 1)}, 1200, 0.9),
    "minilm": Case(exports.fetch_minilm, _tokens, 1200, 0.9, {"sequence_length": 128}),
    "residual": Case(networks.residual_network, lambda: {"image": _photos(1, 1)[..., :32, :32].copy()}, 180, 0.8),
}


def fetched(name: str, folder: Path) -> Path:
    return exports.kept(folder / name, CASES[name].make)


def _median_s(call: Callable[[], object]) -> float:
    times: list[float] = []
    end = time.perf_counter() + ROUND_S
    while (began := time.perf_counter()) < end or len(times) < 3:
        call()
        times.append(time.perf_counter() - began)
    time.sleep(0.1)  # idle threads spin for a while, on the cores that the next one needs
    return statistics.median(times)


def race(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Each one's speed over the first's: the median of the rounds' ratios."""
    times = in_turns(_median_s, calls, ROUNDS)
    ratios = {name: statistics.median(times[next(iter(calls))] / its) for name, its in times.items()}
    for name, ratio in ratios.items():
        print(f"  {name:<20} {1e3 * np.median(times[name]):8.3f} ms  {ratio:.2f}x", flush=True)
    return ratios


def _compiled(options: CompileOptions, name: str, **changes: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    options, began = dataclasses.replace(options, folder=options.folder / name, **changes), time.monotonic()
    with open(options.folder.parent / "tuning.log", "a") as log, contextlib.redirect_stderr(log):
        manifest, _ = compile_model(options, lambda _: None)
    print(f"  {name}: compiled in {time.monotonic() - began:.1f} s", flush=True)
    return farm.load(options.folder), manifest


def _peak_mib(opening: str, call: str, inputs: Path) -> float:
    """How far opening and running a model raise a new process's peak resident memory."""
    script = (
        "import re, numpy, pathlib, farm.runtime.model, tests.support.networks\n"
        "peak = lambda: int(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])\n"
        f"inputs, before = dict(numpy.load({str(inputs)!r})), peak()\nmodel = {opening}\n{call}\nprint(peak() - before)"
    )
    return int(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout) / 1024


def _compare(name: str, options: CompileOptions) -> None:
    inputs = CASES[name].inputs()
    for threads in (1, 2):
        calls = {"ONNX Runtime": functools.partial(networks.runtime_session(options.model, threads).run, None, inputs)}
        for level in (2, 3)[: 3 - threads]:
            model, manifest = _compiled(options, label := f"-O{level}, {threads} thread", level=level, threads=threads)
            networks.require_agreement(options.model, inputs, model(**inputs))
            calls[label] = functools.partial(model, **inputs)
        ratios = race(calls)
        if threads == 2 and name == "residual":
            targets.at_least("residual over ONNX Runtime, untuned on two threads", ratios[label], 1.1)
        if threads == 1:
            targets.at_least(f"{name} over ONNX Runtime, after {options.time_s:g} s", ratios[label], CASES[name].target)
            program = manifest["targets"]["c"]["programs"][0]
            print(f"  planned: {program['arena_bytes']:,} bytes for {program['tensor_bytes']:,} bytes of tensors")
            if name == "resnet-50":
                targets.at_most(
                    "planned memory over its tensors", program["arena_bytes"] / program["tensor_bytes"], 0.25
                )
            np.savez(saved := options.folder / "inputs.npz", allow_pickle=False, **inputs)
            ours = _peak_mib(f"farm.load({str(options.folder / label)!r})", "model(**inputs)", saved)
            theirs = _peak_mib(
                f"tests.support.networks.runtime_session({str(options.model)!r})", "model.run(None, inputs)", saved
            )
            print(f"  peak memory: {ours:.0f} MiB; ONNX Runtime's: {theirs:.0f} MiB")


def _their_int8(model: Path, samples: Array, to: Path) -> Any:
    """By ONNX Runtime's static quantizer, with our choices: min and max, uint8 data, int8 weights by channel."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        feeds = iter([{"pixel_values": each[None]} for each in samples])

        def get_next(self) -> Inputs | None:
            return next(self.feeds, None)

    kinds = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
    quantization.quantize_static(model, to, Reader(), per_channel=True, **kinds)
    return networks.runtime_session(to)


def _compare_int8(options: CompileOptions) -> None:
    np.save(calibration := options.folder / "calibration.npy", _photos(0, PHOTOS))
    photos = _photos(1, PHOTOS)[:, None]
    theirs = _their_int8(options.model, np.load(calibration), options.folder / "int8.onnx")
    models = {
        "fp32": _compiled(options, "fp32")[0],  # with what the store knows by now
        "int8": _compiled(options, "int8", calibration=calibration)[0],
        "int8, symmetric": _compiled(options, "symmetric", calibration=calibration, is_symmetric=True)[0],
        "ONNX Runtime's int8": lambda x: theirs.run(None, {"pixel_values": x})[0],
    }
    ratios = race({name: functools.partial(model, photos[0]) for name, model in models.items()})
    exact = list(map(models.pop("fp32"), photos))
    for name, model in models.items():
        error = error_of(name, exact, list(map(model, photos)))
        print(f"  {name}: relative error {error['relative_error']:.4f}, same top class {error['same_top_class']:.0%}")
    if "vnni" in host_cpu.describe().arch:
        targets.at_least("int8 over our fp32", ratios["int8"], 1.5)


@benchmark
def main(names: Names = None, time: float = 1200, models: Path = Path("build/models")) -> None:
    """--time is the most seconds of tuning for each. --models is the folder where the models are kept."""
    print(f"ONNX Runtime {onnxruntime.__version__}")
    for name in names or CASES:
        path = fetched(name, models)
        print(name)
        folder, time_s = new_folder(), min(time, CASES[name].tuning_s)
        options = CompileOptions(path, folder, dims=CASES[name].dims, time_s=time_s, db=str(folder / "farm.db"))
        _compare(name, options)
        if name == "resnet-50":
            _compare_int8(options)
