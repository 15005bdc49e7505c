"""Calls other people's Triton kernels at small sizes, and compares with torch: `farm check THIS -- FOLDER OUT NAME...`.

It writes to OUT, as JSON, each case's error: the largest, over its outputs and gradients, as a share of its tolerance.
For a case that raises an error, it writes the error.
"""

import ast
import importlib
import json
import sys
import traceback
from pathlib import Path

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def definitions(path, wanted):
    """Runs a file's own text up to the statement that defines `wanted`, and what defines functions after it.

    Tutorials go on to time their kernels at full size, and vLLM's imports need its compiled extension.
    """
    scope, is_defined = {"__name__": path.stem, "triton": triton, "tl": tl, "torch": torch}, False
    for node in ast.parse(path.read_text()).body:
        is_kernel = "triton.jit" in map(ast.unparse, getattr(node, "decorator_list", ()))
        is_demonstration = "tabulate" in ast.unparse(node) or "vllm" in path.parts
        if is_kernel or not (is_defined or is_demonstration):
            exec(compile(ast.Module([node], []), str(path), "exec"), scope)
        is_defined = wanted in scope
    return scope[wanted]


def tutorial(number, wanted):
    return definitions(next((FOLDER / "tutorials").glob(f"{number:02}-*.py")), wanted)


def liger(module, name):
    return getattr(importlib.import_module(f"liger_kernel.ops.{module}"), f"Liger{name}Function").apply


def fla(module, name):
    return getattr(importlib.import_module(f"fla.{module}"), name)


def random(*shape, dtype=torch.float32):
    return torch.randn(*shape, device="cuda").to(dtype)


def error(theirs, ours, *inputs, tolerance=1e-4, gradients=True):
    """`ours` is torch's, in float64. Each gets copies, since some kernels work in place."""
    results = []
    for function, dtype in ((theirs, None), (ours, torch.float64)):
        leaves = [each.to(dtype or each.dtype, copy=True).requires_grad_(gradients) for each in inputs]
        outputs = function(*(each.clone() for each in leaves))
        outputs = [each for each in (outputs if isinstance(outputs, tuple) else [outputs]) if each is not None]
        results.append([each.detach().double().clone() for each in outputs])
        if gradients:
            torch.manual_seed(1)
            torch.autograd.backward(outputs, [torch.randn(each.shape, device="cuda").to(each) for each in outputs])
            results[-1] += [each.grad.double() for each in leaves]
    shares = [(got - wanted).abs().max() / wanted.abs().max() for got, wanted in zip(*results, strict=True)]
    return float(torch.stack(shares).nan_to_num(1e9).max() / tolerance)


@case
def tutorial_add():
    return error(tutorial(1, "add"), torch.add, random(3000), random(3000), gradients=False)


@case
def tutorial_softmax():
    return error(tutorial(2, "softmax"), lambda x: x.softmax(1), random(7, 781), gradients=False)


@case
def tutorial_matmul():
    a, b = random(70, 80, dtype=torch.half), random(80, 48, dtype=torch.half)
    return error(tutorial(3, "matmul"), torch.matmul, a, b, tolerance=2e-3, gradients=False)


@case
def tutorial_dropout():
    x, seeded = random(3000), tutorial(4, "seeded_dropout")
    keep, given = seeded(x, 0.25, 7) != 0, tutorial(4, "dropout")
    assert abs(keep.float().mean() - 0.75) < 0.03

    def both(x):
        return seeded(x, 0.25, 7), given(x, keep.int(), 0.25)

    return error(both, lambda x: (x * keep / 0.75,) * 2, x, gradients=False)


@case
def tutorial_layer_norm():
    """With more rows than locks, so that blocks add to each other's sums."""
    theirs, inputs = tutorial(5, "layer_norm"), (random(300, 520), random(520), random(520))
    return error(lambda x, w, b: theirs(x, (520,), w, b, 1e-5), lambda x, w, b: F.layer_norm(x, (520,), w, b), *inputs)


@case
def tutorial_attention():
    theirs, inputs = tutorial(6, "attention"), [random(1, 1, 128, 32, dtype=torch.half) for _ in range(3)]

    def ours(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.2)

    return error(lambda q, k, v: theirs(q, k, v, True, 0.2, False), ours, *inputs, tolerance=5e-3)


