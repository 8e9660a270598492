"""Small functions that between them need every rule of padding."""

import torch
import torch.nn.functional as F


def shifted_loss(x):
    labels = torch.arange(x.size(0) * x.size(1), device=x.device).view(x.shape[:2]) % 5
    return F.cross_entropy(x[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), ignore_index=2)


def written_in_parts(x):
    y = x.new_zeros(3, 2 * x.size(1) + 3, 6)
    y[1:, 2 : 2 + x.size(1)] = x[:2]
    y[:, 1::2, 0] += 1
    return y


def convolved(x):
    weights = x[:, :4, :3].reshape(2, 6, 3)
    return F.max_pool1d(F.conv1d(x.transpose(1, 2), weights, padding=1), 2)


def attention(x):
    heads = x.unflatten(2, (2, 3)).transpose(1, 2)
    shared = heads[:, :1]
    return F.scaled_dot_product_attention(heads, shared, shared, is_causal=True, enable_gqa=True)


# Each function takes a tensor of shape [3, length, 6].
FUNCTIONS = {
    "statistics": lambda x: (x - x.mean(1, keepdim=True)) / x.std((0, 1)) + x.amax(),
    "softmax": lambda x: x.flatten(0, 1).softmax(0),
    "products": lambda x: x.flatten(0, 1).t() @ F.linear(x, x[0, :5] / 64).flatten(0, 1),
    "attention": attention,
    "shifted loss": shifted_loss,
    "cat": lambda x: torch.cat([x[:, -1:], x, x[:, 3:].flip(1)], 1),
    "pad": lambda x: F.pad(x, (0, 1, 2, -1), value=3),
    "slices": written_in_parts,
    "scan": lambda x: x.flatten(0, 1).cumsum(0),
    "order": lambda x: x.sort(1).values[:, -3:] + x.topk(3, 1).values + x.max(1, True).values,
    "indices": lambda x: x.flatten(0, 1)[x.flatten(0, 1).argmax(0)],
    "masks": lambda x: x[x[..., 0] > -10],
    "windows": convolved,
}
