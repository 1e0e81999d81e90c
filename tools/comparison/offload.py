"""Offload to a disk beside training in memory: its speed, what it saves, and a model beyond the memory."""

import argparse
import mmap
import os
import signal
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from comparison.launch import LaunchError, measure, physical_cores
from comparison.lockstep import Lockstep
from comparison.results import Run
from comparison.suites import STANDARD, Contender, Trial
from comparison.workload import Workload

MIB = 1 << 20

# layers, hidden, heads, ffn_hidden, sequence, vocabulary, micro_batch, global_batch
SPEED = replace(STANDARD["M"], global_batch=8)
DEEP = Workload(48, 512, 8, 2048, 256, 8192, 1, 2)
LARGE = Workload(40, 2048, 16, 8192, 32, 50304, 1, 1)


def disk_rates(directory: Path) -> tuple[float, float]:
    """Bytes a second that direct calls of 64 MiB read and overwrite, in a file of 1 GiB."""
    buffer = mmap.mmap(-1, 64 * MIB, flags=mmap.MAP_PRIVATE)
    buffer.madvise(mmap.MADV_HUGEPAGE)  # as a rank's memory is
    buffer.write(os.urandom(MIB) * 64)
    offsets = range(0, 1024 * MIB, len(buffer))
    with tempfile.NamedTemporaryFile(dir=directory) as file:
        descriptor = os.open(file.name, os.O_RDWR | os.O_DIRECT)
        seconds = []
        for transfer in (os.pwritev, os.pwritev, os.preadv):
            start = time.monotonic()
            for offset in offsets:
                transfer(descriptor, [buffer], offset)
            seconds.append(time.monotonic() - start)
        os.close(descriptor)
    return offsets.stop / seconds[2], offsets.stop / seconds[1]


@dataclass(frozen=True)
class Bench:
    lockstep: Lockstep
    options: argparse.Namespace

    def run(self, workload: Workload, stage: int, *, offload: bool, recompute: bool = False) -> Run:
        options = self.options
        contender = Contender("lockstep", "lockstep", stage, recompute=recompute)
        trial = Trial(
            "offload", "", workload, options.ranks, options.threads, contender, 0, options.steps, True
        )
        changes: dict[str, object] = {"run.save": "false"}
        if offload:
            changes |= {"zero.offload": "nvme", "zero.offload_path": options.path, **dict(options.set)}
        with tempfile.TemporaryDirectory() as scratch:
            return measure([self.lockstep.command(trial, Path(scratch), changes)], {}, Path(scratch) / "run")

    def speed(self) -> None:
        print("| Stage | In memory, s a step | Offloaded | Speed | Outside the passes | MiB a rank |")
        print("|---|---|---|---|---|---|")
        for stage in self.options.stages:
            runs: dict[bool, list[Run]] = {False: [], True: []}
            for _ in range(self.options.rounds):
                for offload, results in runs.items():
                    results.append(self.run(SPEED, stage, offload=offload))
            if runs[True][0].losses != runs[False][0].losses:
                raise LaunchError(f"the losses at stage {stage} differ")
            before, after = (median(s for run in each for s in run.step_seconds) for each in runs.values())
            outside = " and ".join(f"{median(map(share_outside_passes, each)):.1%}" for each in runs.values())
            peaks = " and ".join(f"{peak_mib(each[0]):,}" for each in runs.values())
            print(
                f"| {stage} | {before:.2f} | {after:.2f} | {before / after:.2f} | {outside} | {peaks} |",
                flush=True,
            )

    def deep(self) -> None:
        plain = self.run(DEEP, 0, offload=False)
        lean = self.run(DEEP, 3, offload=True, recompute=True)
        if lean.losses != plain.losses:
            raise LaunchError("the deep model's losses differ")
        print(
            f"{plain.summary['parameters']:,} parameters: {peak_mib(plain):,} MiB a rank at stage 0, and "
            f"{peak_mib(lean):,} offloaded with recomputation ({peak_mib(lean) / peak_mib(plain):.3f})"
        )

    def large(self) -> None:
        run = self.run(replace(LARGE, global_batch=self.options.ranks), 3, offload=True, recompute=True)
        print(
            f"{run.summary['parameters']:,} parameters: {peak_mib(run):,} MiB a rank in memory and "
            f"{run.summary['offload']['disk_bytes'] // MIB:,} on disk"
        )
        for loss, seconds in zip(run.losses, run.step_seconds, strict=True):
            print(f"loss {loss:.4f} in {seconds:.1f} s")


def peak_mib(run: Run) -> int:
    return int(run.summary["peak_rss_bytes"]) // MIB


def share_outside_passes(run: Run) -> float:
    """It holds all waits for the disk, and a machine's changing speed moves it little."""
    seconds = {phase: float(spread["mean"]) for phase, spread in run.summary["phases"].items()}
    return 1 - (seconds["forward"] + seconds["backward"]) / sum(seconds.values())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "suite",
        choices=["speed", "deep", "large"],
        help="M with 8 micro-batches a step; the peak of 48 layers; 2.1 billion parameters, on 34 GB of disk",
    )
    add("--path", type=Path, required=True, metavar="DIR", help="zero.offload_path")
    add("--ranks", type=int, default=1, metavar="N", help="(default: 1)")
    add("--threads", type=int, default=2, metavar="N", help="of each rank (default: 2)")
    add("--steps", type=int, default=3, metavar="N", help="in a run (default: 3)")
    add("--stages", type=int, nargs="+", choices=range(4), default=[2, 3], help="for speed (default: 2 3)")
    add("--rounds", type=int, default=1, metavar="N", help="runs of each contender, for speed (default: 1)")
    add("--set", nargs=2, action="append", default=[], metavar=("KEY", "VALUE"), help="for offloaded runs")
    add(
        "--build",
        type=Path,
        default=Path(__file__).parents[2] / "build",
        metavar="DIR",
        help="(default: build)",
    )
    options = parser.parse_args()
    if min(options.ranks, options.threads, options.rounds, options.steps) < 1:
        parser.error("use at least one rank, thread, round and step")
    return options


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running job is ended too
    options = parse_arguments()
    bench = Bench(Lockstep(options.build, physical_cores(), "auto"), options)
    try:
        reads, writes = disk_rates(options.path)
        print(f"The disk reads {reads / 1e9:.1f} GB/s and writes {writes / 1e9:.1f} GB/s.\n", flush=True)
        {"speed": bench.speed, "deep": bench.deep, "large": bench.large}[options.suite]()
    except (LaunchError, OSError) as error:
        print(f"benchmark offload: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 1
    return 0