@case
def vllm_fused_moe():
    kernel = definitions(FOLDER / "vllm/model_executor/layers/fused_moe/fused_moe.py", "fused_moe_kernel")
    tokens, experts, top, n, k, rows = 19, 4, 2, 48, 80, 16
    weights, chosen = random(tokens, experts).softmax(1).topk(top)
    slots, owners = [], []
    for expert in range(experts):
        its = (chosen.flatten() == expert).nonzero().flatten().tolist()
        slots += its + [tokens * top] * (-len(its) % rows)
        owners += [expert] * triton.cdiv(len(its), rows)

    def theirs(a, b):
        c, (sorted_ids, ids, count) = (
            a.new_empty(tokens, top, n),
            (torch.tensor(each).int().cuda() for each in (slots, owners, [len(slots)])),
        )
        given = {"a_ptr": a, "b_ptr": b, "c_ptr": c, "topk_weights_ptr": weights, "sorted_token_ids_ptr": sorted_ids}
        given |= {"expert_ids_ptr": ids, "num_tokens_post_padded_ptr": count, "num_valid_tokens": tokens * top}
        given |= {"N": n, "K": k, "EM": len(slots), "stride_am": k, "stride_ak": 1, "stride_cm": n, "stride_cn": 1}
        given |= {"stride_be": n * k, "stride_bn": k, "stride_bk": 1, "top_k": top, "compute_type": tl.bfloat16}
        given |= {
            "BLOCK_SIZE_M": rows,
            "BLOCK_SIZE_N": 32,
            "BLOCK_SIZE_K": 32,
            "GROUP_SIZE_M": 2,
            "MUL_ROUTED_WEIGHT": True,
        }
        unused = {
            name: None if name.endswith(("_ptr", "_desc")) else int(name == "SPLIT_K") for name in kernel.arg_names
        }
        kernel[(len(owners) * triton.cdiv(n, 32),)](**unused | given)
        return c

    def ours(a, b):
        return torch.einsum("tk,tenk,te->ten", a, b[chosen], weights.double())

    a, b = random(tokens, k, dtype=torch.bfloat16), random(experts, n, k, dtype=torch.bfloat16)
    return error(theirs, ours, a, b, tolerance=1e-2, gradients=False)


def rms(x, w):
    return F.rms_norm(x, w.shape, w, 1e-6)


@case
def liger_rms_norm():
    return error(lambda x, w: liger("rms_norm", "RMSNorm")(x, w, 1e-6), rms, random(6, 100), random(100))


@case
def liger_fused_add_rms_norm():
    theirs, inputs = liger("fused_add_rms_norm", "FusedAddRMSNorm"), (random(6, 100), random(6, 100), random(100))
    return error(lambda x, r, w: theirs(x, r, w, 1e-6), lambda x, r, w: (rms(x + r, w), x + r), *inputs)


@case
def liger_layer_norm():
    theirs, inputs = liger("layer_norm", "LayerNorm"), (random(6, 100), random(100), random(100))
    return error(lambda *each: theirs(*each, 1e-5), lambda x, w, b: F.layer_norm(x, (100,), w, b), *inputs)


@case
def liger_group_norm():
    theirs, inputs = liger("group_norm", "GroupNorm"), (random(2, 6, 40), random(6), random(6))
    return error(lambda *each: theirs(*each, 6, 3, 1e-5), lambda x, w, b: F.group_norm(x, 3, w, b), *inputs)


@case
def liger_softmax():
    return error(liger("softmax", "Softmax"), lambda x: x.softmax(-1), random(6, 100))


@case
def liger_swiglu():
    inputs = [random(6, 100, dtype=torch.bfloat16) for _ in range(2)]
    return error(liger("swiglu", "SiLUMul"), lambda a, b: F.silu(a) * b, *inputs, tolerance=2e-2)


@case
def liger_geglu():
    return error(
        liger("geglu", "GELUMul"), lambda a, b: F.gelu(a, approximate="tanh") * b, random(6, 100), random(6, 100)
    )


@case
def liger_relu_squared():
    return error(liger("relu_squared", "ReLUSquared"), lambda x: x.relu() ** 2, random(6, 100))


@case
def liger_rope():
    angles = random(1, 5, 8).repeat(1, 1, 2)
    cos, sin = angles.cos(), angles.sin()

    def ours(*heads):
        return tuple(x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin for x in heads)

    return error(lambda q, k: liger("rope", "Rope")(q, k, cos, sin), ours, random(2, 3, 5, 16), random(2, 2, 5, 16))


@case
def liger_cross_entropy():
    theirs, labels = liger("cross_entropy", "CrossEntropy"), torch.tensor([3, -100, 99, 0, 41], device="cuda")
    return error(lambda x: theirs(x, labels, None)[0], lambda x: F.cross_entropy(x, labels), random(5, 100))


