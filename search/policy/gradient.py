"""Group-relative policy gradient on log speed-up. A run and `farm train` both learn by it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from farm.search.policy.network import PolicyNetwork

# How many nats likelier a candidate should become for each standard deviation of advantage.
_GREED = 3.0
# All that is slower than this share of its group is equally bad: how bad is of no use in finding the best.
_FLOOR = 0.4


def advantages(times_ms: Sequence[float | None]) -> Tensor:
    """Each log speed-up relative to its group's, which cancels the time that the speed-ups are figured from."""
    rewards = -np.log(np.array([np.nan if time_ms is None else time_ms for time_ms in times_ms]))
    if np.isnan(rewards).all():
        return torch.zeros(len(rewards))
    floor = np.nanquantile(rewards, _FLOOR)
    floored = np.maximum(rewards, floor)
    rewards = np.where(np.isnan(rewards), floor - (np.nanstd(floored) or 1) / 2, floored)
    return torch.from_numpy((rewards - rewards.mean()) / (rewards.std() + 1e-3)).float()


def loss(log_probabilities: Tensor, advantage: Tensor, anchor: Tensor | float = 0) -> Tensor:
    """For one group. `anchor` is each episode's log probability under the policy that this one should stay near.

    The distance from the anchor is charged to the reward, and the group's mean is the baseline. The gradient
    then vanishes just where the policy is the anchor times exp(greed x advantage), whoever drew the group. So
    trials that another strategy proposed, or an earlier policy, need no importance weights.
    """
    charged = _GREED * advantage - (log_probabilities.detach() - anchor)
    return -((charged - charged.mean()) * log_probabilities).mean()


def optimizer(network: PolicyNetwork, rate: float, decay: float = 0) -> torch.optim.Optimizer:
    return torch.optim.AdamW(network.parameters(), rate, weight_decay=decay, fused=True)
