"""Lockstep's convnet family in PyTorch, with the same names for its parameters."""

from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from comparison.workload import Settings


@dataclass(frozen=True)
class Sizes:
    image: tuple[int, int, int]
    channels: list[int]
    kernel: list[int]
    padding: list[int]
    pool: list[int]
    linear: list[int]
    classes: int

    def settings(self) -> Settings:
        lists = ("channels", "kernel", "padding", "pool", "linear")
        return {
            "model.family": "convnet",
            "model.image": "x".join(map(str, self.image)),
            **{f"model.{name}": ",".join(map(str, getattr(self, name))) for name in lists},
            "model.classes": self.classes,
        }


class Convnet(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.pool = sizes.pool
        self.convolutions = nn.ModuleList()
        channels, height, width = sizes.image
        for filters, kernel, padding, pool in zip(
            sizes.channels, sizes.kernel, sizes.padding, sizes.pool, strict=True
        ):
            self.convolutions.append(nn.Conv2d(channels, filters, kernel, padding=padding))
            channels = filters
            height, width = ((edge + 2 * padding - kernel + 1) // pool for edge in (height, width))
        widths = [channels * height * width, *sizes.linear]
        self.linear = nn.ModuleList(nn.Linear(before, after) for before, after in pairwise(widths))
        self.output = nn.Linear(widths[-1], sizes.classes)

    def logits(self, x: Tensor) -> Tensor:
        for convolution, pool in zip(self.convolutions, self.pool, strict=True):
            x = functional.max_pool2d(functional.relu(convolution(x)), pool)
        x = x.flatten(1)
        for linear in self.linear:
            x = functional.relu(linear(x))
        return self.output(x)

    def forward(self, pixels: Tensor, labels: Tensor) -> Tensor:
        """The mean loss.    pixels: [samples, channels, height, width]    labels: [samples]"""
        return functional.cross_entropy(self.logits(pixels), labels)
