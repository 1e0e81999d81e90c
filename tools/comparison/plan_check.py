"""Train small models in many layouts, and print what `lockstep plan` predicted beside what they took.

Each round first runs `lockstep check` for the rates, and then plans and trains each layout. A step's time is
the median of a run's steps after the first, and the table has the medians of the rounds. A layout with more
threads than there are cores runs once, for its memory. The exit status is 1 if a peak is off by more than 5%
and 30 MB, or a step by more than 15%.
"""

import argparse
import csv
import json
import re
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from comparison.launch import output_of, physical_cores
from comparison.lockstep import Lockstep, write_random_dataset
from comparison.tables import MIB, Record, table

ROOT = Path(__file__).resolve().parents[2]

MODELS = {
    "S": "layers=4 hidden=256 heads=4 sequence=256 vocabulary=8192",
    "wide": "layers=2 hidden=1024 heads=8 sequence=128 vocabulary=4096",
    "long": "layers=2 hidden=256 heads=4 sequence=2048 vocabulary=1000 dropout=0.1 attention_dropout=0.1",
    "deep": "family=llama layers=16 hidden=256 heads=8 kv_heads=2 sequence=256 vocabulary=2000",
    "Llama": "family=llama layers=4 hidden=768 heads=6 kv_heads=2 sequence=256 vocabulary=5003",
    "sparse": "family=mixtral layers=4 hidden=256 heads=8 experts=16 sequence=512 vocabulary=4096",
    "delta": "family=qwen3_5_text layers=4 hidden=512 heads=4 sequence=1024 vocabulary=4096",
}
SECTIONS = {"stage": "zero", "offload": "zero"} | dict.fromkeys(("tensor", "pipeline", "expert"), "parallel")


@dataclass
class Layout:
    model: str
    ranks: int
    threads: int
    keys: str  # without their sections
    planned_bytes: int = 0
    measured_bytes: int = 0
    estimates: list[float] = field(default_factory=list)
    steps: list[float] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.model} {self.ranks}x{self.threads} {self.keys}"

    def overrides(self) -> list[str]:
        model = [f"--model.{key}" for key in MODELS[self.model].split()]
        return model + [f"--{SECTIONS.get(key.split('=')[0], 'train')}.{key}" for key in self.keys.split()]

    def memory_error(self) -> float:
        return self.planned_bytes / self.measured_bytes - 1

    def time_error(self) -> float:
        return median(self.estimates) / median(self.steps) - 1 if self.steps else 0

    def is_close(self) -> bool:
        memory = abs(self.memory_error()) <= 0.05 or abs(self.planned_bytes - self.measured_bytes) <= 30e6
        return memory and abs(self.time_error()) <= 0.15

    def record(self) -> Record:
        return {
            "Model": self.model,
            "Ranks \N{MULTIPLICATION SIGN} threads": f"{self.ranks} \N{MULTIPLICATION SIGN} {self.threads}",
            "Keys": self.keys,
            "Planned, MiB": f"{self.planned_bytes / MIB:.0f}",
            "Peak, MiB": f"{self.measured_bytes / MIB:.0f}",
            "Off by": f"{self.memory_error():+.1%}",
            "Estimate, s": f"{median(self.estimates):.3f}" if self.steps else "",
            "Step, s": f"{median(self.steps):.3f}" if self.steps else "",
            "Estimate off by": f"{self.time_error():+.0%}" if self.steps else "",
        }


def all_layouts() -> list[Layout]:
    return [
        Layout("S", 1, 2, "global_batch=8 micro_batch=4"),
        Layout("wide", 1, 2, "global_batch=4 micro_batch=2 precision=bf16"),
        Layout("long", 1, 2, "global_batch=1 recompute=full"),
        Layout("deep", 1, 2, "global_batch=4 micro_batch=4 stage=3 offload=nvme recompute=full"),
        Layout("S", 2, 1, "global_batch=8 micro_batch=4 stage=0"),
        Layout("S", 2, 1, "global_batch=12 micro_batch=4 precision=bf16"),
        Layout("wide", 2, 1, "global_batch=4 stage=3"),
        Layout("wide", 2, 1, "global_batch=6 stage=1 precision=bf16"),
        Layout("long", 2, 1, "global_batch=2 precision=bf16"),
        Layout("deep", 2, 1, "global_batch=4 micro_batch=2 stage=3 recompute=full precision=fp16"),
        Layout("Llama", 2, 1, "global_batch=2 micro_batch=2 tensor=2"),
        Layout("S", 2, 1, "global_batch=8 micro_batch=4 tensor=2 precision=bf16 recompute=full"),
        Layout("deep", 2, 1, "global_batch=4 pipeline=2"),
        Layout("S", 2, 1, "global_batch=8 pipeline=2 recompute=full"),
        Layout("Llama", 2, 1, "global_batch=4 micro_batch=2 offload=nvme precision=bf16"),
        Layout("Llama", 3, 1, "global_batch=4 stage=0 precision=bf16"),
        Layout("deep", 4, 1, "global_batch=8 pipeline=4"),
        Layout("Llama", 8, 1, "global_batch=4 tensor=2 pipeline=2 stage=3"),
        Layout("sparse", 1, 2, "global_batch=4 micro_batch=2"),
        Layout("sparse", 2, 1, "global_batch=4 micro_batch=2 expert=2"),
        Layout("sparse", 4, 1, "global_batch=8 expert=2 stage=3 recompute=full precision=bf16"),
        Layout("delta", 1, 2, "global_batch=2"),
    ]


