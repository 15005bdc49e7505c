"""What a call's hooks, heuristics and grid come to, and what of them tells one version from another."""

import functools

import pytest

pytest.importorskip("triton")

import numpy as np
import torch
import triton
import triton.language as tl

from farm.triton.call import Call


@triton.jit
def fill(y, BLOCK: tl.constexpr):
    tl.store(y + tl.arange(0, BLOCK), 1)


def call_of(grid=(1,), hooks=(None, None), function=fill, **options):
    configs = [triton.Config({"BLOCK": 2**at}, pre_hook=hook) for at, hook in enumerate(hooks)]
    return Call(triton.autotune(configs, [], **options)(function), {}, (torch.ones(4),), {"grid": grid})


def invoked(call):
    return call.invocation(dict(zip(call.parameters, next(iter(call.listed)), strict=True)))


def test_a_hook_may_give_the_value_of_a_fill_by_name():
    (its,) = invoked(call_of(hooks=[lambda named: named["y"].fill_(value=3)])).fills
    assert np.float32(3).tobytes().hex() in vars(its).values()


def test_other_threads_can_launch_the_function_while_a_call_is_resolved():
    seen = []
    function = triton.heuristics({"unused": lambda _: seen.append(fill.run)})(fill)
    invoked(call_of(function=function, hooks=[lambda _: seen.append(fill.run)]))
    assert seen == [fill.run] * 2


def zeroing(name):
    return lambda named: named[name].zero_()


def blocks(n, divide=triton.cdiv):
    return lambda meta: (divide(n, meta["BLOCK"]),)


def test_the_revision_follows_the_code_of_the_grid_and_the_hooks_but_not_the_sizes():
    same = [
        call_of(blocks(10), [zeroing("y")] * 2),
        call_of(blocks(999), [zeroing("y")] * 3),
    ]
    others = [
        call_of(blocks(10, lambda a, b: a // b), [zeroing("y")] * 2),
        call_of(blocks(10, lambda a, b: a // b + 1), [zeroing("y")] * 2),
        call_of(functools.partial(lambda n, meta: (n,), 10), [zeroing("y")] * 2),
        call_of(functools.partial(lambda n, meta: (n + 1,), 10), [zeroing("y")] * 2),
        call_of(blocks(10), [zeroing("x")] * 2),
        call_of(blocks(10), [zeroing("y"), None]),
        call_of(blocks(10), [None, zeroing("y")]),
        call_of(blocks(10)),
        call_of(blocks(10), pre_hook=lambda named, reset_only=False: None),
        call_of(blocks(10), reset_to_zero=["y"]),
        call_of(),
    ]
    assert len({each.revision for each in same}) == 1
    assert len({each.revision for each in (*same, *others)}) == 1 + len(others)
