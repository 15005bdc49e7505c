"""Times quantized files beside ONNX Runtime, and a float16 file beside float32. Each is compiled for all its sizes."""

import functools
import logging
from pathlib import Path
from typing import Annotated

import onnx
import onnxruntime
import typer

import farm
from benchmarks.measuring import new_folder
from benchmarks.models import any_size, exports
from benchmarks.models.any_size import Case
from benchmarks.models.versus_onnx_runtime import race
from benchmarks.report import Names, benchmark, targets
from farm.models.compiling import compile_model
from farm.models.options import CompileOptions

_FLOAT16 = "minilm-float16"


def _file(name: str, models: Path) -> Path:
    return exports.kept(models / name, _to_float16 if name == _FLOAT16 else (any_size.CASES | CASES)[name].make)


def _to_4_bits(path: Path, accuracy_level: int | None = None) -> None:
    """The product with the embedding table, which the model shares with its input, stays in float32."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.INFO)
    source = str(_file("smollm2", path.parents[1]))
    quantizer = MatMulNBitsQuantizer(source, block_size=32, is_symmetric=True, accuracy_level=accuracy_level)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def _to_float16(path: Path) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(_file("minilm", path.parents[1])), keep_io_types=True), path)


CASES = {
    "minilm-int8": Case("encoder", functools.partial(exports.fetch_minilm, file="model_quantized.onnx"), 1.1),
    "smollm2-4-bit": Case("decoder", _to_4_bits, 1.1),
    "smollm2-4-bit-int8": Case("decoder", functools.partial(_to_4_bits, accuracy_level=4), 1.1),
}
_WITH_FLOAT_DATA = {"minilm-int8": "minilm", "smollm2-4-bit-int8": "smollm2-4-bit"}


def _compare_float16(models: Path, threads: int) -> None:
    calls = {}
    for name in ("minilm", _FLOAT16):
        folder = new_folder()
        options = CompileOptions(_file(name, models), folder / "out", threads=threads, db=str(folder / "farm.db"))
        compile_model(options, lambda _: None)
        calls[name] = functools.partial(farm.load(options.folder), **any_size.sentence(128))
    targets.at_most("error against float32", any_size.error_of(calls[_FLOAT16](), calls["minilm"]()), 1e-2)
    targets.at_least(f"{_FLOAT16} over our float32, with --threads {threads}", race(calls)[_FLOAT16], 0.97)


@benchmark
def main(
    names: Names = None,
    threads: Annotated[list[int] | None, typer.Option()] = None,
    time: float = 0,
    models: Path = Path("build/models"),
) -> None:
    """--threads is 1 and then 2 by default. --time is seconds of tuning. --models is where the models are kept."""
    print(f"ONNX Runtime {onnxruntime.__version__}")
    for name in names or (*CASES, _FLOAT16):
        for count in threads or (1, 2):
            if name == _FLOAT16:
                _compare_float16(models, count)
                continue
            exact = _file(_WITH_FLOAT_DATA[name], models) if name in _WITH_FLOAT_DATA else None
            any_size.compare(name, CASES[name], _file(name, models), count, time, exact)
