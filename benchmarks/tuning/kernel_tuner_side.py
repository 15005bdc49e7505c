"""Kernel Tuner's side of versus_kernel_tuner.py, as a process of its own: a job in, the winning config out."""

import json
import sys
from pathlib import Path

import kernel_tuner
import numpy as np

# Its C back end compiles with g++, and takes the time from the kernel's return value.
_TIMED = """
#include <time.h>
extern "C" float timed(float *out, float *a, float *b) {
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    work(out, a, b);
    clock_gettime(CLOCK_MONOTONIC, &end);
    return (end.tv_sec - start.tv_sec) * 1e3f + (end.tv_nsec - start.tv_nsec) * 1e-6f;
}
"""


def main() -> None:
    job = json.loads(sys.argv[1])
    size = job["size"]
    a, b = np.random.default_rng(0).uniform(-1, 1, (2, size, size)).astype(np.float32)
    expected = a @ b if job["name"] == "tiled_matmul" else a + b.T
    results, _ = kernel_tuner.tune_kernel(
        "timed",
        Path(job["source"]).read_text() + _TIMED,
        size,
        [np.zeros_like(a), a, b],
        job["params"],
        answer=[expected, None, None],
        atol=1e-3,
        lang="C",
        compiler_options=["-O3", "-march=native", f"-DSIZE={size}"],
        cache="cache.json",
        quiet=True,
    )
    best = min(results, key=lambda result: result["time"])
    print(json.dumps({"tried": len(results), "config": {name: best[name] for name in job["params"]}}))


if __name__ == "__main__":
    main()
