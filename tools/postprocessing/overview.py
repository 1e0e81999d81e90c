"""A run in a few figures."""

import time
from collections import Counter

import numpy as np

from postprocessing import units
from postprocessing.metric_differences import compare_metrics
from postprocessing.run import Run

QUIET_SECONDS = 600


def describe_status(run: Run) -> str:
    """A killed job leaves the status `running`, but no longer rewrites its lock."""
    lock = run.path / "lock"
    if run.status == "running" and lock.exists():
        silence = time.time() - lock.stat().st_mtime
        if silence > QUIET_SECONDS:
            return f"silent for {units.duration(silence)}"
    return run.status


def latest(run: Run, name: str, rows: int = 1) -> float:
    """The mean of the last finite values."""
    column = run.metrics[name]
    return float(column[np.isfinite(column)][-rows:].mean())


def describe_best(run: Run) -> str:
    step = run.best_step()
    if step is None:
        return ""
    losses = run.metrics["valid_loss"][run.metrics.steps == step]
    return f"step {step:,}" + "".join(f", validation loss {loss:.4f}" for loss in losses)


def count_restarts(run: Run) -> int:
    """A phase and a rollback have a row in attempts.csv too."""
    planned = [*run.summary.phase_starts, *(step + 1 for _, step in run.summary.rollbacks)]
    return (Counter(run.restarts()) - Counter(planned)).total()


def overview(run: Run, data: str = "") -> dict[str, str]:
    """By label, with `data` after validation's. What the run's files do not tell is empty."""
    metrics, figures, unit = run.metrics, run.summary.figures, run.unit()
    goal = run.settings.get("train.steps", "")
    recent = max(1, min(100, len(metrics) // 20))
    rates = metrics["tokens_per_s"]
    peak = figures.get("peak_flops_per_s")
    skipped = int((~np.isfinite(metrics["grad_norm"])).sum()) if "grad_norm" in metrics.columns else 0
    return {
        "Status": describe_status(run),
        "Step": f"{metrics.last_step():,}" + (f" of {int(goal):,}" if goal.isdecimal() else ""),
        "Branched from": run.summary.parent,
        "Recent loss": f"{latest(run, 'loss', recent):.4f}" if metrics.has("loss") else "",
        f"Validation loss at the start{data}": f"{figures['initial_valid_loss']:.4f}"
        if "initial_valid_loss" in figures
        else "",
        f"Validation loss{data}": f"{latest(run, 'valid_loss'):.4f}" if metrics.has("valid_loss") else "",
        "Recent margin": f"{latest(run, 'margin', recent):.4f}" if metrics.has("margin") else "",
        f"Validation margin{data}": f"{latest(run, 'valid_margin'):.4f}"
        if metrics.has("valid_margin")
        else "",
        "Recent accuracy": f"{latest(run, 'accuracy', recent):.2%}" if metrics.has("accuracy") else "",
        f"Validation accuracy{data}": f"{latest(run, 'valid_accuracy'):.2%}"
        if metrics.has("valid_accuracy")
        else "",
        **{
            f"Task {name}": ", normalised ".join(
                f"{latest(run, column):.2%}"
                for column in (f"{name}/accuracy", f"{name}/accuracy_norm")
                if metrics.has(column)
            )
            for name in metrics.tasks()
        },
        f"Best checkpoint{data}": describe_best(run),
        "Trained on": f"{units.count(latest(run, 'tokens'))} {unit}" if metrics.has("tokens") else "",
        "Parameters": units.count(figures["parameters"]) if "parameters" in figures else "",
        "Median throughput": f"{units.count(np.nanmedian(rates))} {unit}/s"
        if np.isfinite(rates).any()
        else "",
        "Share of the peak": f"{figures.get('model_flops_per_s', 0) / peak:.0%}" if peak else "",
        "Time in steps": units.duration(np.nansum(metrics["seconds"])) if metrics.has("seconds") else "",
        "Restarts": f"{count_restarts(run):,}" if run.attempts else "",
        "Phases begin at step": ", ".join(f"{step:,}" for step in run.summary.phase_starts),
        "Rollbacks": ", ".join(f"from step {old:,} to {new:,}" for old, new in run.summary.rollbacks),
        "Skipped steps": f"{skipped:,}" if skipped else "",
    }


def describe_agreement(first: Run, other: Run) -> str:
    found = compare_metrics(first.metrics, other.metrics)
    if step := found.first_step():
        return f"differ from step {step:,}"
    return f"same bits in {units.counted(found.shared_steps, 'step')}" if found.shared_steps else ""
