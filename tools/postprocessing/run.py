"""A run directory, as it stands at this moment. Any of its files may be absent."""

import csv
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from postprocessing.experts import Loads, read_loads
from postprocessing.files import InputError, read_text, whole_lines
from postprocessing.metrics import Metrics, no_metrics, read_metrics
from postprocessing.settings import Settings, parse_settings
from postprocessing.validation import Scores, number_alike, read_validation

# What chooses the samples, for a run that has not recorded them.
VALIDATION_KEYS = ("data.path", "data.valid_path", "data.split", "model.sequence", "train.eval_batches")


@dataclass(frozen=True)
class Phase:
    """Seconds in a step, over the ranks."""

    least: float
    mean: float
    most: float

    def imbalance(self) -> float:
        """How much longer than the mean the slowest rank took."""
        return self.most / self.mean - 1 if self.mean > 0 else 0.0


@dataclass(frozen=True)
class Summary:
    """summary.json, which describes the newest job."""

    steps: int = 0
    figures: dict[str, float] = field(default_factory=dict)  # the numbers at its top level
    phases: dict[str, Phase] = field(default_factory=dict)
    planned: dict[str, float] = field(default_factory=dict)  # bytes of the largest rank, by their use
    offloaded: dict[str, float] = field(default_factory=dict)  # its bytes elsewhere, by their place
    facts: dict[str, str] = field(default_factory=dict)  # the layout and the versions
    # These three are of the whole run.
    parent: str = ""
    phase_starts: list[int] = field(default_factory=list)  # the first step of each later phase
    rollbacks: list[tuple[int, int]] = field(default_factory=list)  # from a step to an earlier one

    def measured_bytes(self) -> float:
        return self.figures.get("peak_device_bytes") or self.figures.get("peak_rss_bytes", 0.0)


@dataclass(frozen=True)
class Run:
    name: str
    path: Path
    metrics: Metrics
    status: str = ""
    settings: Settings = field(default_factory=dict)
    summary: Summary = field(default_factory=Summary)
    attempts: list[dict[str, str]] = field(default_factory=list)  # the rows of attempts.csv
    validation: dict[str, Scores] = field(default_factory=dict)
    loads: Loads | None = None

    def restarts(self) -> list[int]:
        """The first step of each job that went on from a checkpoint."""
        firsts = [int(attempt["first_step"]) for attempt in self.attempts]
        return [step for step in firsts if len(self.metrics) and step > self.metrics.steps[0]]

    def validates_as(self, other: "Run") -> bool:
        if "" in self.validation and "" in other.validation:
            return self.validation[""].is_alike(other.validation[""])
        shared = self.settings.keys() & other.settings.keys() & set(VALIDATION_KEYS)
        return all(self.settings[key] == other.settings[key] for key in shared)

    def unit(self) -> str:
        """What the columns `tokens` and `tokens_per_s` count."""
        columns = self.metrics.columns
        return "images" if "valid_accuracy" in columns and "margin" not in columns else "tokens"

    def best_step(self) -> int | None:
        """That of the checkpoint to which `best` is a link."""
        link = self.path / "best"
        name = re.fullmatch(r"step-([0-9]+)", link.readlink().stem) if link.is_symlink() else None
        return int(name[1]) if name else None

    def checkpoints(self) -> dict[int, Path]:
        paths = sorted((self.path / "checkpoints").glob("step-*.h5")) if self.path.is_dir() else []
        return {int(name[1]): path for path in paths if (name := re.fullmatch(r"step-([0-9]+)", path.stem))}


def number_validation_data(runs: Sequence[Run]) -> list[int]:
    """Only runs with one number have validation losses that can be compared."""
    return number_alike(runs, Run.validates_as)


def numbers_in(fields: dict[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in fields.items() if isinstance(value, int | float)}


def parse_summary(fields: dict[str, Any]) -> Summary:
    steps = int(fields["steps_timed"])
    planned = numbers_in(fields["memory"])
    buffers = planned.pop("planned")
    planned["other"] = buffers - sum(planned.values())
    if not fields.get("peak_device_bytes"):
        planned["program"] = fields.get("planned_peak_bytes", buffers) - buffers
    offloaded = numbers_in(fields.get("offload", {}))
    return Summary(
        steps,
        numbers_in(fields),
        {
            name: Phase(*(seconds[key] / steps for key in ("min", "mean", "max")))
            for name, seconds in fields["phases"].items()
        },
        planned,
        {place.removesuffix("_bytes"): size for place, size in offloaded.items() if size > 0},
        {name: str(value) for name, value in (fields["layout"] | fields["versions"]).items()},
        "{run}, at step {step:,}".format(**fields["parent"]) if fields.get("parent") else "",
        [int(phase["after"]) + 1 for phase in fields.get("training_phases", [])[1:]],
        [(int(rollback["from"]), int(rollback["to"])) for rollback in fields.get("rollbacks", [])],
    )


def read_summary(path: Path) -> Summary:
    if not path.exists():
        return Summary()
    try:
        return parse_summary(json.loads(read_text(path)))
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise InputError(f"{path} is not as Lockstep wrote it ({error!r}); restore or delete it") from error


def read_attempts(path: Path) -> list[dict[str, str]]:
    rows = csv.DictReader(whole_lines(path), restval="")
    return [row for row in rows if row.get("first_step", "").isdecimal()]


def read_run(path: Path, name: str) -> Run:
    """`path` is a run directory, or a file like its metrics.csv."""
    if not path.is_dir():
        # A live run's own file may be named, too.
        is_live = path.name == "metrics.csv" and read_status(path.parent) in ("running", "failed")
        return Run(name, path, read_metrics(path, was_closed=not is_live))
    metrics, settings = path / "metrics.csv", path / "input.ini"
    if not any(file.exists() for file in (metrics, settings, path / "checkpoints")):
        raise InputError(f"{path} has no metrics.csv; give a directory that was a job's run.dir")
    status = read_status(path)
    return Run(
        name,
        path,
        read_metrics(metrics, status not in ("running", "failed")) if metrics.exists() else no_metrics(),
        status,
        parse_settings(read_text(settings)) if settings.exists() else {},
        read_summary(path / "summary.json"),
        read_attempts(path / "attempts.csv"),
        read_validation(path / "valid_loss.csv"),
        read_loads(path / "experts.csv"),
    )


def read_status(directory: Path) -> str:
    return read_text(directory / "status").strip() if (directory / "status").is_file() else ""


def short_names(paths: Sequence[Path]) -> list[str]:
    """As few of each path's last parts as tell them apart."""
    parts = [Path(os.fsencode(os.path.abspath(path)).decode(errors="replace")).parts for path in paths]
    depth = 1
    while len({each[-depth:] for each in parts}) < len(set(parts)):
        depth += 1
    return [str(Path(*each[-depth:])) for each in parts]
