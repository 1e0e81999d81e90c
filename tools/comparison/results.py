"""A benchmark's raw measurements, and their JSON file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median, median_low
from typing import Any

from comparison.suites import Contender, Trial
from comparison.workload import Workload


@dataclass(frozen=True)
class Run:
    start_seconds: float  # from the launch to the end of the first step
    step_seconds: list[float]  # warm-up included
    losses: list[float]
    summary: dict[str, Any]  # the program's summary.json


@dataclass
class Row:
    trial: Trial
    runs: list[Run] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        """The low median, as the peers' second step still allocates and may be half of the timed ones."""
        return median_low(s for run in self.runs for s in run.step_seconds[self.trial.warmup_steps :])

    # These two take the best round, as only the first may have had to compile or to read cold files.
    @property
    def start_seconds(self) -> float:
        return min(run.start_seconds for run in self.runs)

    @property
    def peak_bytes(self) -> int:
        return min(int(run.summary["peak_rss_bytes"]) for run in self.runs)


@dataclass
class Results:
    about: dict[str, str]  # the command, the machine and the versions
    rows: list[Row]
    peak_samples: list[float] = field(default_factory=list)  # FLOP/s on all the cores
    failures: list[str] = field(default_factory=list)

    @property
    def peak(self) -> float:
        return median(self.peak_samples)

    def share_of_peak(self, row: Row) -> float:
        return row.trial.workload.flops_per_step / row.seconds / self.peak

    def by_suite(self) -> dict[str, list[Row]]:
        """The rows that have a measurement."""
        suites: dict[str, list[Row]] = {}
        for row in self.rows:
            if row.runs:
                suites.setdefault(row.trial.suite, []).append(row)
        return suites

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @staticmethod
    def load(path: Path) -> "Results":
        def load_row(trial: dict[str, Any], runs: list[dict[str, Any]]) -> Row:
            trial["workload"] = Workload(**trial["workload"])
            trial["contender"] = Contender(**trial["contender"])
            return Row(Trial(**trial), [Run(**run) for run in runs])

        saved = json.loads(path.read_text())
        saved["rows"] = [load_row(**row) for row in saved["rows"]]
        return Results(**saved)


def heats(rows: list[Row]) -> list[list[Row]]:
    """Groups the rows that share a workload and layout, each group by program and stage."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row.trial.name, row.trial.layout), []).append(row)
    programs = ["lockstep", "pytorch", "deepspeed", "transformers"]
    return [
        sorted(group, key=lambda row: programs.index(row.trial.contender.program))
        for group in groups.values()
    ]
