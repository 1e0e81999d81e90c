"""A user's copy of a script of jobs/, rewritten for another number of ranks. Their other lines stay."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from postprocessing.files import InputError, read_text


@dataclass(frozen=True)
class Scheduler:
    """The patterns' group is a number in a directive."""

    submit: str
    size: str
    counts_ranks: bool  # whether `size` is the ranks, and not the nodes
    ranks_per_node: str
    threads: str


SCHEDULERS = {
    "#SBATCH": Scheduler(
        "sbatch",
        r"^#SBATCH\s(?:.*\s)?(?:--nodes[= ]|-N ?)(\d+)(?:-\d+)?",
        False,
        r"^#SBATCH\s.*--ntasks-per-node[= ](\d+)",
        r"^#SBATCH\s(?:.*\s)?(?:--cpus-per-task[= ]|-c ?)(\d+)",
    ),
    "#BSUB": Scheduler(
        "bsub <",
        r"^#BSUB\s(?:.*\s)?-n +(\d+)",
        True,
        r"^#BSUB\s.*ptile=(\d+)",
        r"^export OMP_NUM_THREADS=(\d+)",
    ),
    "#PBS": Scheduler(
        "qsub", r"^#PBS\s.*select=(\d+)", False, r"^#PBS\s.*mpiprocs=(\d+)", r"^#PBS\s.*ompthreads=(\d+)"
    ),
}
# The last line, which may go on after backslashes. The group is the user's options.
CALL = re.compile(r'^train_and_resubmit "\$lockstep" "\$input" "\$run_dir"((?:.*\\\n)*.*)', re.MULTILINE)


def replacing_group(number: int) -> Callable[[re.Match[str]], str]:
    return lambda found: found[0][: found.start(1) - found.start()] + str(number)


class JobScript:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.text = read_text(path)
        directive = re.search(rf"^({'|'.join(SCHEDULERS)})\s", self.text, re.MULTILINE)
        call = CALL.search(self.text)
        if not directive or not call:
            raise InputError(f"{path} is not a training script of jobs/; copy one, and keep its last line")
        self.scheduler = SCHEDULERS[directive[1]]
        self.call = call
        self.ranks_per_node = self.number(self.scheduler.ranks_per_node)
        self.threads = self.number(self.scheduler.threads) or 1
        if not self.ranks_per_node or not self.number(self.scheduler.size):
            raise InputError(f"{path} must give its size and its ranks per node as the scripts of jobs/ do")
        try:
            self.options = shlex.split(call[1].replace("\\\n", " "), comments=True)
        except ValueError as error:
            raise InputError(f"{path}: cannot read the options of its last line: {error}") from error
        for option in self.options:
            if not re.fullmatch(r"--gpu|--[\w.-]+=[^$`]*", option):
                raise InputError(f"{path}: write `{option}` as --section.key=value, without variables")

    def number(self, pattern: str) -> int:
        """As the last such line says, or 0."""
        found = re.findall(pattern, self.text, re.MULTILINE)
        return int(found[-1]) if found else 0

    def nodes(self, ranks: int) -> int:
        if ranks > self.ranks_per_node and ranks % self.ranks_per_node != 0:
            raise InputError(
                f"{ranks} ranks do not fill nodes of {self.ranks_per_node}, as {self.path} has them; "
                f"use multiples of {self.ranks_per_node}, or fewer than that"
            )
        return max(1, ranks // self.ranks_per_node)

    def rewritten(self, ranks: int, operands: Sequence[str]) -> str:
        """`operands` are the input, the run directory and all options."""
        nodes = self.nodes(ranks)
        head = self.text[: self.call.start()]
        for pattern, number in (
            (self.scheduler.size, ranks if self.scheduler.counts_ranks else nodes),
            (self.scheduler.ranks_per_node, ranks // nodes),
        ):
            head = re.sub(pattern, replacing_group(number), head, flags=re.MULTILINE)
        head = re.sub(r"^(input|run_dir)=.*\n", "", head, flags=re.MULTILINE)
        return f'{head}train_and_resubmit "$lockstep" {shlex.join(operands)}{self.text[self.call.end() :]}'
