"""Published models as ONNX files: downloaded from Hugging Face, or exported by torch with their sizes symbolic."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any


def kept(folder: Path, make: Callable[[Path], object]) -> Path:
    """The model's file, which is made if its folder does not have it yet."""
    if not (path := folder / "model.onnx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        make(path)
    return path


def fetch_minilm(path: Path, file: str = "model.onnx") -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"), path)


def export_resnet(path: Path, symbolic: tuple[str, ...] = ("batch",)) -> None:
    """`symbolic` may name `batch`, `height` and `width`."""
    import torch
    from transformers import ResNetForImageClassification

    model: torch.nn.Module = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    model.eval()
    axes = {axis: name for axis, name in enumerate(("batch", "", "height", "width")) if name in symbolic}
    given = (torch.randn(2, 3, 224, 224),)
    torch.onnx.export(model, given, path, input_names=["pixel_values"], dynamic_shapes=(axes,), verbose=False)


def export_decoder(path: Path, model: Any = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    """A causal language model or its name, with the inputs and outputs that such files usually have."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    inner: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32) if isinstance(model, str) else model

    class Decoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = inner

        def forward(self, input_ids: Any, attention_mask: Any, position_ids: Any, past: list[Any]) -> Any:
            cache = DynamicCache()
            for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
                cache.update(keys, values, layer)
            given = {"attention_mask": attention_mask, "position_ids": position_ids, "past_key_values": cache}
            logits = self.inner(input_ids, **given, use_cache=True).logits
            return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))

    ids, config = torch.ones(2, 5, dtype=torch.int64), inner.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    names = [f"{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in ("key", "value")]
    past = [torch.randn(2, heads, 7, config.hidden_size // config.num_attention_heads) for _ in names]
    tokens = {0: "batch_size", 1: "sequence_length"}
    caches = [{0: "batch_size", 2: "past_sequence_length"}] * len(past)
    torch.onnx.export(
        Decoder().eval(),
        (ids, torch.ones(2, 12, dtype=torch.int64), ids.cumsum(1) + 6, past),
        path,
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{name}" for name in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=(tokens, {0: "batch_size", 1: "total_sequence_length"}, tokens, caches),
        verbose=False,
    )