@case
def liger_kl_div():
    theirs, target = liger("kl_div", "KLDivLoss"), random(5, 100).softmax(1)

    def ours(x):
        return F.kl_div(x, target.double(), reduction="batchmean")

    return error(lambda x: theirs(x, target), ours, random(5, 100).log_softmax(1))


@case
def liger_tvd():
    theirs, target = liger("tvd", "TVDLoss"), random(5, 100).softmax(1)
    return error(lambda x: theirs(x, target), lambda x: (x - target).abs().sum() / 10, random(5, 100).softmax(1))


@case
def liger_jsd():
    theirs, target = liger("jsd", "JSD"), random(5, 100).log_softmax(1)

    def ours(x):
        middle = ((x.exp() + target.exp()) / 2).log()
        return sum((each.exp() * (each - middle)).sum() for each in (x, target)) / 10

    return error(lambda x: theirs(x, target), ours, random(5, 100).log_softmax(1))


@case
def liger_dyt():
    inputs = random(6, 100), random(1), random(100), random(100)
    return error(liger("dyt", "DyT"), lambda x, alpha, gamma, beta: gamma * (alpha * x).tanh() + beta, *inputs)


def recurrence(step, q, v):
    """Linear attention, one token at a time. Tensors are (batch, time, head, feature)."""
    state, outputs = q.new_zeros(q.shape[0], q.shape[2], q.shape[3], v.shape[3]), []
    for at in range(q.shape[1]):
        state = step(state, at)
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, at], state) * q.shape[3] ** -0.5)
    return torch.stack(outputs, 1)


def gated(q, k, v, g):
    decay = g.exp().reshape(*g.shape[:3], -1, 1)
    return recurrence(lambda state, at: state * decay[:, at] + k[:, at, ..., None] * v[:, at, :, None], q, v)


def delta(q, k, v, beta):
    def step(state, at):
        change = beta[:, at, :, None] * (v[:, at] - torch.einsum("bhk,bhkv->bhv", k[:, at], state))
        return state + k[:, at, ..., None] * change[:, :, None]

    return recurrence(step, q, v)


def heads(length, dtype=torch.float32):
    return [random(1, length, 2, 16, dtype=dtype) for _ in range(3)]


@case
def fla_recurrent_gla():
    return error(fla("ops.gla", "fused_recurrent_gla"), gated, *heads(9), F.logsigmoid(random(1, 9, 2, 16)))


@case
def fla_chunk_simple_gla():
    inputs = *heads(70, torch.half), F.logsigmoid(random(1, 70, 2))
    return error(fla("ops.simple_gla", "chunk_simple_gla"), gated, *inputs, tolerance=5e-3, gradients=False)


@case
def fla_recurrent_delta_rule():
    q, k, v = heads(9)
    inputs = q, F.normalize(k, dim=-1), v, random(1, 9, 2).sigmoid()
    return error(fla("ops.delta_rule", "fused_recurrent_delta_rule"), delta, *inputs)


@case
def fla_recurrent_hgrn():
    def ours(x, g):
        states = [x[:, 0]]
        for at in range(1, x.shape[1]):
            states.append(g[:, at].exp() * states[-1] + x[:, at])
        return torch.stack(states, 1)

    return error(fla("ops.hgrn", "fused_recurrent_hgrn"), ours, random(2, 9, 40), F.logsigmoid(random(2, 9, 40)))


@case
def fla_cumsum():
    def ours(g):
        return torch.cat([each.cumsum(1) for each in g.split(16, 1)], 1)

    return error(lambda g: fla("ops.utils", "chunk_local_cumsum")(g, 16), ours, random(2, 40, 3), gradients=False)


@case
def fla_l2norm():
    return error(fla("modules.norm.l2norm", "l2norm"), lambda x: F.normalize(x, dim=-1), random(20, 24))


@case
def fla_logsumexp():
    return error(fla("ops.utils", "logsumexp_fwd"), lambda x: x.logsumexp(-1), random(5, 100), gradients=False)


if __name__ == "__main__":
    FOLDER, errors = Path(sys.argv[1]).resolve(), {}
    sys.path.append(str(FOLDER))
    for name in (name for name in CASES if name.startswith(tuple(sys.argv[3:]) or "")):
        torch.manual_seed(0)
        try:
            errors[name] = CASES[name]()
        except Exception as failure:
            traceback.print_exc()
            errors[name] = f"{type(failure).__name__}: {str(failure).strip().splitlines()[-1:]}"
        Path(sys.argv[2]).write_text(json.dumps(errors))
