"""Checkpoints in the Chronos layout, with made-up weights."""

import torch

from ptxopt.actions import ACTIONS


def save(path, seed, favourites=()):
    """With `favourites`, it picks those in order and then stops."""
    generator, weights = torch.Generator().manual_seed(seed), {}
    for layer, shape in ((0, (128, 67)), (3, (128, 128)), (6, (21, 128))):
        weights[f"net.{layer}.weight"] = torch.randn(shape, generator=generator) / (1e4 if favourites else 20)
        weights[f"net.{layer}.bias"] = torch.randn(shape[0], generator=generator) / 20
    for place, name in enumerate([*favourites, "stop"] if favourites else []):
        weights["net.6.bias"][ACTIONS.index(name)] = 20 - 2 * place
    torch.save({"policy": weights, "epoch": 3, "eval_result": {"mean_improvement": 0.28}}, path)
    return weights
