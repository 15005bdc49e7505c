"""What the kernels in this folder must compute, in NumPy and in double precision."""

import numpy as np


def matmul(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    return A.astype(np.float64) @ B.astype(np.float64)


def stencil(src: np.ndarray) -> np.ndarray:
    """The mean of each point and its four neighbours. `src` has a halo of one point all round."""
    grid = src.astype(np.float64)
    return (grid[1:-1, 1:-1] + grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]) / 5


def total(x: np.ndarray) -> np.ndarray:
    return x.sum(dtype=np.float64, keepdims=True)


def matvec(A: np.ndarray, x: np.ndarray) -> np.ndarray:
    return matmul(A, x)


def transpose(A: np.ndarray) -> np.ndarray:
    return A.T


def correlate(x: np.ndarray, taps: np.ndarray) -> np.ndarray:
    return np.correlate(x.astype(np.float64), taps)
