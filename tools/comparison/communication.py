"""Time Lockstep's collectives beside MPI, gloo and DeepSpeed, and what they cost a step.

Studies, each on a pinned rank per core:
  allreduce  fp32 in place from 4 KiB to 256 MiB. Fresh data has just been written by its rank; resting data
             stays where the last call left it, as in most MPI benchmarks
  step       ZeRO stage 3: the share of a step in communication, and the step beside independent one-rank jobs
  overlap    two hosts in network namespaces, on a link that is slowed until a step's traffic takes half of
             one round on one node. Hidden is the share of that time by which the step does not grow. The rest
             is more waiting, and slower kernels: TCP and the slowing of the link both run on the ranks' cores

Contenders take turns, and a time is the median over all rounds. Prints a table for each study.
"""

import argparse
import csv
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from comparison import peers
from comparison.launch import LaunchError, measure, output_of, physical_cores, pinned
from comparison.lockstep import Lockstep
from comparison.results import Run
from comparison.suites import LOCKSTEP, STANDARD, UNTUNED, Trial, occupying
from comparison.tables import Record, table
from comparison.workload import Settings, Workload

REPOSITORY = Path(__file__).resolve().parents[2]
# As in large models, and unlike S and M, little of it is the token table.
WORKLOADS = STANDARD | UNTUNED | {"deep": Workload(12, 256, 4, 1024, 256, 512, 6, 12)}
PASSES = ("data", "forward", "backward", "update")
MESSAGES = ("gather", "reduce")
UNSAVED = {"run.save": "false"}


def seconds_of(runs: Sequence[Run]) -> float:
    return median(seconds for run in runs for seconds in run.step_seconds[1:])


def seconds_waiting(runs: Sequence[Run]) -> float:
    return median(
        float(sum(run.summary["phases"][phase]["mean"] for phase in MESSAGES) / run.summary["steps_timed"])
        for run in runs
    )


def share_in_messages(runs: Sequence[Run], over_ranks: str = "mean") -> str:
    """The mean includes waiting for a slower rank, and the min hardly does."""

    def share(phases: dict[str, dict[str, float]]) -> float:
        whole = sum(phases[phase]["mean"] for phase in PASSES + MESSAGES)
        return sum(phases[phase][over_ranks] for phase in MESSAGES) / whole

    return f"{median(share(run.summary['phases']) for run in runs):.1%}"


