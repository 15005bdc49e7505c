import kernelgen as kg


def Swish(x, beta=1.0):
    return kg.compute(x.shape, lambda *at: x[at] / (1 + kg.exp(-beta * x[at])))


def Shift(x, by, gain):
    rows, columns = x.shape
    arguments = [x, rows, columns, by, gain]
    return kg.external(
        arguments, [(x.shape, x.dtype)], c="shift.c:shift", cuda="shift.cu:shift", grid=rows, block=columns
    )
