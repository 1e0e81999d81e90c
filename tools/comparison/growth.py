"""See that nothing grows faster than the job does.

long    10,000 steps of a tiny GPT on 2 ranks, with a save and an evaluation every 100. For each fifth of
        the run: the median step, and the most anonymous memory and open files of any rank.
start   One step on 2 ranks, and again with ten and a hundred times the data, the steps or the layers, in
        both orders of samples: the time until it is done, and the peak memory beyond the plan.
"""

import argparse
import csv
import os
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from array import array
from collections.abc import Iterator
from pathlib import Path

from comparison.launch import LaunchError, failure, measure, physical_cores
from comparison.lockstep import Lockstep, write_random_dataset
from comparison.workload import Settings, Workload, parameter_file

TINY = Workload(2, 64, 2, 256, 64, 257, 2, 4)
LONG_STEPS = 10_000
DOCUMENT = 1000  # tokens
MIB = 2**20


def command(lockstep: Lockstep, scratch: Path, changes: Settings) -> list[str]:
    settings = {
        **TINY.settings(),
        "data.path": scratch / "tokens",
        "optimizer.lr": 1e-3,
        "run.dir": scratch / "run",
        **changes,
    }
    (scratch / "input.ini").write_text(parameter_file(settings))
    return lockstep.on_ranks(
        2, 1, [str(lockstep.build / "bin/lockstep"), "train", str(scratch / "input.ini")]
    )


def ranks_below(pid: int) -> list[int]:
    children = [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    return [rank for child in children for rank in ranks_below(child)] or [pid]


def holdings(rank: int) -> tuple[int, int]:
    """Bytes of anonymous memory, and open files."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{rank}/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) * 1024, len(os.listdir(f"/proc/{rank}/fd"))


def long_run(lockstep: Lockstep, scratch: Path) -> Iterator[str]:
    write_random_dataset(scratch / "tokens", 2_000_000, TINY.vocabulary)
    every = {"train.steps": LONG_STEPS, "train.eval_every": 100, "run.save_every": 100}
    words = command(lockstep, scratch, every)
    metrics, log = scratch / "run/metrics.csv", scratch / "log"
    seen: list[list[tuple[int, int]]] = [[] for _ in range(5)]
    with log.open("w") as output, subprocess.Popen(words, stdout=output, stderr=output) as job:
        while job.poll() is None:
            time.sleep(0.2)
            try:
                steps = metrics.read_bytes().count(b"\n") - 1
                if 0 < steps < LONG_STEPS:
                    seen[5 * steps // LONG_STEPS] += [holdings(rank) for rank in ranks_below(job.pid)]
            except (OSError, KeyError):
                continue  # before the first step, or after the last
    if job.returncode != 0:
        raise failure(words, job.returncode, log.read_text())
    seconds = [float(row["seconds"]) for row in csv.DictReader(metrics.read_text().splitlines())]
    yield "| Steps | Median step, ms | Anonymous memory, MiB | Open files |\n|---|--:|--:|--:|"
    for fifth, samples in enumerate(seen):
        begin, end = fifth * LONG_STEPS // 5, (fifth + 1) * LONG_STEPS // 5
        memory, files = (max(column) for column in zip(*samples, strict=True))
        step = statistics.median(seconds[begin:end])
        yield f"| {begin + 1} to {end} | {1000 * step:.2f} | {memory / MIB:.1f} | {files} |"


def write_zeros(prefix: Path, documents: int) -> None:
    """Documents of 16-bit zeros, in a file with holes."""
    with prefix.with_suffix(".bin").open("wb") as tokens:
        tokens.truncate(2 * DOCUMENT * documents)
    with prefix.with_suffix(".idx").open("wb") as index:
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, documents, documents + 1))
        (array("i", [DOCUMENT]) * documents).tofile(index)
        array("q", range(0, 2 * DOCUMENT * documents, 2 * DOCUMENT)).tofile(index)
        array("q", range(documents + 1)).tofile(index)


def starts(lockstep: Lockstep, scratch: Path) -> Iterator[str]:
    yield "| Order | Tokens | Steps | Layers | First step done, s | MiB planned | MiB beyond |"
    yield "|---|--:|--:|--:|--:|--:|--:|"
    base = (100_000, 100_000, 10)  # documents, steps, layers
    larger = [
        tuple(size * (times if place == grown else 1) for place, size in enumerate(base))
        for grown in range(len(base))
        for times in (10, 100)
    ]
    for order in ("stream", "megatron"):
        for documents, steps, layers in [base, *larger]:
            with tempfile.TemporaryDirectory(dir=scratch) as name:
                write_zeros(Path(name, "tokens"), documents)
                changes = {
                    "data.order": order,
                    "train.steps": steps,
                    "model.layers": layers,
                    "run.stop_after": 1,
                }
                run = measure([command(lockstep, Path(name), changes)], {}, Path(name, "run"))
            planned = run.summary["memory"]["planned"]
            yield (
                f"| {order} | {documents * DOCUMENT:.0e} | {steps:.0e} | {layers} | {run.start_seconds:.2f} "
                f"| {planned / MIB:.0f} | {(run.summary['peak_rss_bytes'] - planned) / MIB:.0f} |"
            )


def main() -> int:
    studies = {"long": long_run, "start": starts}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("study", choices=studies)
    parser.add_argument(
        "--build", type=Path, default=Path(__file__).resolve().parents[2] / "build", metavar="DIR"
    )
    arguments = parser.parse_args()
    lockstep = Lockstep(arguments.build, physical_cores()[:2], "auto")
    try:
        with tempfile.TemporaryDirectory(prefix="lockstep-growth-") as scratch:
            for line in studies[arguments.study](lockstep, Path(scratch)):
                print(line, flush=True)
    except (LaunchError, OSError) as error:
        print(f"benchmark growth: {error}", file=sys.stderr)
        return 1
    return 0
