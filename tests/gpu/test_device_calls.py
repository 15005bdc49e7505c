"""Where a loaded CUDA kernel gets its memory, and what it takes as `out`."""

import concurrent.futures
import importlib.util

import numpy as np
import pytest

import farm
from farm.targets.cuda.libcuda import Driver
from tests.support.device import IS_REHEARSAL, call_in, driver, new_stream, to_device, to_host
from tests.support.project import DOUBLE_ARGS

SOURCE = """__global__ void twice(float *y, const float *x, float *state, float *work, float gain) {
    int i = threadIdx.x;
    work[i] += gain * x[i], y[i] = work[i], state[i] += 1;
}"""
ARGS = [
    *DOUBLE_ARGS,
    {"name": "state", "dtype": "float32", "shape": ["N"], "role": "inout"},
    {"name": "work", "dtype": "float32", "shape": ["N"], "role": "scratch", "fill": 1},
    {"name": "gain", "dtype": "float32", "value": 2},
]
X = np.arange(32, dtype=np.float32)


def forbid_the_drivers_memory():
    Driver.allocate = Driver.borrowed = lambda *_: pytest.fail("it allocated from the driver")


def on_device_arrays(folder):
    stream = new_stream()
    x, state, y, other, *pool = (to_device(X, stream=stream) for _ in range(8))
    asked = []
    kernel = farm.load(folder, allocator=lambda *layout: asked.append(layout) or pool[len(asked) % 4])

    host = X.copy()
    assert kernel(X, X, out=(host, None))[1].tolist() == (X + 1).tolist()
    assert (host == 2 * X + 1).all()
    assert to_host(farm.load(folder)(x, other)[0]).tolist() == host.tolist()
    graph = driver().capture(stream, lambda: kernel(x, state, 5.0, out=(y, other)))
    driver().launch_graph(graph, stream)
    assert (to_host(y).tolist(), to_host(other).tolist()) == ((5 * X + 1).tolist(), (X + 1).tolist())

    forbid_the_drivers_memory()
    asked.clear()
    assert kernel(x, state, 3.0) == (pool[1], state)
    assert asked == [((32,), np.float32)] * 2
    assert (to_host(pool[1]).tolist(), to_host(state).tolist()) == ((3 * X + 1).tolist(), (X + 1).tolist())
    for inputs, out, cause in (
        ((x, state), (x, None), "y in out= and x must not overlap"),
        ((x, x), None, "state and x must not overlap"),
        ((x, state), (host, None), "y in out= lies on the host"),
    ):
        with pytest.raises(ValueError, match=cause):
            kernel(*inputs, out=out)
    with pytest.raises(ValueError, match="the allocator must give"):
        farm.load(folder, allocator=np.empty)(x, state)


def on_tensors(folder):
    import torch

    if IS_REHEARSAL:
        import standin_tensors  # noqa: F401
    kernel, host = farm.load(folder), torch.from_numpy(X)
    assert torch.equal(kernel(host, host)[0], 2 * host + 1)
    forbid_the_drivers_memory()
    x, state = host.cuda(), host.cuda()
    y, updated = kernel(x, state)
    assert (y.is_cuda, updated is state, y.tolist()) == (True, True, (2 * X + 1).tolist())
    operator = kernel.torch_op("farm_tests::on_gpu")
    y, updated = operator(torch.cat([x[:1], x])[1:], state, 3.0)
    assert [each.tolist() for each in (y, state, updated)] == [each.tolist() for each in (3 * X + 1, X + 1, X + 2)]
    for first, cause in (
        (host, "x lies on the host"),
        (x.repeat(2)[::2], "contiguous"),
        (x.repeat(2)[1:33], "16 bytes"),
    ):
        with pytest.raises(ValueError, match=cause):
            kernel(first, state)
    if not IS_REHEARSAL:
        compiled = torch.compile(lambda x: operator(x + 1, x)[0], fullgraph=True, mode="reduce-overhead")
        assert all(torch.equal(compiled(x + n), 2 * (x + n + 1) + 1) for n in range(4))
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            found = pool.map(lambda n: kernel(x, state, float(n))[0].tolist() == (n * X + 1).tolist(), range(400))
        assert all(found)


def test_memory_comes_from_the_callers_allocator(project, gpu):
    keys = {"args": ARGS, "shapes": [{"N": 32}], "launch": {"grid": 1, "block": "N"}, "transforms": False}
    project.write("own.cu", SOURCE)
    project.farm("tune", project.spec("own.cu", target="cuda", reference=None, **keys), env=gpu)
    assert project.json("export", "twice", "--to", "out")["header"] == "dispatch.h"
    call_in(gpu, on_device_arrays, project.folder / "out")
    if not importlib.util.find_spec("torch"):
        pytest.skip("the rest needs torch")
    call_in(gpu, on_tensors, project.folder / "out")
