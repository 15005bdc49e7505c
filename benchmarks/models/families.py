"""Exports text and vision models of different families with torch, compiles them, and compares with ONNX Runtime.

Each has the operators of its family in transformers, with few layers and seeded weights, so nothing is downloaded.
The batch and a text's length are symbolic, and each model runs at two sizes.
"""

import functools
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import farm
from benchmarks.measuring import new_folder
from benchmarks.models import exports
from benchmarks.report import Names, benchmark, targets
from farm.models.compiling import compile_model
from farm.models.options import CompileOptions
from farm.workers.arrays import Array
from tests.support import networks

_TOLERANCE, _VOCABULARY = 1e-4, 200
_SIZES = ((2, 11), (1, 37))  # the batch and the length
_TEXT, _IMAGE = ("input_ids", "attention_mask"), ("pixel_values",)
_LAYERS = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
_WORDS = {**_LAYERS, "vocab_size": _VOCABULARY}
_STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}


class Family(NamedTuple):
    inputs: tuple[str, ...]
    config: Mapping[str, Any]
    side: int = 64  # of an image


FAMILIES = {
    "mpnet": Family(_TEXT, _WORDS),
    "deberta-v2": Family(
        _TEXT, {**_WORDS, "relative_attention": True, "position_buckets": 16, "pos_att_type": ["p2c", "c2p"]}
    ),
    "modernbert": Family(_TEXT, {**_WORDS, "local_attention": 8, "pad_token_id": 0}),
    "t5": Family(
        (*_TEXT, "decoder_input_ids"),
        {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 1, "vocab_size": _VOCABULARY},
    ),
    "gpt2": Family(_TEXT, {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": _VOCABULARY}),
    "qwen3": Family(_TEXT, {**_WORDS, "num_key_value_heads": 2, "head_dim": 16}),
    "dinov2": Family(_IMAGE, {**_LAYERS, "image_size": 98}, 56),
    "swin": Family(
        _IMAGE, {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4, "image_size": 64}
    ),
    "convnextv2": Family(_IMAGE, {**_STAGES, "num_stages": 2}),
    "mobilenet_v2": Family(_IMAGE, {"depth_multiplier": 0.35}),
    "segformer": Family(
        _IMAGE, {**_STAGES, "num_encoder_blocks": 2, "num_attention_heads": [1, 2], "sr_ratios": [4, 2]}
    ),
    "clip": Family(
        (*_TEXT, *_IMAGE),
        {
            "text_config": {**_WORDS, "eos_token_id": 2},
            "vision_config": {**_LAYERS, "image_size": 64, "patch_size": 16},
        },
    ),
}


def _inputs(family: Family, batch: int, length: int) -> dict[str, Array]:
    """The last sample of a text ends with padding."""
    random, shape = np.random.default_rng(length), (batch, length)
    mask = np.ones(shape, np.int64)
    mask[-1, -3:] = 0
    made: dict[str, Array] = {
        "attention_mask": mask,
        "pixel_values": random.normal(size=(batch, 3, family.side, family.side)).astype(np.float32),
    }
    return {name: made[name] if name in made else random.integers(3, _VOCABULARY, shape) for name in family.inputs}


def _export(name: str, path: Path, is_legacy: bool) -> None:
    import torch
    import transformers

    family = FAMILIES[name]
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.for_model(name, **family.config, use_cache=False)

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            # With its fused attention, torch cannot export these two.
            attention = "eager" if name in ("t5", "swin") else None
            self.inner = transformers.AutoModel.from_config(config, attn_implementation=attention)

        def forward(self, given: list[Any]) -> Any:
            return self.inner(**dict(zip(family.inputs, given, strict=True)))[0]

    example = [torch.from_numpy(each) for each in _inputs(family, 3, 13).values()]
    axes = {key: {0: "batch"} if key in _IMAGE else {0: "batch", 1: "length"} for key in family.inputs}
    how: Any = {"dynamo": False, "dynamic_axes": axes} if is_legacy else {"dynamic_shapes": (list(axes.values()),)}
    model = FirstOutput()
    for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
        norm.momentum = 1
    model.train()(example)  # without the statistics of real data, seeded weights would let the signal die out
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (example,), path, input_names=list(axes), verbose=False, **how)


def _error(path: Path, family: Family) -> float:
    """The largest at any size, as a share of the largest output."""
    folder, session, errors = new_folder(), networks.runtime_session(path), []
    compile_model(CompileOptions(path, folder / "out", db=str(folder / "farm.db")), lambda _: None)
    model = farm.load(folder / "out")
    for sizes in _SIZES:
        (expected,) = session.run(None, inputs := _inputs(family, *sizes))
        errors.append(np.abs(model(**inputs) - expected).max() / np.abs(expected).max())
    return float(np.max(errors))


@benchmark
def main(names: Names = None, legacy: bool = False, models: Path = Path("build/models")) -> None:
    """--legacy takes torch's TorchScript exporter. --models is the folder where the exports are kept."""
    agreeing = 0
    for name in (names := names or list(FAMILIES)):
        path = exports.kept(models / f"{name}{'-legacy' * legacy}", functools.partial(_export, name, is_legacy=legacy))
        began = time.monotonic()
        try:
            error = _error(path, FAMILIES[name])
        except farm.FarmError as refusal:
            print(f"{name:<14} {refusal}", flush=True)
            continue
        agreeing += error <= _TOLERANCE
        print(f"{name:<14} error {error:.1e}, in {time.monotonic() - began:.0f} s", flush=True)
    targets.at_least(f"families of {len(names)} that agree with ONNX Runtime", agreeing, len(names) * 10 // 12)
