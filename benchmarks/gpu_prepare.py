"""Builds the bundle for gpu_check.py. It needs `make install`, and no GPU."""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import random
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import corpus, networks
from benchmarks.gpu_bundle import LIMIT_BYTES, MODELS, SAMPLES, Batch, Bundle
from farm.evidence.sustained import peak_job
from farm.model.compiling import compile_model
from farm.model.order import Order
from farm.spec.kernel import Kernel
from farm.spec.problem import Problem
from kernelgen.sparse.kernel import peak_operations
from ptxopt.emulator.architectures import ARCHITECTURES
from records.candidate import Candidate, Shape
from records.device import Model
from records.job import Build
from records.kernel import Workload
from search.sequences import Menu
from workers.node import Node
from workers.runners.emulator import EmulatorRunner

ROOT = Path(__file__).resolve().parents[1]
CONFIGS = ROOT / "configs"


class _Builder:
    def __init__(self, node: Node, arch: str) -> None:
        report = node.report()
        if report.toolchain is None:
            raise SystemExit("\n".join(report.problems))
        self._node, self._cores = node, report.cores
        # The limits of a well-known GPU of the architecture decide which configs are built.
        self._model = Model(dataclasses.replace(EmulatorRunner.devices(arch)[0], kind="cuda"), report.toolchain)

    def batch(self, spec: Path, shape: Shape | None, configs: int, sequences: int = 0) -> Batch:
        """The default, so many configs in all, and so many sequences on the default."""
        kernel, generator = Kernel(spec), random.Random(0)
        problem = Problem(kernel, kernel.shapes(shape)[0])
        space = problem.space(self._model)
        every = (space.sample(generator) for _ in range(4 * configs)) if kernel.generator else space
        others = [each.config for each in dict.fromkeys(map(Candidate.of, every)) if each.config != space.default]
        if kernel.generator and configs > 10:  # the default's neighbours are the likeliest to beat it
            near = (space.neighbour(space.neighbour(space.default, generator), generator) for _ in range(2 * configs))
            others = [each.config for each in dict.fromkeys(map(Candidate.of, near)) if each.config != space.default]
        chosen = [space.default, *generator.sample(others, min(configs - 1, len(others)))]
        builds = dict(self._build(problem, list(map(Candidate.of, chosen))))
        menu = Menu(default := Candidate.of(space.default), builds[default].offered)
        wanted = [["vec_ld", "vec_st"], *([name] for name in menu.offered)]
        drawn = [*map(menu.candidate, wanted), *(menu.sample(generator) for _ in range(2 * sequences))]
        builds |= self._build(problem, [each for each in dict.fromkeys(drawn) if each.transforms][:sequences])
        found = kernel.reference
        reference = (str(found.path.relative_to(ROOT)), found.function) if found else None
        return Batch(
            kernel.spec.name,
            problem.shape,
            Workload(uuid.uuid4().hex, problem.args, kernel.method),
            reference,
            builds,
            problem.operator,
        )

    def int6(
        self, spec: Path, shape: Shape | None, configs: int, sizes: tuple[int, int, int]
    ) -> tuple[Batch, Build, int]:
        batch = self.batch(spec, shape, configs)
        default, build = next(iter(batch.builds.items()))
        peak = self._node.build(peak_job(build, self._model.toolchain, self._model.device, *sizes))
        if not isinstance(peak, Build):
            raise SystemExit(f"compute_peak does not build: {peak.error}")
        return batch, peak, peak_operations(default.config, *sizes)

    def _build(self, problem: Problem, candidates: list[Candidate]) -> Iterator[tuple[Candidate, Build]]:
        jobs = [problem.build_job(each, self._model) for each in candidates]
        with concurrent.futures.ThreadPoolExecutor(self._cores) as threads:
            built = zip(candidates, threads.map(self._node.build, jobs), strict=True)
            yield from ((candidate, build) for candidate, build in built if isinstance(build, Build))


def _corpus_spec(folder: Path, name: str) -> Path:
    """With no reference: gpu_check.py takes the emulator's output as the GPU's."""
    dtype = corpus.answers.VIEWS.get(name, "float32")
    length = corpus.ELEMENTS * {"float64": 0.5, "int8": 4}.get(dtype, 1)
    role = '"inout"' if dtype == "float32" else '"out", fill = 0'
    arrays = [f'{{ name = "y", dtype = "{dtype}", shape = [{length:.0f}], role = {role} }}']
    arrays += [f'{{ name = "{each}", dtype = "float32", shape = [{corpus.ELEMENTS}] }}' for each in "ab"]
    scalars = [
        f'{{ name = "{n}", dtype = "int32", value = {v} }}'
        for n, v in (("n", corpus.answers.N), ("s", corpus.answers.S))
    ]
    lines = [f'name = "{name}"', 'target = "ptx"', f'source = "{name}.ptx"', f'entry = "{name}"']
    lines += [f"args = [{', '.join(arrays + scalars)}]", f"launch = {{ grid = 2, block = {corpus.answers.BLOCK} }}"]
    (folder / f"{name}.toml").write_text("\n".join(lines))
    return folder / f"{name}.toml"


