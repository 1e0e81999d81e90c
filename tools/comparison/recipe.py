"""How soon inputs/recipe.ini reaches the validation loss of AdamW with a cosine.

The text is the manuals of Linux (GPL-2.0), Python (PSF licence) and Perl (Artistic licence), which `apt-get
download` fetches from Debian. One file in 40 is held out, and the tokenizer is trained on the others. The
baseline is the same input with AdamW and a cosine to zero, on 8 million tokens seen once.

Each contender has three runs on the first seed for tuning. The baseline tries learning rates, and the recipe
lengths, of which the shortest that ends 0.02 below the baseline's best loss wins. The two winners then run on
two more seeds. A run has one core and never waits, so its wall time is counted as the processor time of the
whole command, which other programs do not lengthen. Finished runs are not repeated. The exit status is 1
unless the recipe reaches the baseline's mean loss in 0.7 of its mean time.

Needs tokenizers, and about fifty minutes on two cores with AVX2.
"""

import argparse
import csv
import hashlib
import json
import os
import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from statistics import mean
from typing import NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from comparison.benchmark import BUILD
from comparison.commands import positive
from comparison.launch import LaunchError, failure, output_of, physical_cores, pinned
from comparison.tables import Record, table
from comparison.workload import Settings

INPUT = Path(__file__).resolve().parents[2] / "inputs/recipe.ini"
PACKAGES = ("linux-doc-6.1", "python3.11-doc", "perl-doc")
VOCABULARY = 4096
END = "<|endoftext|>"

ADAMW: Settings = {
    "train.steps": 1954,
    "optimizer.type": "adamw",
    "optimizer.schedule": "cosine",
    "optimizer.warmup_steps": 100,
}
BASELINES: list[Settings] = [{**ADAMW, "optimizer.lr": lr} for lr in (1e-3, 2e-3, 4e-3)]
RECIPES: list[Settings] = [
    {"train.steps": steps, "optimizer.cooldown_steps": steps * 6 // 11} for steps in (700, 800, 900)
]
TUNED = BASELINES[1], RECIPES[2]
SEEDS = (0, 1, 2)
MOST_TIME = 0.7
MARGIN = 0.02  # of a loss, for the luck of one seed


def prepare_data(lockstep: Path, packages: list[str]) -> None:
    """Leaves the datasets that the input names."""
    if Path("data/manuals-valid.idx").exists():
        return
    output_of(["apt-get", "download", *packages])
    for package in Path().glob("*.deb"):
        output_of(["dpkg-deb", "--extract", str(package), "text"])
    found = sorted(file for pattern in ("*.rst.txt", "*.pod") for file in Path("text").rglob(pattern))
    texts = [file.read_text(errors="replace") for file in found if "translations" not in file.parts]
    random.Random(0).shuffle(texts)
    parts = {"train": texts[len(texts) // 40 :], "valid": texts[: len(texts) // 40]}

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=[END], initial_alphabet=alphabet)
    tokenizer.train_from_iterator(parts["train"], trainer)
    tokenizer.save("tokenizer.json")
    Path("tokenizer_config.json").write_text(json.dumps({"eos_token": END}))
    for name, part in parts.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in part))
        options = ["--tokenizer", "tokenizer.json", "--output", f"data/manuals-{name}"]
        output_of([str(lockstep), "prepare", f"{name}.jsonl", *options])


def input_for(settings: Settings) -> str:
    """A cosine has no cooldown."""
    lines = INPUT.read_text().splitlines(keepends=True)
    return "".join(line for line in lines if settings in RECIPES or not line.startswith("cooldown"))


def processor_seconds(command: list[str]) -> float:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise failure(command, os.waitstatus_to_exitcode(status), "")
    return usage.ru_utime + usage.ru_stime


class Result(NamedTuple):
    loss: float
    seconds: float
    tokens: int


