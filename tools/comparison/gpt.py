"""Lockstep's GPT in plain PyTorch, with the same parameter names and shapes.

Shapes: B samples, S positions, h hidden features.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from comparison.workload import Workload


class Embedding(nn.Module):
    def __init__(self, shape: Workload) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.empty(shape.vocabulary, shape.hidden))
        self.positions = nn.Parameter(torch.empty(shape.sequence, shape.hidden))

    def forward(self, ids: Tensor) -> Tensor:
        return functional.embedding(ids, self.tokens) + self.positions


class Attention(nn.Module):
    def __init__(self, shape: Workload) -> None:
        super().__init__()
        self.heads = shape.heads
        self.qkv = nn.Linear(shape.hidden, 3 * shape.hidden)  # rows: all Q, all K, all V
        self.out = nn.Linear(shape.hidden, shape.hidden)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (  # each [B, heads, S, h / heads]
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, dim=-1)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, shape: Workload) -> None:
        super().__init__()
        self.up = nn.Linear(shape.hidden, shape.ffn_hidden)
        self.down = nn.Linear(shape.ffn_hidden, shape.hidden)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(functional.gelu(self.up(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, shape: Workload) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(shape.hidden)
        self.attention = Attention(shape)
        self.mlp_norm = nn.LayerNorm(shape.hidden)
        self.mlp = Mlp(shape)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Gpt(nn.Module):
    def __init__(self, shape: Workload, recompute: bool = False) -> None:
        super().__init__()
        self.recompute = recompute
        self.embedding = Embedding(shape)
        self.layers = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.final_norm = nn.LayerNorm(shape.hidden)

    def forward(self, windows: Tensor) -> Tensor:
        """The mean next-token loss of `windows`, [B, S + 1]."""
        x = self.embedding(windows[:, :-1])
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.recompute else layer(x)
        logits = functional.linear(self.final_norm(x), self.embedding.tokens)
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def decay_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """An optimizer's parameter groups: matrices decay, biases and gains do not."""
    return [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": weight_decay},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
