"""A mixture-of-experts layer whose experts are divided among the ranks."""

import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PretrainedConfig


class Experts(nn.Module):
    """Every rank gathers the tokens of all ranks, so that no shape depends on the routing."""

    def __init__(self, config: PretrainedConfig) -> None:
        super().__init__()
        rank, self.ranks = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        )
        count, rest = divmod(config.num_experts, self.ranks)
        if rest:
            sys.exit(f"{config.num_experts} experts cannot be divided among {self.ranks} ranks")
        self.own = range(rank * count, (rank + 1) * count)
        self.per_token, self.normalizes = config.num_experts_per_tok, config.norm_topk_prob
        self.gate = nn.Linear(config.hidden_size, config.num_experts, bias=False)
        width, inner = config.hidden_size, config.moe_intermediate_size
        self.gate_proj = nn.Parameter(torch.empty(count, inner, width))
        self.up_proj = nn.Parameter(torch.empty(count, inner, width))
        self.down_proj = nn.Parameter(torch.empty(count, width, inner))

    def forward(self, x: Tensor) -> Tensor:
        if self.ranks == 1:
            return self._apply_own(x.flatten(0, 1)).view_as(x)
        tokens = collectives.all_gather_single(x.flatten(0, 1), 0, dist.group.WORLD)
        mixed = collectives.reduce_scatter_single(
            self._apply_own(tokens), "sum", 0, dist.group.WORLD
        )
        return mixed.view_as(x)

    def _apply_own(self, tokens: Tensor) -> Tensor:
        shares, chosen = self.gate(tokens).float().softmax(-1).topk(self.per_token)
        if self.normalizes:
            shares = shares / shares.sum(-1, keepdim=True)
        # Sort the rows by expert, with this rank's experts first. `grouped_mm` leaves the rows of
        # other ranks' experts undefined, so `project` sets those to zero.
        local, order = ((chosen.flatten() - self.own.start) % self.gate.out_features).sort(
            stable=True
        )
        is_own = (local < len(self.own))[:, None]
        ends = torch.searchsorted(
            local, torch.arange(len(self.own), device=tokens.device), right=True, out_int32=True
        )

        def project(rows: Tensor, weights: Tensor) -> Tensor:
            return F.grouped_mm(rows.where(is_own, 0), weights.mT, offs=ends).where(is_own, 0)

        sources = order // self.per_token
        rows = tokens[sources].to(self.up_proj.dtype)
        rows = project(
            F.silu(project(rows, self.gate_proj)) * project(rows, self.up_proj), self.down_proj
        )
        weighted = (rows * shares.flatten()[order, None]).to(tokens.dtype)
        return torch.zeros_like(tokens).index_add(0, sources, weighted)
