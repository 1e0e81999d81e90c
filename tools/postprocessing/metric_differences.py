"""Where the metrics of two runs part."""

from dataclasses import dataclass

import numpy as np

from postprocessing.metrics import Column, Metrics

# The columns that the same bits cover, with the type that each is written from.
COMPARED = {
    "tokens": np.float64,
    "lr": np.float64,
    "loss_scale": np.float64,
    "loss": np.float32,
    "grad_norm": np.float32,
    "valid_loss": np.float32,
    "valid_accuracy": np.float32,
    "margin": np.float32,
    "accuracy": np.float32,
    "valid_margin": np.float32,
}


@dataclass(frozen=True)
class ColumnDifference:
    column: str
    first_step: int
    a: float  # at that step
    b: float
    steps: int  # that differ
    largest: float  # absolute; infinite if only one value is finite
    largest_step: int


@dataclass(frozen=True)
class MetricDifferences:
    shared_steps: int
    columns: list[ColumnDifference]  # the earliest first
    first_other_fingerprint: int | None  # its step

    def first_step(self) -> int | None:
        steps = [column.first_step for column in self.columns]
        return min(filter(None, [*steps, self.first_other_fingerprint]), default=None)


def compare_column(name: str, steps: Column, a: Column, b: Column) -> ColumnDifference | None:
    with np.errstate(over="ignore"):
        differs = a.astype(COMPARED[name]) != b.astype(COMPARED[name])
    # When to validate is free, so a value that only one run has is no difference.
    differs &= ~(np.isnan(a) | np.isnan(b) if name.startswith("valid_") else np.isnan(a) & np.isnan(b))
    if not differs.any():
        return None
    steps, a, b = steps[differs], a[differs], b[differs]
    gaps = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
    worst = int(gaps.argmax())
    return ColumnDifference(
        name, int(steps[0]), float(a[0]), float(b[0]), len(steps), float(gaps[worst]), int(steps[worst])
    )


def compare_metrics(a: Metrics, b: Metrics) -> MetricDifferences:
    steps, in_a, in_b = np.intersect1d(a.steps, b.steps, assume_unique=True, return_indices=True)
    names = [name for name in COMPARED if name in a.columns and name in b.columns]
    found = [compare_column(name, steps, a[name][in_a], b[name][in_b]) for name in names]
    # Steps of earlier releases have none, and a NaN is no gap.
    others = steps[np.abs(a["fingerprint"][in_a] - b["fingerprint"][in_b]) > 0]
    return MetricDifferences(
        len(steps),
        sorted(filter(None, found), key=lambda each: each.first_step),
        int(others[0]) if len(others) else None,
    )
