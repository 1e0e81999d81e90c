"""Lockstep as a contender."""

import random
import re
import struct
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from comparison.launch import measure, output_of, pinned
from comparison.results import Run
from comparison.suites import Trial
from comparison.workload import CLIP, LR, WEIGHT_DECAY, Settings, parameter_file


def write_dataset(prefix: Path, entries: Sequence[Iterable[int]]) -> None:
    """A document for each entry, as int32 in Megatron's format."""
    ids = [array("i", entry) for entry in entries]
    prefix.with_suffix(".bin").write_bytes(b"".join(entry.tobytes() for entry in ids))
    lengths = array("i", map(len, ids))
    offsets = array("q", accumulate((4 * length for length in lengths[:-1]), initial=0))
    # The version, the type of the ids, the entries and the documents' boundaries.
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 4, len(ids), len(ids) + 1)
    tables = (lengths, offsets, array("q", range(len(ids) + 1)))
    prefix.with_suffix(".idx").write_bytes(header + b"".join(table.tobytes() for table in tables))


def write_random_dataset(prefix: Path, tokens: int, vocabulary: int) -> None:
    write_dataset(prefix, [random.Random(0).choices(range(vocabulary), k=tokens)])


@dataclass(frozen=True)
class Lockstep:
    build: Path
    cores: list[int]
    instruction_set: str

    def peak_flops(self) -> float:
        command = [str(self.build / "bin/kernel-benchmark"), "peak"]
        if self.instruction_set != "auto":
            command.append(self.instruction_set)
        return float(output_of(pinned(self.cores, len(self.cores)) + command))

    def without_16_bits(self) -> str:
        if self.instruction_set != "auto":
            return self.instruction_set
        return "avx512" if "avx512bw" in Path("/proc/cpuinfo").read_text() else "avx2"

    def launcher(self) -> str:
        """The mpiexec that belongs to the MPI library of the build."""
        cache = self.build / "CMakeCache.txt"
        found = cache.exists() and re.search(
            r"^MPIEXEC_EXECUTABLE:\w+=(/.+)$", cache.read_text(), re.MULTILINE
        )
        return found[1] if found else "mpiexec"

    def on_ranks(self, ranks: int, threads: int, program: list[str]) -> list[str]:
        # A segment per rank pins it the same way as the peers, under any MPI.
        segments = ([":", "-n", "1", *pinned(self.cores, threads, rank), *program] for rank in range(ranks))
        words = [word for segment in segments for word in segment]
        return [self.launcher(), *words[1:]]

    def run(self, trial: Trial, scratch: Path) -> Run:
        return measure([self.command(trial, scratch)], {}, scratch / "run")

    def command(self, trial: Trial, scratch: Path, changes: Settings | None = None) -> list[str]:
        """Writes the trial's data and input in `scratch`. The run directory will be scratch/run."""
        workload, contender = trial.workload, trial.contender
        data, run_dir, input_file = scratch / "tokens", scratch / "run", scratch / "input.ini"
        write_random_dataset(data, trial.steps * workload.tokens_per_step + 1, workload.vocabulary)
        settings = {
            **workload.settings(),
            "model.dropout": contender.dropout,
            "model.attention_dropout": contender.dropout,
            "data.path": data,
            "data.split": "1,0,0",
            "train.steps": trial.steps,
            "train.recompute": "full" if contender.recompute else "none",
            "train.precision": contender.precision,
            "train.eval_every": 0,
            "optimizer.lr": LR,
            "optimizer.min_lr": 0,
            "optimizer.schedule": "constant",
            "optimizer.warmup_steps": 0,
            "optimizer.weight_decay": WEIGHT_DECAY,
            "optimizer.clip": CLIP,
            "zero.stage": contender.stage,
            "run.dir": run_dir,
            "run.save_every": 0,
            "run.instruction_set": self.without_16_bits() if contender.in_integers else self.instruction_set,
            **(changes or {}),
        }
        input_file.write_text(parameter_file(settings))
        train = [str(self.build / "bin/lockstep"), "train", str(input_file)]
        return self.on_ranks(trial.ranks, trial.threads, train)
