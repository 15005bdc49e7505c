"""Attention in torch, a block of queries and keys at a time, so that the scores stay in the cache."""

import torch


def attention(q, k, v, *, QUERIES, KEYS):
    rows = []
    for block in (q * q.shape[-1] ** -0.5).split(QUERIES):
        top = block.new_full((len(block), 1), -torch.inf)
        total, weighted = torch.zeros_like(top), torch.zeros_like(block)
        for keys, values in zip(k.split(KEYS), v.split(KEYS), strict=True):
            scores = block @ keys.T
            earlier, top = top, torch.maximum(top, scores.amax(1, keepdim=True))
            weights, decay = (scores - top).exp_(), (earlier - top).exp_()
            total = total * decay + weights.sum(1, keepdim=True)
            weighted = torch.addmm(weighted * decay, weights, values)
        rows.append(weighted / total)
    return torch.cat(rows)


def reference(q, k, v):
    q, k, v = (torch.tensor(each, dtype=torch.float64) for each in (q, k, v))
    return torch.softmax(q @ k.T * q.shape[-1] ** -0.5, 1) @ v
