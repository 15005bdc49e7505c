"""Compiles published models once for all their sizes, and times them beside ONNX Runtime, in turns."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import onnxruntime
import typer

import farm
from benchmarks.measuring import in_turns, new_folder
from benchmarks.models import exports
from benchmarks.models.versus_onnx_runtime import race
from benchmarks.report import Names, benchmark, targets
from farm.models.compiling import compile_model
from farm.models.options import CompileOptions
from farm.workers.arrays import Array
from tests.support import networks

LENGTHS, IMAGES = (8, 32, 128, 384), ((224, 224), (160, 288), (384, 512))
PROMPT, DECODED, TURNS = 64, 128, 3
Inputs = Mapping[str, Array]
Run = Callable[[Inputs], Sequence[Array]]


@dataclasses.dataclass(frozen=True)
class Case:
    kind: Literal["encoder", "decoder", "images"]
    make: Callable[[Path], object]  # writes the ONNX file
    target: float  # for the geometric mean over its sizes
    least: float = 0  # for each size
    tolerance: float = 1e-4  # a share of each output's largest element


CASES = {
    "minilm": Case("encoder", exports.fetch_minilm, 1.25, 1.05),
    "smollm2": Case("decoder", exports.export_decoder, 1.3),
    "resnet-50-any-size": Case(
        "images", functools.partial(exports.export_resnet, symbolic=("batch", "height", "width")), 1.2
    ),
}


def sentence(length: int) -> Inputs:
    ids = np.random.default_rng(length).integers(1000, 30_000, (1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def error_of(found: Array, wanted: Array) -> float:
    return float(np.abs(found - wanted).max() / np.abs(wanted).max())


def _check(what: str, case: Case, found: Array, wanted: Array, exact: Array | None) -> None:
    """Where data is quantized, a rounding error can change a level, so each side is judged by the exact result."""
    if exact is None:
        targets.at_most(f"error {what}", error_of(found, wanted), case.tolerance)
    else:
        ours, theirs = (float(np.linalg.norm(each - exact)) for each in (found, wanted))
        targets.at_most(f"quantization error {what}, over ONNX Runtime's", ours / theirs, 1.25)


def _at_sizes(case: Case, runs: Mapping[str, Run], exact: Run | None) -> list[float]:
    feeds = {f"{length} tokens": sentence(length) for length in LENGTHS}
    if case.kind == "images":
        feeds = {f"{h} by {w}": {"pixel_values": networks.normal(1, 3, h, w)} for h, w in IMAGES}
    ratios = []
    for label, feed in feeds.items():
        wanted, found = (run(feed)[0] for run in runs.values())
        _check(f"at {label}", case, found, wanted, exact and exact(feed)[0])
        ratios.append(race({name: functools.partial(run, feed) for name, run in runs.items()})["ours"])
    return ratios


def _generated(run: Run, session: Any, forced: Sequence[int] = ()) -> tuple[list[int], Array, float, float]:
    """The likeliest tokens, their logits, and the seconds for the prompt and for the rest. It feeds those `forced`."""
    ports = session.get_inputs()
    caches = {
        each.name: np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32) for each in ports if len(each.shape) == 4
    }
    ids, done = np.random.default_rng(0).integers(1000, 30_000, (1, PROMPT)), 0
    logits, tokens, times = [], list[int](), [time.perf_counter()]
    for step in range(1 + DECODED):
        total = done + ids.shape[1]
        feed = {"input_ids": ids, "attention_mask": np.ones((1, total), np.int64), **caches}
        feed |= {each.name: np.arange(done, total)[None] for each in ports if each.name == "position_ids"}
        scores, *presents = run(feed)
        logits.append(scores[0, -1])
        tokens.append(int(logits[-1].argmax()))
        caches, ids, done = dict(zip(caches, presents, strict=True)), np.array([[(forced or tokens)[step]]]), total
        times.append(time.perf_counter())
    return tokens, np.array(logits), times[1] - times[0], times[-1] - times[1]


def _read_bandwidth(nbytes: int, threads: int) -> float:
    """Bytes a second: the best of a few passes of torch's sum and of its product with a vector, on huge pages."""
    import torch

    torch.set_num_threads(threads)
    data, vector, best = torch.from_numpy(np.ones((nbytes // 4096, 1024), np.float32)), torch.ones(1024), np.inf
    for read in (data.sum, functools.partial(torch.mv, data, vector)) * 5:
        began = time.perf_counter()
        read()
        best = min(best, time.perf_counter() - began)
    return nbytes / best


def _decoding(
    case: Case, runs: Mapping[str, Run], session: Any, target: Mapping[str, Any], exact: Run | None
) -> list[float]:
    tokens, wanted, _, _ = _generated(runs["ONNX Runtime"], session)
    ours, found, _, _ = _generated(runs["ours"], session, tokens)
    _check("of the logits", case, found, wanted, exact and _generated(exact, session, tokens)[1])
    what, differing = f"of {len(tokens)} tokens, those that differ", sum(map(int.__ne__, ours, tokens))
    if exact:
        print(f"  {what}: {differing}")
    else:
        targets.at_most(what, differing, 0)
    parts: dict[Run, list[tuple[float, float]]] = {run: [] for run in runs.values()}

    def seconds(run: Run) -> float:
        parts[run].append(_generated(run, session)[2:])
        time.sleep(0.1)  # idle threads spin for a while
        return sum(parts[run][-1])

    times = in_turns(seconds, runs, TURNS)
    for name, run in runs.items():
        prompt, rest = np.median(parts[run], 0)
        print(f"  {name:<20} prompt {1e3 * prompt:7.1f} ms, then {1e3 * rest / DECODED:6.2f} ms a token")
    nbytes = target["programs"][0]["product_weights_bytes"]
    rate, peak = nbytes * DECODED / rest, _read_bandwidth(nbytes, target["threads"])
    print(f"  decoding reads weights at {rate / 1e9:.1f} GB/s: {rate / peak:.0%} of torch's {peak / 1e9:.1f} GB/s")
    return [statistics.median(times["ONNX Runtime"] / times["ours"])]


def compare(name: str, case: Case, path: Path, threads: int, time_s: float, unquantized: Path | None = None) -> None:
    """`unquantized` is the same model with float data, if this one quantizes its data."""
    folder, began = new_folder(), time.monotonic()
    choices: dict[str, Any] = {"level": 3, "time_s": time_s} if time_s else {}
    options = CompileOptions(path, folder / "out", threads=threads, db=str(folder / "farm.db"), **choices)
    manifest, _ = compile_model(options, lambda _: None)
    label = f"{name} on {threads} thread" + "s" * (threads > 1)
    print(f"{label}: compiled in {time.monotonic() - began:.1f} s")
    model, session = farm.load(options.folder), networks.runtime_session(path, threads)
    names = [port["name"] for port in manifest["inputs"]]
    runs: dict[str, Run] = {
        "ONNX Runtime": functools.partial(session.run, None),
        "ours": lambda feed: model.run([feed[name] for name in names]),
    }
    exact = functools.partial(networks.runtime_session(unquantized, threads).run, None) if unquantized else None
    if case.kind == "decoder":
        ratios = _decoding(case, runs, session, manifest["targets"]["c"], exact)
    else:
        ratios = _at_sizes(case, runs, exact)
    targets.at_least(f"{label} over ONNX Runtime", statistics.geometric_mean(ratios), case.target)
    if case.least:
        targets.at_least(f"{label}, at its worst size", min(ratios), case.least)


@benchmark
def main(
    names: Names = None,
    threads: Annotated[list[int] | None, typer.Option()] = None,
    time: float = 0,
    models: Path = Path("build/models"),
) -> None:
    """--threads is 1 and then 2 by default. --time is seconds of tuning. --models is where the models are kept."""
    print(f"ONNX Runtime {onnxruntime.__version__}")
    for name in names or CASES:
        path = exports.kept(models / name, CASES[name].make)
        for count in threads or (1, 2):
            compare(name, CASES[name], path, count, time)
