"""Specs in a project's folder, for the faulty C kernel and for CUDA kernels."""

import functools

FAULTS = {
    "none": ("ok", None),
    "floods": ("ok", None),
    "daemon": ("ok", None),
    "syntax": ("compile_error", "faulty.c:37:2: error: #error this config is no good"),
    "undefined_function": ("compile_error", "nowhere"),
    "compiler_hangs": ("timeout", "the compiler did not finish within 3 s"),
    "hangs": ("timeout", "did not finish within 1 s"),
    "endless_flood": ("timeout", "did not finish"),
    "segfault": ("crash", "SIGSEGV"),
    "later_crash": ("crash", "SIGSEGV"),
    "far_overrun": ("crash", "SIGSEGV"),
    "exits": ("crash", "exit(0)"),
    "asserts": ("crash", "Assertion"),
    "kills_itself": ("crash", "SIGKILL"),
    "half": ("wrong_result", "y[500] was not written"),
    "not_a_number": ("wrong_result", "y[7] is nan"),
    "slightly_off": ("wrong_result", "1 of 1000 elements differ"),
    "accumulates": ("wrong_result", "1000 of 1000"),
    "works_once": ("wrong_result", "y[0] was not written"),
    "overrun": ("wrong_result", "past the end of the buffer y"),
    "copies_too_many": ("wrong_result", "past the end of the buffer y"),
    "adds_zero_beyond": ("wrong_result", "past the end of the buffer y"),
    "underrun": ("wrong_result", "before the start of the buffer y"),
    "reads_beyond": ("wrong_result", "y[0] is nan"),
    "alters_input": ("wrong_result", "altered the input x[5]"),
}
LAUNCH = {"grid": ["ceil_div(N, 128)"], "block": [128], "shared_bytes": 512}
MIXED = """
    __constant__ float taps[4];
    __device__ int offset;
    __global__ void twice(signed char small, double *y, short middle, double wide) {
        y[threadIdx.x] += taps[threadIdx.x] * wide + small + middle + offset;
    }"""
MIXED_ARGS = [
    {"name": "small", "dtype": "int8", "value": -3},
    {"name": "y", "dtype": "float64", "shape": [4], "role": "inout"},
    {"name": "taps", "dtype": "float32", "shape": [4], "symbol": True},
    {"name": "middle", "dtype": "int16", "value": 300},
    {"name": "offset", "dtype": "int32", "value": 7, "symbol": True},
    {"name": "wide", "dtype": "float64", "value": 0.5},
]


def faulty_spec(project, faults=tuple(FAULTS), **keys):
    return project.spec("faulty.c", params={"FAULT": faults}, measure={"timeout_s": 1, "build_timeout_s": 3}, **keys)


def gpu_spec(project, faults=("none",), **keys):
    usual = {"target": "cuda", "params": {"FAULT": faults}, "launch": LAUNCH, "measure": {"timeout_s": 30}}
    return project.spec("gpu.cu", **usual | keys)


def own_kernel(project, source, reference=None, kernel="own.c", **keys):
    project.write(kernel, source)
    if reference:
        project.write("own.py", f"import numpy as np\ndef f(**a):\n    return {reference}\n")
        keys["reference"] = "own.py:f"
    return project.spec(kernel, **keys)


own_spec = functools.partial(own_kernel, kernel="own.cu", target="cuda", launch=LAUNCH)


def mixed_spec(project, **keys):
    reference = "a['y'] + a['taps'].astype(float) * 0.5 + 304"
    return own_spec(project, MIXED, reference, args=MIXED_ARGS, launch={"grid": 1, "block": 4}, **keys)


def split_k_spec(project, fill=0, **keys):
    """It has several launches, a scratch array, a nested struct with a pointer in it, and a null pointer."""
    size = [{"name": name, "dtype": "int32", "value": value} for name, value in (("rows", "M"), ("columns", "K"))]
    fields = [
        {"name": "unused", "dtype": "int8", "value": 1},
        {"name": "a", "dtype": "float32", "shape": ["M", "K"]},
        {"name": "size", "fields": size},
        {"name": "gain", "dtype": "float32", "value": 1.5},
    ]
    args = [
        {"name": "y", "dtype": "float32", "shape": ["M"], "role": "out"},
        {"name": "p", "fields": fields},
        {"name": "x", "dtype": "float32", "shape": ["K"]},
        {"name": "bias", "null": True},
        {"name": "parts", "dtype": "float32", "shape": ["SPLIT * (SPLIT > 1)", "M"], "role": "scratch", "fill": fill},
    ]
    launches = [
        {"entry": "whole", "args": ["y", "p", "x", "bias"], "grid": 1, "block": "M", "when": "SPLIT == 1"},
        {"entry": "split", "args": ["parts", "p", "x"], "grid": [1, "SPLIT"], "block": "M", "when": "SPLIT > 1"},
        {
            "entry": "merge<SPLIT>",
            "args": ["y", "parts", "p.gain", "bias"],
            "grid": 1,
            "block": "M",
            "when": "SPLIT > 1",
        },
    ]
    project.write(
        "own.py",
        "def f(p, x, bias):\n    assert bias is None and p.size.rows == len(p['a'])\n    return p.gain * p.a @ x\n",
    )
    usual = {"target": "cuda", "entry": None, "reference": "own.py:f", "shapes": [{"M": 32, "K": 64}], "args": args}
    usual |= {"params": {"SPLIT": [1, 2, 8], "FAULT": [0, 1]}, "launches": launches, "transforms": False}
    return project.spec("split_k.cu", **usual | keys)
