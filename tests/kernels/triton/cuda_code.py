"""What scripts do around their kernels. Every assertion also holds with a real GPU."""

import io
import threading

import numpy as np
import torch
import triton
import triton.language as tl
from torch.utils.checkpoint import checkpoint

DEVICE = triton.runtime.driver.active.get_active_torch_device()


@triton.autotune([triton.Config({"BLOCK": 32}, num_warps=1), triton.Config({"BLOCK": 64}, num_warps=1)], key=[])
@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)


@triton.jit
def firsts(table, out):
    row = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.program_id(0), tl.load(row))


def doubled(x):
    assert x.is_cuda and x.device == DEVICE and x.device.type == "cuda" and x.get_device() == 0
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    with torch.cuda.device(x.device):
        double[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x.contiguous(), out, x.numel())
    return out


class Double(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(ctx, x):
        assert x.dtype == torch.float32
        return doubled(x)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, gradient):
        return doubled(gradient) + torch.zeros(1, device="cuda")


@torch.library.custom_op("script::double", mutates_args=(), device_types="cuda")
def operator(x: torch.Tensor) -> torch.Tensor:
    return doubled(x)


assert torch.cuda.is_available() and torch.cuda.device_count() >= 1
assert torch.cuda.get_device_capability()[0] == torch.cuda.get_device_properties(0).major

host = torch.arange(100.0)
x = host.cuda()
back = x.cpu()
x += 1
assert host[0] == back[0] == 0 and not (host.is_cuda or back.is_cuda or torch.from_numpy(np.ones(1)).is_cuda)
assert x.to("cuda") is x and host.to(x).is_cuda and host.to(DEVICE, torch.half).is_cuda and x[3:].sum().is_cuda
torch.testing.assert_close(doubled(x), 2 * x)
torch.testing.assert_close(operator(x), 2 * x)

draws = [torch.rand(3, device="cuda", generator=torch.Generator("cuda").manual_seed(1)) for _ in range(2)]
torch.cuda.manual_seed_all(2)
draws.append(torch.rand(3, device=0))
torch.manual_seed(2)
assert torch.equal(*draws[:2]) and torch.equal(draws[2], torch.rand(3, device="cuda:0"))

layer = torch.nn.Linear(4, 100).to("cuda")
optimizer = torch.optim.SGD(layer.parameters(), 0.1)
with torch.autocast("cuda"):
    hidden = layer(torch.ones(1, 4, device="cuda"))
    assert hidden.dtype == torch.float16
    loss = Double.apply(hidden).sum()
loss.backward()
assert layer.bias.grad.is_cuda and (layer.bias.grad == 2).all()
optimizer.step()
checkpoint(layer, torch.ones(1, 4, device="cuda"), use_reentrant=False).sum().backward()
torch.save(layer.bias.detach(), saved := io.BytesIO())
assert torch.load(io.BytesIO(saved.getvalue()), map_location="cuda").is_cuda

with torch.device("cuda"):
    rows = [torch.full((5,), float(at)) for at in range(3)]
    out = torch.empty(3)
    firsts[(3,)](torch.tensor([row.data_ptr() for row in rows]), out)
assert out.is_cuda and out.tolist() == [0, 1, 2]

start, end, results = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True), []
with torch.cuda.stream(torch.cuda.Stream()):
    start.record()
    (thread := threading.Thread(target=lambda: results.append(doubled(torch.ones(100, device="cuda"))))).start()
    thread.join()
    end.record()
torch.cuda.synchronize()
torch.cuda.memory.reset_peak_memory_stats()
assert torch.cuda.memory.max_memory_allocated() == torch.cuda.max_memory_allocated()
assert start.elapsed_time(end) > 0 and results[0].sum() == 200
assert min(triton.testing.do_bench(lambda: doubled(x), quantiles=[0.5, 0.2])) > 0
print("all as on a GPU")
