"""The benchmarks' models, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCAB, WIDTH, LAYERS, HEADS, CONTEXT = 4096, 256, 4, 4, 128
TABLES, TABLE_ROWS, TABLE_WIDTH, DENSE_FEATURES = 8, 20_000, 32, 13
GROUPS = 8
PRETRAINED = "distilbert/distilgpt2"


def mlp(*widths: int) -> nn.Sequential:
    pairs = map(nn.Linear, widths, widths[1:])
    return nn.Sequential(*(layer for linear in pairs for layer in (linear, nn.ReLU())))[:-1]


class TransformerBlock(nn.Module):
    """A pre-norm block with attention written out, as in minGPT."""

    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.register_buffer("mask", torch.ones(CONTEXT, CONTEXT).tril())

    def forward(self, x: Tensor) -> Tensor:
        batch, length, _ = x.shape
        q, k, v = (
            t.view(batch, length, HEADS, -1).transpose(1, 2)
            for t in self.qkv(self.norm1(x)).split(WIDTH, dim=2)
        )
        scores = q @ k.transpose(-2, -1) * (WIDTH // HEADS) ** -0.5
        scores = scores.masked_fill(self.mask[:length, :length] == 0, float("-inf"))
        attended = (scores.softmax(-1) @ v).transpose(1, 2).contiguous()
        x = x + self.out(attended.view(batch, length, WIDTH))
        return x + self.down(F.gelu(self.up(self.norm2(x)), approximate="tanh"))


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCAB, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(TransformerBlock() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        return self.head(self.norm(self.blocks(x)))


def conv_norm(inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = conv_norm(inputs, outputs, 3, stride)
        self.second = conv_norm(outputs, outputs, 3, 1)
        self.skip = conv_norm(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.skip(x))


class ResNet18(nn.Module):
    """The torchvision layout: a 7x7 stem, max pooling and eight blocks."""

    def __init__(self) -> None:
        super().__init__()
        widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
        self.stem = conv_norm(3, 64, 7, 2)
        self.blocks = nn.Sequential(*map(ResidualBlock, widths, widths[1:]))
        self.head = nn.Linear(512, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.stem(x)), 3, stride=2, padding=1)
        return self.head(F.adaptive_avg_pool2d(self.blocks(x), 1).flatten(1))


class Dlrm(nn.Module):
    """Embeds dense features and bags of ids, and combines them by pairwise dot products."""

    def __init__(self) -> None:
        super().__init__()
        bags = (nn.EmbeddingBag(TABLE_ROWS, TABLE_WIDTH, mode="sum") for _ in range(TABLES))
        self.tables = nn.ModuleList(bags)
        for table in self.tables.parameters():
            nn.init.normal_(table, std=0.05)
        self.register_buffer("pairs", torch.tril_indices(TABLES + 1, TABLES + 1, -1))
        self.bottom = mlp(DENSE_FEATURES, 512, 256, TABLE_WIDTH)
        self.top = mlp(TABLE_WIDTH + self.pairs.shape[1], 512, 256, 1)

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        x = self.bottom(dense)
        bags = [table(ids[i]) for i, table in enumerate(self.tables)]
        features = torch.stack([x, *bags], dim=1)
        products = (features @ features.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([x, products], dim=1)).squeeze(1)


def unet_stage(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
    return nn.Sequential(conv, nn.GroupNorm(GROUPS, outputs), nn.SiLU())


class UNet(nn.Module):
    """Three levels, with strided convolutions on the way down and doubling on the way up."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(unet_stage, (3, 32, 64), (32, 64, 128), (1, 2, 2)))
        self.middle = unet_stage(128, 128)
        self.up = nn.ModuleList([unet_stage(128 + 64, 64), unet_stage(64 + 32, 32)])
        self.head = nn.Conv2d(32, 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for stage in self.down:
            x = stage(x)
            skips.append(x)
        x = self.middle(skips.pop())
        for stage in self.up:
            x = stage(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], dim=1))
        return self.head(x)


def llama() -> nn.Module:
    """Returns a small Llama with random weights."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=WIDTH,
        intermediate_size=688,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
    )
    model = LlamaForCausalLM(config).eval()
    generator = torch.Generator().manual_seed(0)
    for _, weight in sorted(model.named_parameters()):
        if weight.ndim == 2:
            nn.init.normal_(weight, std=0.05, generator=generator)
    return model


def gpt2() -> nn.Module:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(PRETRAINED).eval()
