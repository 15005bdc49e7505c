"""Answers for clusters.cu."""

import numpy as np


def rotated(x):
    """Of `grid_sync`."""
    return np.roll(x, -3, axis=0) + 3


def both(x):
    """Of `pass_on` in clusters of four, and then `grid_sync`."""
    return rotated(np.roll(x.reshape(-1, 4, 64), -1, axis=1).reshape(x.shape))
