"""The reference of convolution.toml."""

from typing import Any

import numpy as np


def convolve(image: Any, unused: Any, d_filter: Any) -> Any:
    rows, columns = d_filter.shape
    spectrum = np.fft.rfft2(image.astype(np.float64)) * np.fft.rfft2(
        d_filter[::-1, ::-1].astype(np.float64), image.shape
    )
    return np.fft.irfft2(spectrum, image.shape)[rows - 1 :, columns - 1 :]
