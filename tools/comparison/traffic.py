"""Count the bytes that a training step puts on the cable between two hosts, both ways and with all headers.

It trains for STEPS steps and for twice as many, so that starting up and the first STEPS cancel. The hosts are
network namespaces, and the launcher must be MPICH's.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from comparison.launch import LaunchError, failure

ROOT = Path(__file__).resolve().parents[2]


def bytes_of_job(ranks: int, steps: int, arguments: list[str]) -> int:
    with tempfile.TemporaryDirectory(prefix="lockstep-benchmark-") as scratch:
        command = [str(ROOT / "tests/network/two-hosts"), "mpiexec", "-n", str(ranks)]
        command += [str(ROOT / "build/bin/lockstep"), "train", *arguments, f"--run.dir={scratch}"]
        command += [f"--run.stop_after={steps}", "--run.save=false", "--train.eval_every=0"]
        # Each host would take all cores for its own, and ranks that stall make the count vary by a tenth.
        environment = {"OMP_NUM_THREADS": "1", **os.environ}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise failure(command, done.returncode, done.stderr)
    return sum(map(int, done.stderr.splitlines()[-1].split()[2:]))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ranks", type=int, metavar="RANKS")
    parser.add_argument("steps", type=int, metavar="STEPS")
    parser.add_argument("input", metavar="INPUT")
    parser.add_argument("keys", nargs=argparse.REMAINDER, help="--section.key=value, as for `lockstep train`")
    options = parser.parse_args()
    if min(options.ranks, options.steps) < 1:
        parser.error("RANKS and STEPS must be positive")
    try:
        short, long = (
            bytes_of_job(options.ranks, steps, [options.input, *options.keys])
            for steps in (options.steps, 2 * options.steps)
        )
    except (LaunchError, OSError) as error:
        print(f"benchmark traffic: {error}", file=sys.stderr)
        return 1
    print(f"{(long - short) // options.steps} bytes a step")
    return 0
