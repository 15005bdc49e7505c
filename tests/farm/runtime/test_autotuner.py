"""The wrapper of `Autotuner.run` beside Triton's own, on a kernel that only notes its launches."""

import numpy as np
import pytest

triton = pytest.importorskip("triton")

from farm.runtime import autotuner  # noqa: E402


def launches(monkeypatch):
    """Of one script. The fastest block is the one nearest to `n`."""
    seen = []

    @triton.jit
    def kernel(x, n, block):
        pass

    def run(x, n, *, block, **options):
        seen.append((x.dtype, n, block))

    def bench(call, quantiles):
        call()
        return [abs(seen[-1][1] - seen[-1][2])] * len(quantiles)

    monkeypatch.setattr(kernel, "run", run)
    tuned = triton.autotune([triton.Config({"block": each}) for each in (8, 64)], ["n"], do_bench=bench)(kernel)
    for change in (
        None,
        tuned.cache.clear,
        tuned.configs.pop,
        lambda: tuned.configs.insert(0, triton.Config({"block": 2})),
    ):
        if change:
            change()
        for x in (np.ones(1), np.ones(1, np.int8)) * 2:
            for n in (7, 70):
                tuned[(1,)](x, n), tuned[(1,)](x, n=n), tuned[(1,)](x=x, n=n)
                seen.append(tuned.best_config.kwargs)
    return seen


@pytest.mark.parametrize("needs_a_choice", [False, True])
def test_where_no_chooser_answers_a_script_launches_what_it_would_have(monkeypatch, needs_a_choice):
    monkeypatch.setattr(triton.runtime.Autotuner, "run", autotuner._tritons_run)
    for name, empty in (("_choosers", {}), ("_choices", {}), ("_minding_all", set())):
        monkeypatch.setattr(autotuner, name, empty)
    tritons = launches(monkeypatch)
    autotuner.add_chooser(lambda *_: None, 0, needs_a_choice)
    assert launches(monkeypatch) == tritons