@dataclass(frozen=True)
class Bench:
    options: argparse.Namespace
    lockstep: Lockstep
    scratch: Path

    def directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def trial(self, name: str, stage: int) -> Trial:
        ranks = self.options.ranks
        workload = occupying(WORKLOADS[name], ranks)
        return Trial("", name, workload, ranks, 1, LOCKSTEP[stage], 1, self.options.steps, every_round=True)

    def train(self, trial: Trial, changes: Settings | None = None) -> Run:
        with tempfile.TemporaryDirectory(dir=self.scratch) as name:
            command = self.lockstep.command(trial, Path(name), {**UNSAVED, **(changes or {})})
            return measure([command], {}, Path(name, "run"))

    def train_apart(self, trial: Trial) -> list[Run]:
        """A job of one rank on each core, with a rank's share of the batch."""
        share = replace(trial.workload, global_batch=trial.workload.global_batch // trial.ranks)
        alone = replace(trial, ranks=1, workload=share)
        with tempfile.TemporaryDirectory(dir=self.scratch) as name:
            homes = [Path(tempfile.mkdtemp(dir=name)) for _ in range(trial.ranks)]
            commands = [
                replace(self.lockstep, cores=[core]).command(alone, home, UNSAVED)
                for core, home in zip(self.lockstep.cores, homes, strict=True)
            ]
            first = measure(commands, {}, homes[0] / "run")
            tables = (csv.DictReader((home / "run/metrics.csv").read_text().splitlines()) for home in homes)
            return [replace(first, step_seconds=[float(row["seconds"]) for row in rows]) for rows in tables]

    def train_on_two_hosts(self, trial: Trial, bits_per_second: float | None = None) -> tuple[Run, int]:
        """Also returns the bytes that the busier host sent."""
        rate = ["--rate", f"{bits_per_second:.0f}"] if bits_per_second else []
        home = self.directory()
        launcher, *words = self.lockstep.command(trial, home, UNSAVED | dict(self.options.set))
        script = [str(REPOSITORY / "tests/network/two-hosts"), *rate]
        run = measure([[*script, launcher, "-ppn", str(trial.ranks // 2), *words]], {}, home / "run")
        sent = re.findall(r"bytes sent: (\d+) (\d+)", (home / "run.log").read_text())[-1]
        return run, max(map(int, sent))


def peer_times(bench: Bench) -> str:
    python: Path = bench.options.python or peers.install()
    home, ranks = bench.directory(), bench.options.ranks
    program = [str(python), "-m", "comparison.allreduce_rank", str(home)]
    processes = [
        subprocess.Popen(
            [*pinned(bench.lockstep.cores, 1, rank), *program, str(rank), str(ranks)],
            env=os.environ | peers.environment(python),
            stdout=sys.stderr,
        )
        for rank in range(ranks)
    ]
    try:
        # A rank would wait for a dead one for ever, so the first failure ends all.
        while any(status != 0 for status in [process.poll() for process in processes]):
            if any(process.returncode for process in processes):
                raise LaunchError("gloo's or DeepSpeed's allreduce failed; see above")
            time.sleep(0.25)
    finally:
        for process in processes:
            process.kill()
    return (home / "times.csv").read_text()


def allreduce(bench: Bench) -> Iterator[Record]:
    program = [str(bench.lockstep.build / "bin/comm-benchmark")]
    outputs = [output_of(bench.lockstep.on_ranks(bench.options.ranks, 1, program))]
    if not bench.options.no_peers:
        outputs.append(peer_times(bench))
    cases: dict[tuple[str, int], dict[str, float]] = {}
    for row in (row for output in outputs for row in csv.DictReader(output.splitlines())):
        cases.setdefault((row["data"], int(row["bytes"])), {})[row["contender"]] = float(row["seconds"])
    for (data, size), seconds in sorted(cases.items()):
        yield {
            "Data": data,
            "Size": f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB",
            **{f"{name}, \N{MICRO SIGN}s": f"{1e6 * call:,.2f}" for name, call in seconds.items()},
            "Lockstep, GB/s": f"{size / seconds['lockstep'] / 1e9:.1f}",
            "Times MPI": f"{seconds['mpi'] / seconds['lockstep']:.1f}",
        }


def step(bench: Bench) -> Iterator[Record]:
    for name in bench.options.workloads or ["S", "M"]:
        trial = bench.trial(name, stage=3)
        turns = [(bench.train(trial), bench.train_apart(trial)) for _ in range(bench.options.rounds)]
        together = [run for run, _ in turns]
        apart = [seconds_of(job) for job in zip(*(jobs for _, jobs in turns), strict=True)]
        yield {
            "Workload": name,
            "In communication": share_in_messages(together),
            "On the rank that waits least": share_in_messages(together, "min"),
            "Step, s": f"{seconds_of(together):.3f}",
            "Independent jobs, s": ", ".join(f"{seconds:.3f}" for seconds in apart),
            "Over the slower": f"{seconds_of(together) / max(apart):.3f}",
        }


def overlap(bench: Bench) -> Iterator[Record]:
    for name in bench.options.workloads or ["deep", "S"]:
        trial = bench.trial(name, bench.options.stage)
        # The difference leaves out the start.
        sent = [bench.train_on_two_hosts(replace(trial, timed_steps=steps))[1] for steps in (0, 1)]
        bits = 8 * (sent[1] - sent[0])
        on_one_node = [bench.train(trial)]
        seconds = seconds_of(on_one_node) / 2
        unslowed, slowed = [], []
        for turn in range(bench.options.rounds):
            if turn > 0:
                on_one_node.append(bench.train(trial))
            unslowed.append(bench.train_on_two_hosts(trial)[0])
            slowed.append(bench.train_on_two_hosts(trial, bits / seconds)[0])
        yield {
            "Workload": name,
            "Hosts \N{MULTIPLICATION SIGN} ranks": f"2 \N{MULTIPLICATION SIGN} {trial.ranks // 2}",
            "MB a host and step": f"{bits / 8e6:.0f}",
            "Link, Mbit/s": f"{bits / seconds / 1e6:.0f}",
            "Traffic, s": f"{seconds:.3f}",
            "Step on one node, s": f"{seconds_of(on_one_node):.3f}",
            "At full speed, s": f"{seconds_of(unslowed):.3f}",
            "Step, s": f"{seconds_of(slowed):.3f}",
            "More waiting, s": f"{seconds_waiting(slowed) - seconds_waiting(on_one_node):.3f}",
            "Hidden": f"{1 - (seconds_of(slowed) - seconds_of(on_one_node)) / seconds:.0%}",
        }


SUITES = {suite.__name__: suite for suite in (allreduce, step, overlap)}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("suites", nargs="+", choices=SUITES, metavar="STUDY", help="see above")
    add("--workloads", nargs="+", choices=WORKLOADS, metavar="NAME", help=", ".join(WORKLOADS))
    add("--ranks", type=int, default=2, metavar="N", help="an even number (default: 2)")
    add("--rounds", type=int, default=3, metavar="N", help="launches of each contender (default: 3)")
    add("--steps", type=int, default=5, metavar="N", help="timed steps of a launch (default: 5)")
    add("--stage", type=int, default=3, choices=range(4), help="for overlap (default: 3)")
    add("--set", nargs=2, action="append", default=[], metavar=("KEY", "VALUE"), help="for overlap")
    add("--no-peers", action="store_true", help="leave out gloo and DeepSpeed")
    add("--python", type=Path, help="a Python with torch and deepspeed (default: install one in ~/.cache)")
    add("--build", type=Path, default=REPOSITORY / "build", metavar="DIR", help="default: build")
    options = parser.parse_args()
    if options.ranks < 2 or options.ranks % 2 or min(options.rounds, options.steps) < 1:
        parser.error("--ranks must be even, and it, --rounds and --steps must be positive")
    if options.ranks > len(physical_cores()) and {"allreduce", "step"} & set(options.suites):
        parser.error(f"allreduce and step need a core for each rank, and there are {len(physical_cores())}")
    return options


def main() -> int:
    options = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # ends the ranks too
    lockstep = Lockstep(options.build.resolve(), physical_cores()[: options.ranks], "auto")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            for suite in options.suites:
                print(table(SUITES[suite](Bench(options, lockstep, Path(scratch)))), end="\n\n", flush=True)
    except LaunchError as error:
        print(f"benchmark communication: {error}", file=sys.stderr)
        return 1
    return 0
