"""Runs a program's ranks on given cores and reads what they leave in their run directory."""

import csv
import json
import os
import shlex
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from comparison.results import Run

Environment = dict[str, str]  # additions to this process's own


class LaunchError(Exception):
    """A program failed. The message holds the end of its output."""


def physical_cores() -> list[int]:
    """One hardware thread of each core that this process may use."""
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return list(cores.values())


def pinned(cores: Sequence[int], threads: int, rank: int = 0) -> list[str]:
    """The prefix of a rank's command. Ranks share cores only if there are too few."""
    own = (cores[(rank * threads + thread) % len(cores)] for thread in range(threads))
    binding = [f"OMP_NUM_THREADS={threads}", "OMP_PROC_BIND=close", "OMP_PLACES=threads"]
    return ["taskset", "--cpu-list", ",".join(map(str, own)), "env", *binding]


def failure(command: Sequence[str], status: int, output: str) -> LaunchError:
    tail = "\n".join(output.splitlines()[-20:])
    return LaunchError(f"exit status {status} from {shlex.join(command)}\n{tail}")


def output_of(command: Sequence[str], environment: Environment | None = None) -> str:
    env = os.environ | (environment or {})
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise failure(command, done.returncode, done.stdout + done.stderr)
    return done.stdout.strip()


def measure(commands: Sequence[Sequence[str]], environment: Environment, run_dir: Path) -> Run:
    """Runs the commands side by side until all have ended or one has failed."""
    metrics, log = run_dir / "metrics.csv", run_dir.with_suffix(".log")
    processes: list[subprocess.Popen[bytes]] = []
    start_seconds = None
    launched = time.monotonic()
    try:
        with log.open("w") as output:
            processes.extend(
                subprocess.Popen(
                    command,
                    env=os.environ | environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                )
                for command in commands
            )
        while True:
            statuses = [process.poll() for process in processes]
            if start_seconds is None and metrics.exists() and metrics.read_text().count("\n") > 1:
                start_seconds = time.monotonic() - launched
            for command, status in zip(commands, statuses, strict=True):
                if status:
                    raise failure(command, status, log.read_text(errors="replace"))
            if None not in statuses:
                break
            time.sleep(0.01 if start_seconds is None else 0.25)  # keep off the cores while steps are timed
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait()
    if start_seconds is None:
        raise LaunchError(f"no step was recorded by {shlex.join(commands[0])}")
    steps = list(csv.DictReader(metrics.read_text().splitlines()))
    return Run(
        start_seconds=start_seconds,
        step_seconds=[float(step["seconds"]) for step in steps],
        losses=[float(step["loss"]) for step in steps],
        summary=json.loads((run_dir / "summary.json").read_text()),
    )
