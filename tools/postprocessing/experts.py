"""experts.csv: how evenly the routers deal out their tokens."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from postprocessing.files import InputError
from postprocessing.metrics import Column

MOST_STEPS = 600  # that are parsed, since the file can have gigabytes


@dataclass(frozen=True)
class Loads:
    """In even shares of a layer's tokens."""

    steps: Column
    busiest: Column  # [steps], over all layers
    layers: Column
    recent: Column  # [layers, experts], over the last tenth of the steps


def sample_rows(path: Path) -> tuple[str, list[str]]:
    """The header, and the whole rows of evenly spaced steps."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        header = file.readline()
        rows = (line for line in file if line.endswith("\n") and "\0" not in line)
        steps: list[list[str]] = []
        stride = 1
        for number, (_, lines) in enumerate(itertools.groupby(rows, lambda line: line[: line.find(",")])):
            if number % stride == 0:
                steps.append(list(lines))
            if len(steps) > MOST_STEPS:
                steps, stride = steps[::2], 2 * stride
    return header, [line for lines in steps for line in lines]


def read_loads(path: Path) -> Loads | None:
    header, rows = sample_rows(path) if path.exists() else ("", [])
    if not rows:
        return None
    try:
        table = np.loadtxt(rows, delimiter=",", ndmin=2)
        tokens = table[:, header.split(",").index("expert_0") :]
    except ValueError as error:
        raise InputError(f"{path} is not as Lockstep wrote it ({error}); restore or delete it") from error
    shares = tokens / np.maximum(tokens.mean(axis=1, keepdims=True), 1e-9)
    steps, firsts = np.unique(table[:, 0], return_index=True)
    layers = np.unique(table[:, 1])
    is_recent = table[:, 0] >= steps[min(9 * len(steps) // 10, max(len(steps) - 2, 0))]
    recent = [shares[is_recent & (table[:, 1] == layer)].mean(axis=0) for layer in layers]
    return Loads(steps, np.maximum.reduceat(shares.max(axis=1), firsts), layers, np.array(recent))
