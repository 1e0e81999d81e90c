"""Time attention with a window, forward and backward, as the sequence grows.

The times are those of `kernel-benchmark step`, within real steps of a one-layer Mistral with the heads of
Gemma-3-270M. Each micro-batch has the same number of tokens. A round takes each length in turn, and the table
has the medians of the rounds, for one sequence. The last column is the time for each score that a query sees,
over that at the first length. It stays at 1 if the time grows linearly; the exit status is 1 above 1.15.
"""

import argparse
import re
import tempfile
from pathlib import Path
from statistics import median

from comparison.benchmark import BUILD
from comparison.commands import positive
from comparison.launch import LaunchError, output_of, physical_cores, pinned
from comparison.tables import table
from comparison.workload import LR, Workload, parameter_file, visible_keys

LENGTHS = (2048, 4096, 8192, 16384)
PASSES = ("forward", "backward")
MOST_GROWTH = 1.15


def milliseconds(options: argparse.Namespace, length: int) -> dict[str, float]:
    """Of each pass over one sequence."""
    batch = LENGTHS[-1] // length
    workload = Workload(
        1, 64, 4, 64, length, 257, batch, batch, "mistral", kv_heads=1, head_size=256, window=options.window
    )
    settings = {"train.precision": options.precision, "train.steps": 5, "optimizer.lr": LR}
    cores = physical_cores()[: options.cores]
    with tempfile.NamedTemporaryFile("w", suffix=".ini") as file:
        print(parameter_file({**workload.settings(), **settings, "data.path": "none"}), file=file, flush=True)
        step = [str(options.build / "bin/kernel-benchmark"), "step", file.name]
        printed = output_of([*pinned(cores, len(cores)), *step])
    return {
        name: float(time) / batch for name, time in re.findall(r"attention, (\w+) *\| *([\d.]+)", printed)
    }


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--window", type=positive, default=512, metavar="N", help="keys that a query sees (default: 512)")
    add("--precision", choices=["fp32", "bf16"], default="fp32")
    add("--rounds", type=positive, default=3, metavar="N", help="turns of each length (default: 3)")
    add("--cores", type=positive, default=2, metavar="N", help="the most physical cores to use (default: 2)")
    add("--build", type=Path, default=BUILD, metavar="DIR", help="the build to measure (default: build)")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    try:
        rounds = [
            {length: milliseconds(options, length) for length in LENGTHS} for _ in range(options.rounds)
        ]
    except LaunchError as error:
        raise SystemExit(f"benchmark window: {error}") from error
    times = {n: {name: median(turn[n][name] for turn in rounds) for name in PASSES} for n in LENGTHS}
    per_score = {n: sum(times[n].values()) / (n * visible_keys(n, options.window)) for n in LENGTHS}
    growth = {n: per_score[n] / per_score[LENGTHS[0]] for n in LENGTHS}
    print(
        table(
            {
                "Positions": f"{length:,}",
                **{f"{name.capitalize()}, ms": f"{time:.1f}" for name, time in times[length].items()},
                "Time for a visible score": f"{growth[length]:.2f}",
            }
            for length in LENGTHS
        )
    )
    return 0 if max(growth.values()) <= MOST_GROWTH else 1