@dataclass(frozen=True)
class Runner:
    lockstep: Path
    cores: list[int]

    def train(self, settings: Settings, seed: int, core: int) -> Result:
        """On one core."""
        flags = [f"--{key}={value}" for key, value in settings.items()]
        name = hashlib.sha256(f"{INPUT.read_text()} {flags}".encode()).hexdigest()[:8]
        run_dir = Path(f"runs/{name}-{seed}")
        record = run_dir.with_suffix(".json")
        if not record.exists():
            shutil.rmtree(run_dir, ignore_errors=True)
            file = run_dir.with_suffix(".ini")
            file.parent.mkdir(exist_ok=True)
            file.write_text(input_for(settings))
            command = [str(self.lockstep), "train", str(file), f"--train.seed={seed}", f"--run.dir={run_dir}"]
            seconds = processor_seconds([*pinned([core], 1), *command, *flags])
            *_, last = csv.DictReader((run_dir / "metrics.csv").read_text().splitlines())
            record.write_text(json.dumps([float(last["valid_loss"]), seconds, int(last["tokens"])]))
        return Result(*json.loads(record.read_text()))

    def train_all(self, runs: list[tuple[Settings, int]]) -> list[Result]:
        """Each run takes the next core that is free."""
        free: SimpleQueue[int] = SimpleQueue()
        for core in self.cores:
            free.put(core)

        def train(run: tuple[Settings, int]) -> Result:
            core = free.get()
            try:
                return self.train(*run, core)
            finally:
                free.put(core)

        with ThreadPoolExecutor(len(self.cores)) as pool:
            return list(pool.map(train, runs))


def row(settings: Settings, seed: object, result: Result) -> Record:
    return {
        "Contender": "baseline" if settings in BASELINES else "recipe",
        "Setting": f"lr {settings['optimizer.lr']}"
        if settings in BASELINES
        else f"{settings['train.steps']} steps",
        "Seed": str(seed),
        "Tokens": f"{result.tokens:,}",
        "Validation loss": f"{result.loss:.4f}",
        "Seconds": f"{result.seconds:.1f}",
    }


def tune(runner: Runner) -> tuple[Settings, Settings]:
    """The best baseline, and the shortest recipe that clearly reaches its loss, or else the longest."""
    results = runner.train_all([(settings, SEEDS[0]) for settings in BASELINES + RECIPES])
    print(
        table(row(s, SEEDS[0], result) for s, result in zip(BASELINES + RECIPES, results, strict=True)),
        end="\n\n",
    )
    losses = [result.loss for result in results]
    target = min(losses[: len(BASELINES)])
    reaching = (
        s for s, loss in zip(RECIPES, losses[len(BASELINES) :], strict=True) if loss <= target - MARGIN
    )
    return BASELINES[losses.index(target)], next(reaching, RECIPES[-1])


def race(runner: Runner, contenders: tuple[Settings, Settings]) -> bool:
    runs = [(settings, seed) for seed in SEEDS for settings in contenders]
    results = runner.train_all(runs)
    baseline, recipe = (
        Result(mean(r.loss for r in own), mean(r.seconds for r in own), own[0].tokens)
        for own in (results[::2], results[1::2])
    )
    rows = [row(*run, result) for run, result in zip(runs, results, strict=True)]
    print(table([*rows, row(contenders[0], "mean", baseline), row(contenders[1], "mean", recipe)]))
    print(f"\nThe recipe takes {recipe.seconds / baseline.seconds:.2f} of the baseline's time.")
    return recipe.loss <= baseline.loss and recipe.seconds <= MOST_TIME * baseline.seconds


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("directory", type=Path, help="for the text, the datasets and the runs: 500 MB")
    add("--packages", nargs="+", default=PACKAGES, metavar="NAME", help="default: those of Debian 12")
    add("--no-tuning", action="store_true", help="race the two that have won the tuning before")
    add("--cores", type=positive, default=2, metavar="N", help="the most runs at a time (default: 2)")
    add("--build", type=Path, default=BUILD, metavar="DIR", help="the build to measure (default: build)")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    runner = Runner(options.build.resolve() / "bin/lockstep", physical_cores()[: options.cores])
    options.directory.mkdir(parents=True, exist_ok=True)
    os.chdir(options.directory)
    try:
        prepare_data(runner.lockstep, options.packages)
        return 0 if race(runner, TUNED if options.no_tuning else tune(runner)) else 1
    except (LaunchError, FileNotFoundError) as error:
        raise SystemExit(f"benchmark recipe: {error}") from error
