"""Loaded kernels, the dispatcher and compiled models within a CUDA graph, and on torch's tensors."""

import ctypes
import gc
import importlib.util

import numpy as np
import pytest

import farm
from farm.targets.cuda.libcuda import DriverError
from tests.support import networks, standin
from tests.support.device import call_in, driver, new_stream, pointer, to_device, to_host
from tests.support.project import DOUBLE_ARGS

SOURCE = """
__constant__ float taps[4];
__device__ float offset;
__global__ void twice(float *y, const float *x, const float *more, double *sums) {
    int i = threadIdx.x;
    y[i] = taps[i % 4] * x[i] + more[i] + offset;
    sums[i] += x[i];
}"""
ARGS = [
    *DOUBLE_ARGS,
    {"name": "more", "dtype": "float32", "shape": ["N"]},
    {"name": "sums", "dtype": "float64", "shape": ["N"], "role": "out", "fill": 0.1},
    {"name": "taps", "dtype": "float32", "shape": [4], "symbol": True},
    {"name": "offset", "dtype": "float32", "value": 0.5, "symbol": True},
]
X, TAPS = np.arange(32, dtype=np.float32), np.array([2, 3, 4, 5], np.float32)


def exported(project, gpu):
    """Of two shapes, so that it has a dispatcher."""
    keys = {"args": ARGS, "shapes": [{"N": 32}, {"N": 64}], "launch": {"grid": 1, "block": "N"}, "transforms": False}
    project.write("own.cu", SOURCE)
    project.farm("tune", project.spec("own.cu", target="cuda", reference=None, **keys), env=gpu)
    project.farm("export", "twice", "--to", "out")
    return project.folder / "out"


def compiled(project, gpu):
    path = networks.residual_network(project.folder / "net.onnx", widths=[4], blocks=0, size=4)
    project.farm("compile", path, "--to", "model", "--target", "cuda", "--batch", 1, env=gpu)
    return project.folder / "model"


def replayed(stream, call, x, values):
    """What `call` returned while it was captured, after a launch of the graph with `x` changed to `values`."""
    returned = []
    graph = driver().capture(stream, lambda: returned.append(call()))
    gc.collect()
    _ = [np.full(size, np.nan, np.float32) for size in (1, 4, 32) * 50]  # they take the place of what was freed
    driver().upload(x.address, values)
    for _ in range(2):
        driver().launch_graph(graph, stream)
    driver().synchronize(stream)
    driver().destroy_graph(graph)
    return returned[0]


def capture_a_kernel(folder):
    stream, kernel = new_stream(), farm.load(folder)
    x, dispatch = to_device(0 * X, stream=stream), ctypes.CDLL(str(folder / "kernel.so")).twice_dispatch

    def loaded():
        more, taps = np.ones(32, np.float32), TAPS.copy()
        outputs = kernel(x, more, taps, 0.25)
        more[:] = taps[:] = np.nan
        return outputs

    y, sums = replayed(stream, loaded, x, X)
    assert (to_host(y) == np.tile(TAPS, 8) * X + 1.25).all()
    assert (to_host(sums) == X.astype(float) + 0.1).all()

    def dispatched():
        taps, buffers = TAPS + 1, map(pointer, (y, x, x, sums))
        status = dispatch(ctypes.c_int64(32), *buffers, taps.ctypes, ctypes.c_float(7), ctypes.c_void_p(stream))
        taps[:] = np.nan
        return status

    assert replayed(stream, dispatched, x, -X) == 0
    assert (to_host(y) == -np.tile(TAPS + 2, 8) * X + 7).all()


def test_a_loaded_kernel_and_the_dispatcher_are_captured(project, gpu):
    call_in(gpu, capture_a_kernel, exported(project, gpu))


def capture_a_model(folder):
    model, image = farm.load(folder), np.random.default_rng(0).normal(size=(2, 3, 4, 4)).astype(np.float32)
    expected, stream = model(image), new_stream()
    x = to_device(0 * image, stream=stream)
    assert (to_host(replayed(stream, lambda: model(x), x, image)) == expected).all()
    assert (model(image) == expected).all()


def test_a_compiled_model_is_captured(project, gpu):
    call_in(gpu, capture_a_model, compiled(project, gpu))


def break_the_rules():
    cuda, stream = driver(), new_stream()
    for forbidden in (lambda: cuda.synchronize(stream), lambda: cuda.allocate(8), lambda: cuda.synchronize(0)):
        with pytest.raises(DriverError) as refusal:
            cuda.capture(stream, forbidden)
        assert (refusal.value.code, refusal.value.__context__.code in (900, 906)) == (901, True)


def test_a_capture_refuses_what_it_cannot_record(gpu):
    call_in(gpu, break_the_rules)


def call_on_a_tracked_tensor(folder):
    import standin_tensors  # noqa: F401
    import torch

    model, image = farm.load(folder), np.ones((1, 3, 4, 4), np.float32)
    scores = model(torch.from_numpy(image).cuda().requires_grad_())
    assert (scores.is_cuda, scores.tolist()) == (True, model(image).tolist())


def test_a_model_takes_a_tensor_that_requires_grad(project):
    gpu = standin.environment()
    call_in(gpu, call_on_a_tracked_tensor, compiled(project, gpu))


def has_torch_with_cuda():
    return importlib.util.find_spec("torch") is not None and __import__("torch").cuda.is_available()


def use_with_torch(kernel_folder, model_folder):
    import torch

    kernel, model = farm.load(kernel_folder), farm.load(model_folder)
    x, image = (torch.rand(shape, device="cuda", requires_grad=True) for shape in ((32,), (2, 3, 4, 4)))

    def check(outputs, scores):
        torch.testing.assert_close(outputs[0], torch.as_tensor(np.tile(TAPS, 8) + 1).cuda() * x.detach() + 0.25)
        torch.testing.assert_close(outputs[1], x.detach().double() + 0.1)
        torch.testing.assert_close(scores.cpu(), torch.as_tensor(model(image.cpu())))

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = kernel(x, x, TAPS.copy(), 0.25), model(image)
    check(kernel(x, x, TAPS, 0.25), model(image))
    with torch.no_grad():
        x.uniform_(), image.uniform_()
    graph.replay()
    check(*captured)


@pytest.mark.gpu
def test_on_torch_tensors_and_in_a_torch_graph(project):
    if not call_in({}, has_torch_with_cuda):
        pytest.skip("needs torch's CUDA build")
    call_in({}, use_with_torch, exported(project, {}), compiled(project, {}))
