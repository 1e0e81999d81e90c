"""The optimizers of Lockstep in PyTorch. Lion and LAMB, which it lacks, follow their papers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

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
}
