"""What each of the sound kernels computes."""

import numpy as np

from farm.workers.arrays import Array


def largest(x: Array) -> Array:
    return np.asarray(x.max())


def smallest(x: Array) -> Array:
    return np.asarray(x.min())


def where_largest(x: Array) -> Array:
    return np.asarray(x.argmax())


def softmax(x: Array) -> Array:
    powers = np.exp(x.astype(float) - x.max())
    return np.asarray(powers / powers.sum())


def rms_norm(x: Array) -> Array:
    return np.asarray(x / np.sqrt(np.mean(x.astype(float) ** 2) + 1e-6))


def sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x.astype(float))))


def shrink(x: Array) -> Array:
    return np.asarray(np.sign(x) * np.maximum(np.abs(x) - 1.5, 0))


def relu6(x: Array) -> Array:
    return x.clip(0, 6)


def sign(x: Array) -> Array:
    return np.asarray(np.sign(x))


def pixel_sum(x: Array) -> Array:
    return np.asarray(x[:256].sum())


def magnitudes(x: Array) -> Array:
    return np.asarray(np.abs(x.astype(int)))


def brighten(x: Array) -> Array:
    return np.asarray(np.minimum(x.astype(int) + 40, 255))


def total(x: Array) -> Array:
    return np.asarray(x.sum(dtype=float))


def wide_sum(x: Array) -> Array:
    return np.asarray(x.sum(dtype=np.int64))


def histogram(x: Array) -> Array:
    return np.bincount(x, minlength=256)


def squares(x: Array) -> Array:
    return np.asarray(x.astype(int) ** 2)


brightest, counts = largest, histogram
