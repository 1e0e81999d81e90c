"""Time `lockstep eval --task` beside lm-evaluation-harness, on the same cores, weights and questions.

Each MODEL is a Hugging Face directory. The task is shaped like HellaSwag: a context of 15 to 75 words of this
manual, and four endings of 8 to 40 words, one of which is the manual's own. A round runs both in turn, and a
time is the median over the rounds. Lockstep's is that of the whole command. The harness's is only that of
tokenizing and scoring, with the model loaded and warm, tcmalloc, fused attention, flushed denormals, and the
batch size that was fastest on the first questions.

It fails if in fp32 a log-probability differs by over 1e-3, or an accuracy at all.
"""

import argparse
import json
import random
import re
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from comparison.benchmark import BUILD, processor_name
from comparison.commands import positive
from comparison.launch import LaunchError, output_of, physical_cores, pinned
from comparison.peers import Peers
from comparison.tables import Record, table

MANUAL = Path(__file__).parents[2] / "docs"
TOLERANCE = 1e-3
ACCURACIES = ["accuracy", "accuracy_norm"]


def write_task(path: Path, questions: int) -> None:
    pages = " ".join(page.read_text() for page in sorted(MANUAL.glob("*.md")))
    words = [word for word in pages.split() if re.fullmatch(r"[A-Za-z']+[,.]?", word)]
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(questions):
            length, ending = rng.randint(15, 75), rng.randint(11, 37)
            starts = rng.sample(range(length, len(words) - 40), 4)
            answer = rng.randrange(4)
            context = " ".join(words[starts[answer] - length : starts[answer]])
            choices = [" ".join(words[start : start + ending + rng.randint(-3, 3)]) for start in starts]
            print(json.dumps({"context": context, "choices": choices, "answer": answer}), file=file)


def run_lockstep(lockstep: list[str], model: Path, precision: str, task: Path) -> dict[str, Any]:
    rows = task.with_name("scores.jsonl")
    options = [f"--task={task}", f"--precision={precision}", "--json"]
    options += [f"--per-question={rows}", "--overwrite"]
    start = time.perf_counter()
    result: dict[str, Any] = json.loads(output_of([*lockstep, "eval", str(model), *options]))
    result["seconds"] = time.perf_counter() - start
    return result | {"logprobs": [json.loads(row)["logprobs"] for row in rows.read_text().splitlines()]}


def race(arguments: argparse.Namespace, model: Path, precision: str, task: Path) -> tuple[Record, bool]:
    cores = physical_cores()[: arguments.cores]
    on_cores = pinned(cores, len(cores))
    peers = Peers(arguments.python, cores, "auto")
    environment = peers.environment | {"LD_PRELOAD": str(peers.tcmalloc), "HF_HUB_OFFLINE": "1"}
    harness = [*on_cores, str(arguments.python), "-m", "comparison.harness", str(model), precision, str(task)]
    ours, theirs, batches = [], [], arguments.batches
    for number in range(1, arguments.rounds + 1):
        print(f"{model.name}, {precision}: round {number} of {arguments.rounds}", file=sys.stderr)
        ours.append(run_lockstep([*on_cores, str(arguments.build / "bin/lockstep")], model, precision, task))
        theirs.append(json.loads(output_of([*harness, *map(str, batches)], environment).splitlines()[-1]))
        batches = [theirs[0]["batch"]]
    our_rate, their_rate = (
        arguments.questions / median(run["seconds"] for run in runs) for runs in (ours, theirs)
    )
    difference = max(
        abs(a - b)
        for question in zip(ours[0]["logprobs"], theirs[0]["logprobs"], strict=True)
        for a, b in zip(*question, strict=True)
    )
    agrees = difference <= TOLERANCE and all(ours[0][name] == theirs[0][name] for name in ACCURACIES)
    record = {
        "Model": model.name,
        "Type": precision,
        "Questions/s": f"{our_rate:.2f}",
        f"Harness {theirs[0]['version']}": f"{their_rate:.2f} ({our_rate / their_rate:.2f})",
        "Its batch": str(batches[0]),
        "Largest difference": f"{difference:.1e}",
    } | {name: f"{ours[0][name]:.3f}, {theirs[0][name]:.3f}" for name in ACCURACIES}
    return record, agrees or precision != "fp32"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="+", type=Path, metavar="MODEL")
    add("--precisions", nargs="+", choices=["fp32", "bf16"], default=["fp32"])
    add("--questions", type=positive, default=64, metavar="N", help="default: 64")
    add(
        "--batches",
        nargs="+",
        type=positive,
        default=[1, 4, 8, 16, 32],
        metavar="N",
        help="the harness tries",
    )
    add("--rounds", type=positive, default=3, metavar="N", help="turns of each contender (default: 3)")
    add("--cores", type=positive, default=2, metavar="N", help="physical cores to use (default: 2)")
    add("--python", type=Path, default=Path(sys.executable), help="one with lm_eval and transformers")
    add("--build", type=Path, default=BUILD, metavar="DIR", help="the build to measure (default: build)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        task = Path(scratch) / "task.jsonl"
        write_task(task, arguments.questions)
        try:
            races = [
                race(arguments, model, precision, task)
                for model in arguments.models
                for precision in arguments.precisions
            ]
        except LaunchError as error:
            print(f"benchmark scoring: {error}", file=sys.stderr)
            return 1
    print(f"{len(physical_cores()[: arguments.cores])} cores of {processor_name()}")
    print("In brackets, Lockstep's rate over the harness's. Its accuracies follow Lockstep's.\n")
    print(table([record for record, _ in races]))
    return 0 if all(agrees for _, agrees in races) else 1
