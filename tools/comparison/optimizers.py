"""The optimizers of Lockstep in PyTorch. Lion and LAMB, which it lacks, follow their papers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from comparison.workload import Settings

Groups = list[dict[str, Any]]

BETAS = (0.8, 0.95)
EPSILON = 1e-5  # as in reference.py


class Lion(torch.optim.Optimizer):
    def __init__(self, groups: Groups) -> None:
        super().__init__(groups, {"lr": 0.0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
                weight *= 1 - group["lr"] * group["weight_decay"]
                weight -= group["lr"] * mean.lerp(weight.grad, 1 - BETAS[0]).sign()
                mean.lerp_(weight.grad, 1 - BETAS[1])


class Lamb(torch.optim.Optimizer):
    """`corrects` is "moments" in the paper, and "lr" in DeepSpeed, which also bounds the trust ratio."""

    def __init__(self, groups: Groups, corrects: str, least: float = 0.0, most: float = math.inf) -> None:
        super().__init__(groups, {"lr": 0.0})
        self.corrects, self.least, self.most = corrects, least, most
        self.updates = 0

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        self.updates += 1
        first_share, second_share = (1 - beta**self.updates for beta in BETAS)
        for group in self.param_groups:
            lr = group["lr"] * (math.sqrt(second_share) / first_share if self.corrects == "lr" else 1)
            for weight in group["params"]:
                first = self.state[weight].setdefault("first", torch.zeros_like(weight))
                second = self.state[weight].setdefault("second", torch.zeros_like(weight))
                first.lerp_(weight.grad, 1 - BETAS[0])
                second.lerp_(weight.grad.square(), 1 - BETAS[1])
                if self.corrects == "moments":
                    first, second = first / first_share, second / second_share
                direction = first / (second.sqrt() + EPSILON) + group["weight_decay"] * weight
                has_ratio = weight.any() and direction.any()
                trust = (weight.norm() / direction.norm()).clamp(self.least, self.most) if has_ratio else 1
                weight -= lr * trust * direction


class Muon(torch.optim.Optimizer):
    """torch.optim.Muon for the layers' matrices, with queries, keys and values apart, and AdamW for the rest.

    Its iteration has the type `iterates_in`. Each group is one tensor, and has its name.
    """

    def __init__(self, groups: Groups, iterates_in: torch.dtype, **options: Any) -> None:
        super().__init__(groups, {"lr": 0.0})
        self.iterates_in, self.options = iterates_in, options
        self.inner = [self.optimizer_of(group) for group in groups]

    def optimizer_of(self, group: dict[str, Any]) -> torch.optim.Optimizer:
        weight, decay = group["params"][0].detach(), group["weight_decay"]
        if weight.ndim == 1 or not group["name"].startswith("layers."):
            return torch.optim.AdamW([weight], betas=BETAS, eps=EPSILON, weight_decay=decay)
        parts = weight.chunk(3 if "qkv" in group["name"] else 1)
        return torch.optim.Muon(parts, weight_decay=decay, **self.options)

    def step(self, closure: Any = None) -> Any:
        for group, inner in zip(self.param_groups, self.inner, strict=True):
            inner.param_groups[0]["lr"] = group["lr"]
            parts = inner.param_groups[0]["params"]
            for part, gradient in zip(parts, group["params"][0].grad.chunk(len(parts)), strict=True):
                part.grad = gradient
            with patch.object(torch, "bfloat16", self.iterates_in):
                inner.step()


def muon_with_own_rates(groups: Groups) -> Muon:
    for group in groups:
        name = group["name"]
        group["lr_factor"] = 0.5 if ".mlp.up." in name else 3 if name.startswith("layers.") else 1
        if name.startswith("embedding.") or name.endswith("norm.weight"):
            group["weight_decay"] = 0 if name.startswith("embedding.") else 0.3
    return Muon(groups, torch.float64, adjust_lr_fn="original", momentum=0.7, nesterov=False, ns_steps=4)


@dataclass(frozen=True)
class Case:
    keys: Settings  # of [optimizer]
    make: Callable[[Groups], torch.optim.Optimizer]


MEANS = {"beta1": BETAS[0], "beta2": BETAS[1], "epsilon": EPSILON}
CASES = {
    "adam": Case({"type": "adam", **MEANS}, partial(torch.optim.Adam, betas=BETAS, eps=EPSILON)),
    "adamw-uncorrected": Case(
        {"type": "adamw", "bias_correction": "none", **MEANS},
        partial(Lamb, corrects="none", least=1.0, most=1.0),
    ),
    "sgd": Case({"type": "sgd", "momentum": 0}, torch.optim.SGD),
    "sgd-momentum": Case({"type": "sgd", "momentum": 0.7}, partial(torch.optim.SGD, momentum=0.7)),
    "sgd-nesterov": Case(
        {"type": "sgd", "nesterov": "true"}, partial(torch.optim.SGD, momentum=0.9, nesterov=True)
    ),
    "adagrad": Case({"type": "adagrad", "epsilon": EPSILON}, partial(torch.optim.Adagrad, eps=EPSILON)),
    "lion": Case({"type": "lion", **MEANS}, Lion),
    "lamb": Case({"type": "lamb", **MEANS}, partial(Lamb, corrects="moments")),
    # Narrower bounds than DeepSpeed's, so that this model meets both.
    "lamb-deepspeed": Case(
        {"type": "lamb", "bias_correction": "lr", "min_trust": 0.3, "max_trust": 0.8, **MEANS},
        partial(Lamb, corrects="lr", least=0.3, most=0.8),
    ),
    "muon": Case(
        {"type": "muon", **MEANS}, partial(Muon, iterates_in=torch.float64, adjust_lr_fn="match_rms_adamw")
    ),
    "muon-bf16": Case(
        {"type": "muon", **MEANS}, partial(Muon, iterates_in=torch.bfloat16, adjust_lr_fn="match_rms_adamw")
    ),
    "muon-own-rates": Case(
        {
            "type": "muon",
            "adjust_lr": "original",
            "momentum": 0.7,
            "nesterov": "false",
            "ns_steps": 4,
            "lr_factors": "layers=3, *.mlp.up=0.5",
            "weight_decays": "embedding=0, *norm.weight=0.3",
            **MEANS,
        },
        muon_with_own_rates,
    ),
}
