"""What is otherwise shown only on the emulator, on a real GPU. A rehearsal takes a share of each list."""

import itertools
import random

import numpy as np
import pytest

import farm
from farm.records.job import Build, MeasureJob
from farm.targets.cuda.emulator import EmulatorRunner
from farm.workers.record_baseline import record_baseline
from kernelgen.expr.dtypes import QUARTERS
from tests import corpus
from tests.support import networks
from tests.support.device import IS_REHEARSAL, call_in
from tests.support.kernel_specs import own_spec
from tests.support.project import ROOT, toml
from tests.support.rig import Rig

pytestmark = pytest.mark.gpu


def share(items):
    return list(items)[:: 13 if IS_REHEARSAL else 1]


def some_builds(rig, count):
    """The default's first."""
    generator = random.Random(0)
    built = [rig.build(**rig.space.sample(generator)) for _ in range(1 if IS_REHEARSAL else count - 1)]
    return [rig.build(), *(each for each in built if isinstance(each, Build))]


def objections(rig, builds):
    measurements = rig.node.measure(MeasureJob(rig.workload, tuple(builds), None), rig.model.device)
    assert measurements[0].status == "ok", measurements[0].error
    return [each.error for each in measurements if each.status not in ("ok", "launch_error")]


def expect_what_the_emulator_gives(rig, build):
    folder, emulator = rig.folder / rig.workload.key, EmulatorRunner.devices(rig.model.device.arch)[0]
    for stale in folder.glob("*.expected"):
        stale.unlink()
    record_baseline(EmulatorRunner, build, rig.workload, emulator, folder, folder, None, folder)


@pytest.mark.parametrize("name", share(corpus.answers.ANSWERS))
def test_the_corpus_and_its_transforms_agree_with_the_emulator(project, name):
    project.write("own.ptx", str(next(case for case in corpus.nvcc_cases() if case.name == name).module))
    dtype = corpus.answers.VIEWS.get(name, "float32")
    role = {"role": "inout"} if dtype == "float32" else {"role": "out", "fill": 0}
    args = [
        {"name": "y", "dtype": dtype, "shape": [4 * corpus.ELEMENTS // np.dtype(dtype).itemsize], **role},
        *({"name": each, "dtype": "float32", "shape": [corpus.ELEMENTS]} for each in "ab"),
        *({"name": each, "dtype": "int32", "value": getattr(corpus.answers, each.upper())} for each in "ns"),
    ]
    keys = {"args": args, "launch": {"grid": 2, "block": corpus.answers.BLOCK}, "reference": None, "shapes": None}
    with Rig(project.spec("own.ptx", target="ptx", entry=name, **keys)) as rig:
        expect_what_the_emulator_gives(rig, plain := rig.build())
        assert objections(rig, [plain, *map(rig.build, plain.offered[::3])]) == []


@pytest.mark.parametrize(("name", "shape"), [("sgemm", {"M": 67, "N": 130, "K": 35}), ("reduce", {"N": 10_007})])
def test_the_shipped_kernels_agree_with_the_emulator(name, shape):
    with Rig(ROOT / f"configs/{name}_cuda.toml", shape) as rig:
        expect_what_the_emulator_gives(rig, rig.build())
        assert objections(rig, some_builds(rig, 6)) == []


_ALIGNED = {
    "matmul": {"M": 250, "N": 272, "K": 528},
    "conv2d": dict(zip("N C H W F R S stride pad".split(), (2, 32, 12, 12, 72, 3, 3, 1, 1), strict=True)),
}
GENERATED = [
    ("softmax", {"R": 9, "C": 197}),
    ("layer_norm", {"R": 7, "C": 768}),
    ("conv2d", dict(zip("N C H W F R S stride pad".split(), (2, 16, 13, 14, 24, 3, 3, 2, 1), strict=True))),
    *((name, {"M": 67, "N": 130, "K": 520}) for name in ("matmul", "matmul_fp16", "int6_int8", "int6_int4")),
    *((name, {"M": 2000, "N": 2504, "K": 520}) for name in ("matmul_fp16", "dense_gelu")),  # on sm_90, with wgmma
]


@pytest.mark.parametrize(("name", "shape"), share(GENERATED))
def test_generated_kernels_agree_with_the_evaluator(name, shape):
    with Rig(ROOT / f"configs/generated/{name}_cuda.toml", shape) as rig:
        assert objections(rig, some_builds(rig, 8)) == []


@pytest.mark.parametrize(
    ("op", "dtype"), share(itertools.product(_ALIGNED, ["bfloat16", "int8", *QUARTERS, "float32"]))
)
def test_each_type_of_product_agrees_with_the_evaluator(project, op, dtype):
    keys = {"name": op, "target": "cuda", "op": op, "dtype": dtype, "tf32": dtype == "float32"}
    with Rig(project.write("spec.toml", toml(keys | {"shapes": [_ALIGNED[op]]}))) as rig:
        assert objections(rig, some_builds(rig, 6)) == []


def run_model(folder, x):
    return farm.load(folder)(x)


@pytest.mark.parametrize(("options", "error"), [([], 1e-4), (["--int8", "x.npy"], 0.05)], ids=["float32", "int8"])
def test_a_compiled_model_agrees_with_onnx_runtime(project, options, error):
    widths, blocks, size = ([4], 0, 4) if IS_REHEARSAL else ([16, 32, 64], 3, 32)
    path = networks.residual_network(project.folder / "net.onnx", widths, blocks, size)
    np.save(project.folder / "x.npy", x := np.random.default_rng(0).normal(size=(2, 3, size, size)).astype(np.float32))
    project.farm("compile", path, "--to", "out", "--target", "cuda", *options)
    (expected,) = networks.runtime_session(path).run(None, {"image": x})
    assert np.linalg.norm(call_in({}, run_model, project.folder / "out", x) - expected) < error * np.linalg.norm(
        expected
    )


def test_a_kernel_that_needs_the_a_variant_runs(project):
    source = """__global__ void twice(float *y, const float *x) {
        asm volatile("wgmma.fence.sync.aligned;");
        if (int i = blockIdx.x * 128 + threadIdx.x; i < N) y[i] = 2 * x[i];
    }"""
    with Rig(own_spec(project, source)) as rig:
        if IS_REHEARSAL or rig.model.device.arch != "sm_90":
            pytest.skip("needs a real sm_90")
        assert rig.trial().status == "ok"