class Bench:
    def __init__(self, build: Path, scratch: Path, steps: int) -> None:
        self.lockstep = Lockstep(build, physical_cores(), "auto")
        self.program = str(build / "bin/lockstep")
        self.scratch = scratch
        self.input = scratch / "input.ini"
        write_random_dataset(scratch / "tokens", 200_000, 1000)
        self.input.write_text(
            f"[data]\npath = {scratch / 'tokens'}\nsplit = 1,0,0\n[optimizer]\nlr = 1e-4\n"
            f"[train]\nsteps = {steps}\neval_every = 0\n[zero]\noffload_path = {scratch}\n"
            f"[run]\ndir = {scratch / 'run'}\nsave = false\n"
        )

    def has_cores_for(self, layout: Layout) -> bool:
        return layout.ranks * layout.threads <= len(self.lockstep.cores)

    def launch(self, layout: Layout, *arguments: str) -> None:
        command = [self.program, *arguments]
        if self.has_cores_for(layout):
            output_of(self.lockstep.on_ranks(layout.ranks, layout.threads, command))
        else:
            threads = ["env", f"OMP_NUM_THREADS={layout.threads}"]
            output_of([*threads, self.lockstep.launcher(), "-n", str(layout.ranks), *command])

    def measure_rates(self, layout: Layout) -> list[str]:
        """Returns the options that give them to the plan."""
        rates = ["--rates", str(self.scratch / "rates.json")]
        self.launch(layout, "check", f"--dir={self.scratch}", f"--offload-path={self.scratch}", *rates)
        return rates

    def compare(self, layout: Layout, rates: list[str]) -> None:
        """Without rates, it compares only the memory."""
        job = [str(self.input), *layout.overrides()]
        cluster = [f"--ranks={layout.ranks}", f"--threads={layout.threads}"]
        plan = json.loads(output_of([self.program, "plan", *job, *cluster, *rates, "--json"]))
        run = self.scratch / "run"
        shutil.rmtree(run, ignore_errors=True)
        self.launch(layout, "train", *job, *([] if rates else ["--run.stop_after=2"]))
        peak = json.loads((run / "summary.json").read_text())["peak_rss_bytes"]
        layout.planned_bytes = plan["peak_bytes_per_rank"]
        layout.measured_bytes = max(layout.measured_bytes, peak)
        if rates:
            with (run / "metrics.csv").open() as metrics:
                layout.steps.append(
                    median(float(row["seconds"]) for row in list(csv.DictReader(metrics))[1:])
                )
            layout.estimates.append(plan["estimated_step_seconds"])


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="the build directory")
    parser.add_argument("--dir", type=Path, help="for runs and offloading; by default the build directory")
    parser.add_argument("--rounds", type=int, default=3, help="0 compares only memory")
    parser.add_argument("--steps", type=int, default=5, help="of a run; at least 2")
    parser.add_argument("--only", default="", metavar="REGEX", help="of layouts, which read `S 2x1 KEYS`")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2, since the first is not timed")
    return options


def main() -> int:
    options = parse_options()
    layouts = [layout for layout in all_layouts() if re.search(options.only, str(layout))]
    if not layouts:
        raise SystemExit(f"no layout matches {options.only}")
    with tempfile.TemporaryDirectory(prefix="check-plan-", dir=options.dir or options.build) as scratch:
        bench = Bench(options.build.resolve(), Path(scratch).resolve(), options.steps)
        for _ in range(options.rounds):
            rates: list[str] = []
            checked = None
            for layout in filter(bench.has_cores_for, layouts):
                if checked != (layout.ranks, layout.threads):
                    checked, rates = (layout.ranks, layout.threads), bench.measure_rates(layout)
                bench.compare(layout, rates)
        for layout in layouts:
            if not layout.steps:
                bench.compare(layout, [])
    print(table(layout.record() for layout in layouts))
    return 0 if all(layout.is_close() for layout in layouts) else 1