def prepare(arch: str, small: bool) -> Bundle:
    odd, tiles = {"M": 67, "N": 130, "K": 35}, CONFIGS / "tiles"
    agreement = []
    with contextlib.closing(Node("ptx")) as node, tempfile.TemporaryDirectory() as temporary:
        builder = _Builder(node, arch)
        for case in corpus.nvcc_cases()[:: 13 if small else 1]:
            Path(temporary, f"{case.name}.ptx").write_text(str(case.module))
            agreement.append(builder.batch(_corpus_spec(Path(temporary), case.name), None, 1, 1))
    with contextlib.closing(Node("cuda")) as node:
        builder = _Builder(node, arch)
        agreement.append(builder.batch(CONFIGS / "sgemm_cuda.toml", odd, 2 if small else 6))
        agreement.append(builder.batch(CONFIGS / "reduce_cuda.toml", {"N": 10_007}, 2 if small else 6))
        sizes = [(4, 6, 8)] if small else [(2, 2, 2), (4, 4, 4), (4, 6, 8), (6, 6, 6), (8, 2, 8), (8, 8, 8)]
        transformed: list[tuple[Path, Shape]] = [
            (tiles / "gemm_tile.toml", dict(zip("MNK", each, strict=True))) for each in sizes
        ]
        if not small:
            transformed += [(tiles / f"{name}_tile.toml", {}) for name in ("gemv", "transpose", "filter")]
        transformed.append((CONFIGS / "stencil_cuda.toml", {"H": 16, "W": 64} if small else {"H": 2048, "W": 2048}))
        made, square = CONFIGS / "generated", odd if small else dict.fromkeys("MNK", 4096)
        image = dict(zip("N C H W F R S stride pad".split(), (2, 16, 13, 14, 24, 3, 3, 2, 1), strict=True))
        checked = [
            ("softmax_cuda", {"R": 9, "C": 197}),
            ("layer_norm_cuda", {"R": 7, "C": 768}),
            ("conv2d_cuda", image),
        ]
        checked += [
            (name, {"M": 67, "N": 130, "K": 520})
            for name in ("matmul_cuda", "matmul_fp16_cuda", "int6_int8_cuda", "int6_int4_cuda")
        ]
        sparse = ["int6_int4_cuda", "int6_int8_cuda"][: 2 - small] if int(arch[3:]) >= 80 else []
        gemms = [
            (CONFIGS / "sgemm_cuda.toml", 120),
            (made / "matmul_fp16_cuda.toml", 60),
            (made / "matmul_cuda.toml", 60),
        ]
        return Bundle(
            arch,
            agreement,
            builder.batch(ROOT / "benchmarks/kernels/hazards.toml", None, 3),
            [builder.batch(spec, square, 2 if small else configs) for spec, configs in gemms[: 3 - small]],
            [
                builder.batch(made / f"{name}.toml", shape, 1 if small else 8)
                for name, shape in checked[: 1 if small else None]
            ],
            [
                builder.int6(
                    made / f"{name}.toml",
                    odd if small else None,
                    1 if small else 24,
                    (1, 32, 2) if small else (160, 256, 20_000),
                )
                for name in sparse
            ],
            [builder.batch(spec, shape or None, 1, 3 if small else 40) for spec, shape in transformed],
        )


def _prepare_models(folder: Path, arch: str, small: bool) -> None:
    """Each with inputs, ONNX Runtime's outputs, and the relative error that it may have."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    sizes = ([4], 0, 4) if small else ([16, 32, 64], 3, 32)
    path = networks.residual_network(folder / "residual.onnx", *sizes)
    x = np.random.default_rng(0).normal(size=(2, 3, sizes[2], sizes[2])).astype(np.float32)
    np.save(calibration := folder / "calibration.npy", x)
    (y,) = networks.runtime_session(path).run(None, {"image": x})
    plain = Order(path, folder / "float32", targets=("cuda",), device=f"emulator:{arch}", db=str(folder / "none.db"))
    quantized = dataclasses.replace(plain, folder=folder / "int8", calibration=calibration)
    for order, error in [(plain, 1e-4), (quantized, 0.05)][: 2 - small]:
        compile_model(order, print)
        np.savez(order.folder / SAMPLES, x=x, y=y, error=error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", required=True, choices=ARCHITECTURES, help="of the GPU that it will run on")
    parser.add_argument("--to", type=Path, default=ROOT / "build" / "gpu-check")
    parser.add_argument("--small", action="store_true", help="a few tiny jobs, to try the check itself")
    options = parser.parse_args()
    options.to.mkdir(parents=True, exist_ok=True)
    prepare(options.arch, options.small).save(options.to)
    _prepare_models(options.to / MODELS, options.arch, options.small)
    # `make install` links this pycuda against libcuda.so.1, which on the GPU's host is the real driver.
    shutil.copytree(Path(sys.prefix, "standin", "pycuda"), options.to / "pycuda", dirs_exist_ok=True)
    import pynvml

    shutil.copy(pynvml.__file__, options.to)
    size = sum(path.stat().st_size for path in options.to.rglob("*") if path.is_file())
    print(f"{options.to}: {size / 2**20:.1f} MiB, for Python {sys.version_info.major}.{sys.version_info.minor}")
    if size > LIMIT_BYTES:
        raise SystemExit(f"that is more than the {LIMIT_BYTES >> 20} MiB that it is meant to fit in")


if __name__ == "__main__":
    main()
