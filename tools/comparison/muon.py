"""The share of Muon's update in a step of nearly 64,000 tokens on the model of workload M.

A run's first step is short, since it is computed twice to find the gradient's grids. The share is the mean
time of the two updates, on the slowest rank, over that of the second step. The exit status is 1 above 5%.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from comparison.benchmark import BUILD
from comparison.commands import positive
from comparison.launch import LaunchError, measure, physical_cores
from comparison.lockstep import Lockstep
from comparison.suites import LOCKSTEP_DEFAULT, STANDARD, Trial
from comparison.workload import Settings

WORKLOAD = replace(STANDARD["M"], global_batch=62)
MUON: Settings = {
    "optimizer.type": "muon",
    "train.rampup_start": 2,
    "train.rampup_increment": WORKLOAD.global_batch - 2,
    "train.rampup_samples": 2,
    "run.save": "false",
}
MOST_SHARE = 0.05


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    add("--ranks", type=positive, default=2, metavar="N", help="default: 2")
    add("--threads", type=positive, default=1, metavar="N", help="of each rank (default: 1)")
    add("--instruction-set", default="auto", metavar="NAME", help="as run.instruction_set")
    add("--build", type=Path, default=BUILD, metavar="DIR", help="the build to measure (default: build)")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    lockstep = Lockstep(options.build, physical_cores(), options.instruction_set)
    contender = replace(LOCKSTEP_DEFAULT, precision=options.precision)
    trial = Trial("muon", "M", WORKLOAD, options.ranks, options.threads, contender, 1, 1, every_round=False)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            run = measure([lockstep.command(trial, Path(scratch), MUON)], {}, Path(scratch) / "run")
        except LaunchError as error:
            raise SystemExit(f"benchmark muon: {error}") from error
    if run.summary["steps_repeated"] > 1:
        raise SystemExit("benchmark muon: the second step was computed twice, so its time does not count")
    update, step = run.summary["phases"]["update"]["max"] / trial.steps, run.step_seconds[-1]
    tokens = WORKLOAD.tokens_per_step
    print(f"{tokens:,} tokens in {step:.1f} s; the update takes {update:.2f} s, {update / step:.1%}")
    return 0 if update <= MOST_SHARE * step else 1
