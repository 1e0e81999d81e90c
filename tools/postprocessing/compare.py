"""lockstep-compare."""

import argparse
import json
import math
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from postprocessing.checkpoint import CheckpointDifferences, compare_checkpoints, is_hdf5, read_header
from postprocessing.files import InputError
from postprocessing.metric_differences import MetricDifferences, compare_metrics
from postprocessing.metrics import Metrics, no_metrics
from postprocessing.run import read_run
from postprocessing.settings import Settings, differing_keys
from postprocessing.text_table import print_table
from postprocessing.units import counted

LISTED_TENSORS = 20


@dataclass(frozen=True)
class Side:
    metrics: Metrics
    checkpoints: dict[int, Path]
    settings: Settings
    is_checkpoint: bool

    def last_step(self) -> int:
        return max([self.metrics.last_step(), *self.checkpoints])


@dataclass(frozen=True)
class Comparison:
    identical: bool
    first_step: int | None  # that is known to differ
    last_steps: tuple[int, int]
    metrics: MetricDifferences
    checkpoint: CheckpointDifferences | None
    settings: dict[str, tuple[str | None, str | None]]  # that differ


def read_side(path: Path, through: int) -> Side:
    if is_hdf5(path):
        header = read_header(path)
        return Side(no_metrics(), {header.step: path}, header.settings, is_checkpoint=True)
    run = read_run(path, str(path))
    checkpoints = {step: file for step, file in run.checkpoints().items() if step <= through}
    return Side(run.metrics.within(range(1, through + 1)), checkpoints, run.settings, is_checkpoint=False)


def choose_checkpoints(a: Side, b: Side) -> tuple[Path, Path] | None:
    """The oldest pair whose stored checksums differ, as the nearest to the cause; or else the newest."""
    if a.is_checkpoint and b.is_checkpoint:
        return a.checkpoints[a.last_step()], b.checkpoints[b.last_step()]
    pairs = [
        (a.checkpoints[step], b.checkpoints[step]) for step in sorted(a.checkpoints.keys() & b.checkpoints)
    ]
    for pair in pairs[:-1]:
        if read_header(pair[0]).checksums != read_header(pair[1]).checksums:
            return pair
    return pairs[-1] if pairs else None


def compare(a: Side, b: Side) -> Comparison:
    metrics = compare_metrics(a.metrics, b.metrics)
    first_steps = [step] if (step := metrics.first_step()) else []
    last_steps = a.last_step(), b.last_step()
    settings = a.settings, b.settings
    checkpoint = None
    if pair := choose_checkpoints(a, b):
        headers = read_header(pair[0]), read_header(pair[1])
        checkpoint = compare_checkpoints(*headers)
        settings = headers[0].settings, headers[1].settings
        if not checkpoint.are_none():
            first_steps.append(min(checkpoint.steps))
        if a.is_checkpoint or b.is_checkpoint:
            last_steps = checkpoint.steps
    elif metrics.shared_steps == 0:
        saved = [", ".join(map(str, side.checkpoints)) or "none" for side in (a, b)]
        raise InputError(
            "A and B have no step in common, in their metrics or their checkpoints "
            f"(A has saved: {saved[0]}; B: {saved[1]}); name two checkpoint files to compare them anyway"
        )
    return Comparison(
        not first_steps and last_steps[0] == last_steps[1],
        min(first_steps, default=None),
        last_steps,
        metrics,
        checkpoint,
        {key: (settings[0].get(key), settings[1].get(key)) for key in differing_keys(settings)},
    )


def verdict(comparison: Comparison) -> str:
    if comparison.identical:
        return "Identical." if comparison.checkpoint else "Identical, as far as the metrics show."
    if comparison.first_step is None:
        a, b = comparison.last_steps
        return (
            f"Identical through step {min(a, b)}, where {'A' if a < b else 'B'} ends; "
            f"the other goes on to step {max(a, b)}."
        )
    if comparison.first_step == comparison.metrics.first_step():
        return f"Different, from step {comparison.first_step}."
    return "Different."


def print_metrics(metrics: MetricDifferences) -> None:
    if metrics.first_step() is None:
        print(f"\nMetrics: the same bits in {counted(metrics.shared_steps, 'step')}.")
    if step := metrics.first_other_fingerprint:
        print(f"\nFingerprints differ from step {step}. `lockstep replay` tells if a run has miscomputed it.")
    if not metrics.columns:
        return
    print(f"\nMetrics, of {counted(metrics.shared_steps, 'step')}:")
    rows = [["column", "first step", "A there", "B there", "steps that differ", "largest gap", "at step"]]
    for each in metrics.columns:
        first = [each.column, str(each.first_step), repr(each.a), repr(each.b)]
        rows.append([*first, str(each.steps), f"{each.largest:.3g}", str(each.largest_step)])
    print_table(rows)


def print_checkpoint(found: CheckpointDifferences, most_rows: int) -> None:
    a, b = found.steps
    heading = f"\nCheckpoints of step {a}" if a == b else f"\nCheckpoints of steps {a} and {b}"
    if found.are_none():
        print(f"{heading}: the same bits in {counted(found.compared, 'tensor')}.")
        return
    print(f"{heading}: {len(found.tensors)} of {counted(found.compared, 'tensor')} differ.")
    for name, values in found.counters.items():
        print(f"  {name} is {values[0]} in A and {values[1]} in B")
    for name, reason in list(found.unmatched.items())[:most_rows]:
        print(f"  {name}: {reason}")
    # Weights matter most, though their moments differ by more.
    tensors = sorted(found.tensors, key=lambda each: not each.tensor.lstrip("/").startswith("weights/"))
    rows = [
        [each.tensor, f"{each.differing} of {each.elements}", f"{each.largest:.3g}", f"{each.relative:.3g}"]
        for each in tensors[:most_rows]
    ]
    if rows:
        print_table([["tensor", "elements that differ", "largest gap", "relative norm"], *rows])
    if unlisted := sum(max(len(each) - most_rows, 0) for each in (found.tensors, found.unmatched)):
        print(f"  and {unlisted} more, which --all lists")


def print_comparison(comparison: Comparison, most_rows: int) -> None:
    print(verdict(comparison))
    if comparison.metrics.shared_steps:
        print_metrics(comparison.metrics)
    if comparison.checkpoint:
        print_checkpoint(comparison.checkpoint, most_rows)
    else:
        print("\nCheckpoints: none of the same step, so no weights were compared.")
    if comparison.settings:
        print("\nSettings that differ:")
        rows = [[key, a or "-", b or "-"] for key, (a, b) in comparison.settings.items()]
        print_table([["", "A", "B"], *rows])


def finite_json(value: Any) -> Any:
    """JSON has no infinity and no NaN, so they become null."""
    if isinstance(value, dict):
        return {key: finite_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [finite_json(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def main(options: argparse.Namespace) -> int:
    through = options.through or sys.maxsize - 1
    comparison = compare(read_side(options.a, through), read_side(options.b, through))
    if options.json:
        print(json.dumps(finite_json(asdict(comparison)), indent=2))
    else:
        print_comparison(comparison, sys.maxsize if options.all else LISTED_TENSORS)
    return 0 if comparison.identical else 1
