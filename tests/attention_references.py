"""Dense attention on the CPU, against which the tiled entry points are tested."""

from itertools import pairwise

import torch


def offsets_of(lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int()


def softmax_attention(scores, value):
    """Returns the output and the log-sum-exp. A row of -inf gives zeros and -inf."""
    is_blind = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(is_blind, 0)
    out = scores.softmax(-1).masked_fill(is_blind, 0) @ value
    return out, scores.logsumexp(-1).masked_fill(is_blind[..., 0], -torch.inf)


def sequence_attention(query, key, value, window=(-1, -1), scale=None):
    """One sequence of [token, head, width], whose last query is at its last key."""
    group = query.size(1) // key.size(1)
    key, value = (x.repeat_interleave(group, 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * (scale or query.size(-1) ** -0.5)
    ahead = torch.arange(len(key)) - torch.arange(len(key) - len(query), len(key))[:, None]
    left, right = (torch.inf if reach < 0 else reach for reach in window)
    scores = scores.masked_fill((ahead < -left) | (ahead > right), -torch.inf)
    out, logsumexp = softmax_attention(scores, value.transpose(0, 1))
    return out.transpose(0, 1), logsumexp


def packed_attention(query, key, value, query_offsets, key_offsets, **options):
    spans = zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True)
    results = [
        sequence_attention(query[a:b], key[c:d], value[c:d], **options) for (a, b), (c, d) in spans
    ]
    outs, logsumexps = zip(*results, strict=True)
    return torch.cat(outs), torch.cat(logsumexps, 1)


def modded_attention(query, key, value, score_mod=None, mask_mod=None):
    """What `flex_attention` computes, for functions that also work on broadcast positions."""
    group = query.size(1) // key.size(1)
    key, value = (x.repeat_interleave(group, 1) for x in (key, value))
    scores = query @ key.mT * query.size(-1) ** -0.5
    positions = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    if score_mod:
        scores = score_mod(scores, *positions)
    if mask_mod:
        scores = scores.masked_fill(~mask_mod(*positions), -torch.inf)
    return softmax_attention(scores, value)
