"""An operator with each kind of dtype, whose tensors have names that OpenCL C or Metal keeps for itself."""

import kernelgen as kg


def every_dtype(widest):
    kinds = {"local": "bool", "device": "int64", "half": "float16", "uint4": "bfloat16", "thread": "uint8"}
    flag, large, half, brain, byte = (kg.placeholder((9, 40), dtype, name=name) for name, dtype in kinds.items())
    r = kg.reduce_axis(9)
    sums = kg.compute((40,), lambda c: kg.sum(kg.cast(half[r, c], widest) * kg.cast(brain[r, c], widest), r))
    k = kg.reduce_axis(40)
    outputs = [
        kg.compute((9,), lambda i: kg.sum(kg.erf(sums[k]) * kg.cast(half[i, k], widest), k), name="kernel"),
        kg.compute((9, 40), lambda *i: kg.where(flag[i], large[i] * 2**40 // 7, -(2**62)), name="global"),
        kg.compute((9, 40), lambda *i: byte[i] + 200 < 100, name="constant"),
        kg.compute((9, 40), lambda *i: kg.cast(kg.tanh(half[i]) * 1000, "float16"), name="barrier"),
    ]
    return [flag, large, half, brain, byte, *outputs]
