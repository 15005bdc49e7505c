"""The network of a checkpoint in the Chronos layout. It picks transforms, and knows nothing of parameters."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from ptxopt.actions import ACTIONS, STOP, allowed_after
from ptxopt.features import NAMES

_HIDDEN = 128


class Chronos(nn.Module):
    """The multilayer perceptron of a Chronos checkpoint, which scores the next PTX transform."""

    def __init__(self) -> None:
        super().__init__()
        sizes = [(len(NAMES) + 2 * len(ACTIONS), _HIDDEN), (_HIDDEN, _HIDDEN), (_HIDDEN, len(ACTIONS))]
        first, second, last = (nn.utils.skip_init(nn.Linear, *size) for size in sizes)  # type: ignore[no-untyped-call]
        # The identities stand where training has its dropouts, which gives the layers their keys.
        self.net = nn.Sequential(first, nn.ReLU(), nn.Identity(), second, nn.ReLU(), nn.Identity(), last)

    @torch.no_grad()
    def logits(self, features: Mapping[str, float], begun: Sequence[str]) -> NDArray[np.float32]:
        """Of all actions, unmasked."""
        allowed = (*allowed_after(begun), STOP)
        inputs = [features[name] for name in NAMES] + [name in each for each in (allowed, begun) for name in ACTIONS]
        logits: NDArray[np.float32] = self.net(torch.tensor(inputs, dtype=torch.float32)).nan_to_num().numpy()
        return logits
