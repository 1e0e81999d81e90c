"""Real runs of a tiny model, made once for all tests, and ways to call the tools."""

import atexit
import contextlib
import functools
import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

SOURCES = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("LOCKSTEP_BUILD", SOURCES / "build"))
PROGRAM = BUILD / "bin/lockstep"
MPIEXEC = re.findall(r"^MPIEXEC_EXECUTABLE:\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.MULTILINE)[0]

sys.path.insert(0, str(SOURCES / "tools"))
os.environ.update(OMP_NUM_THREADS="1", MPIEXEC=MPIEXEC)

from postprocessing import command_line  # noqa: E402

SHARED = Path(tempfile.mkdtemp())
atexit.register(shutil.rmtree, SHARED)
INPUT = SHARED / "tiny.ini"
INPUT.write_text(f"""
[model]
layers = 1
hidden = 8
heads = 2
sequence = 8
[data]
path = "{SOURCES}/tests/data/format-1/corpus"
split = 3,1,0
[train]
steps = 12
global_batch = 2
eval_every = 4
eval_batches = 1
[optimizer]
lr = 0.01
[run]
save_every = 4
""")


def train(name: str, *overrides: str, ranks: int = 1) -> Path:
    command = [MPIEXEC, "-n", str(ranks), PROGRAM, "train", INPUT, f"--run.dir={SHARED / name}", *overrides]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return SHARED / name


@functools.cache
def unbroken() -> Path:
    return train("unbroken")


@functools.cache
def restarted() -> Path:
    train("restarted", "--run.stop_after=5")
    return train("restarted", "--zero.stage=3", ranks=2)


@functools.cache
def changed() -> Path:
    """Its learning rate differs from step 7 on."""
    train("changed", "--run.stop_after=6", "--run.keep=9")
    return train("changed", "--optimizer.lr=0.02", "--run.allow_changes=optimizer.lr", "--run.keep=9")


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str


def tool(name: str, *arguments: object) -> Outcome:
    """In this process, since importing matplotlib takes longer than most tests."""
    with (
        mock.patch.object(sys, "argv", [name, *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        try:
            status = command_line.main(getattr(command_line, f"{name}_parser")())
        except SystemExit as error:
            status = error.code
    return Outcome(status, out.getvalue(), err.getvalue())


class Test(unittest.TestCase):
    def setUp(self) -> None:
        self.scratch = Path(tempfile.mkdtemp(dir=SHARED))

    def copy_of(self, run: Path, name: str = "copy") -> Path:
        return shutil.copytree(run, self.scratch / name)

    def assert_refused(self, outcome: Outcome, message: str) -> None:
        self.assertEqual(outcome.status, 2, outcome)
        self.assertIn(message, outcome.err)
