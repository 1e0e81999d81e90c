"""Run `lockstep generate` as one rank on all the cores, and as one rank on each core, with the layers split.

A round gives each in turn the same prompt, and lets it decode greedily in a fresh process. Rates are medians
over the rounds. The exit status is 1 if the two ever choose different tokens.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from statistics import median

from comparison.benchmark import BUILD, UsageError, processor_name
from comparison.generators import Rates
from comparison.launch import LaunchError, failure, physical_cores
from comparison.lockstep import Lockstep

PRECISIONS = ["fp32", "bf16", "fp16"]
PROMPT = (
    "A cluster's queue gives a job a few hours at a time, and seldom the same nodes twice. A program that "
    "trains a large model there has to save its state before the time is up, and to go on from it later, on "
    "however many processors it then gets. Its authors also want to know in advance how much memory it will "
    "take, since a job that fails in its first minute has still waited for days. What else they learnt is"
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="+", type=Path, metavar="MODEL")
    add("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS[:2])
    add("--prompt", default=PROMPT, metavar="TEXT", help="the text to continue")
    add("--tokens", type=int, default=64, metavar="N", help="tokens to decode (default: 64)")
    add("--rounds", type=int, default=5, metavar="N", help="turns of each layout (default: 5)")
    add("--cores", type=int, default=2, metavar="N", help="physical cores to use (default: 2)")
    add("--build", type=Path, default=BUILD, metavar="DIR", help="the build to measure (default: build)")
    return parser.parse_args()


def generate(command: list[str]) -> tuple[list[int], Rates]:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0 or "only rank 0" in done.stderr:
        raise failure(command, done.returncode, done.stderr)
    return json.loads(done.stdout)["ids"], Rates(*map(float, re.findall(r"([\d.]+) tokens/s", done.stderr)))


def race(lockstep: Lockstep, model: Path, precision: str, arguments: argparse.Namespace) -> bool:
    """Prints a row of the table, and tells whether the tokens were the same."""
    program = [str(lockstep.build / "bin/lockstep"), "generate", str(model), f"--precision={precision}"]
    # The first token comes with the prompt.
    program += [f"--prompt={arguments.prompt}", f"--tokens={arguments.tokens + 1}"]
    program += ["--temperature=0", "--ignore-eos", "--json"]
    cores = len(lockstep.cores)
    layouts = lockstep.on_ranks(1, cores, program), lockstep.on_ranks(cores, 1, program)
    rounds = [[generate(command) for command in layouts] for _ in range(arguments.rounds)]

    cells = [model.name, precision]
    for phase in Rates._fields:
        threads, ranks = (median(getattr(runs[layout][1], phase) for runs in rounds) for layout in (0, 1))
        cells += [f"{threads:.4g}", f"{ranks:.4g} ({ranks / threads:.2f})"]
    same = len({tuple(ids) for runs in rounds for ids, _ in runs}) == 1
    print(f"| {' | '.join(cells)} | {'the same' if same else 'DIFFERENT'} |", flush=True)
    return same


def benchmark(arguments: argparse.Namespace) -> int:
    cores = physical_cores()
    if not 2 <= arguments.cores <= len(cores):
        raise UsageError(
            f"--cores {arguments.cores} is out of range; use at least 2 of the {len(cores)} here"
        )
    if min(arguments.tokens, arguments.rounds) < 1:
        raise UsageError("--tokens and --rounds must be at least 1")
    if not (arguments.build / "bin/lockstep").exists():
        raise UsageError(f"{arguments.build}/bin/lockstep is missing; run tools/quickstart, or pass --build")
    lockstep = Lockstep(arguments.build, cores[: arguments.cores], "auto")
    print(f"{arguments.cores} cores of {processor_name()}")
    print("Tokens a second; in brackets, the ranks' rate over the threads'.\n")
    print("| Model | Type | Prompt, threads | Ranks | Decode, threads | Ranks | Tokens |")
    print("|---|---|--:|--:|--:|--:|---|", flush=True)
    verdicts = [
        race(lockstep, model, precision, arguments)
        for model in arguments.models
        for precision in arguments.precisions
    ]
    return 0 if all(verdicts) else 1


def main() -> int:
    try:
        return benchmark(parse_arguments())
    except (UsageError, LaunchError, OSError) as error:
        print(f"benchmark tensor: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 1
