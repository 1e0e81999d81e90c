"""The tools' options. Nothing here needs more than Python itself, so --help works everywhere."""

import argparse
import importlib
import os
import re
import signal
import sys
from pathlib import Path

from postprocessing.files import InputError

FIGURE_FORMATS = ("png", "pdf", "svg")
PACKAGES = {"numpy", "h5py", "matplotlib"}


def positive(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,13}", text) or int(text) == 0:
        raise argparse.ArgumentTypeError(f"`{text}` is not a whole number above 0")
    return int(text)


def counts(text: str) -> list[int]:
    return sorted({positive(word.strip()) for word in text.split(",")})


def step_range(text: str) -> range:
    first, colon, last = text.partition(":")
    steps = range(positive(first or "1"), positive(last) + 1 if last else sys.maxsize)
    if not colon or not steps:
        raise argparse.ArgumentTypeError(f"`{text}` is not FIRST:LAST, FIRST: or :LAST, in rising order")
    return steps


def formats(text: str) -> list[str]:
    names = [name.strip() for name in text.lower().split(",")]
    if not set(names) <= set(FIGURE_FORMATS):
        raise argparse.ArgumentTypeError(f"`{text}` is not a list from {','.join(FIGURE_FORMATS)}")
    return names


def new_parser(name: str, description: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(prog=name, description=description, allow_abbrev=False)


def add_outputs(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, metavar="FILE", help="the page to write, such as report.html")
    add("--figures", type=Path, metavar="DIR", help="write each figure to a file in DIR, for a paper")
    add("--formats", type=formats, default="png,pdf", metavar="LIST", help="from png, pdf, svg (png,pdf)")


def report_parser() -> argparse.ArgumentParser:
    parser = new_parser(
        "lockstep-report",
        "Writes one self-contained page about runs, finished or not: their curves, restarts, time per phase "
        "and memory, and the settings that differ. It changes nothing in a run.",
    )
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="a run directory, or a copy of its metrics.csv")
    add_outputs(parser)
    add("--against", choices=["step", "tokens", "hours"], default="step", help="the horizontal axis (step)")
    add("--steps", type=step_range, default=":", metavar="FIRST:LAST", help="draw only these steps")
    add("--label", action="append", default=[], metavar="NAME", help="a run's name; give one for each")
    add("--title", metavar="TEXT", help="the page's heading")
    parser.set_defaults(module="report")
    return parser


def compare_parser() -> argparse.ArgumentParser:
    parser = new_parser(
        "lockstep-compare",
        "Says whether two runs or checkpoints are identical, bit for bit; or else the first step and the "
        "tensors that differ, and by how much. The exit status is 0 if they are identical, 1 if they are "
        "not, and 2 if they cannot be compared.",
    )
    add = parser.add_argument
    add("a", type=Path, metavar="A", help="a run directory, a checkpoint, or a copy of metrics.csv")
    add("b", type=Path, metavar="B", help="another")
    add("--through", type=positive, metavar="STEP", help="ignore what the runs did after this step")
    add("--all", action="store_true", help="list every tensor that differs, and not only the worst 20")
    add("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(module="compare")
    return parser


def scaling_parser() -> argparse.ArgumentParser:
    parser = new_parser(
        "lockstep-scaling", "Writes the jobs of a strong- or weak-scaling study, and plots their efficiency."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    jobs = commands.add_parser(
        "jobs",
        allow_abbrev=False,
        help="write a short job for each number of ranks",
        description="Checks INPUT on each number of ranks, and writes a short job for each, and DIR/submit, "
        "which starts them all. Options of the form --section.key=value are passed on to the jobs.",
    )
    add = jobs.add_argument
    add("input", type=Path, metavar="INPUT", help="a parameter file")
    add("--ranks", type=counts, required=True, metavar="LIST", help="as in 4,8,16,32")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="a new directory for jobs and runs")
    kind = jobs.add_mutually_exclusive_group(required=True).add_argument
    kind("--strong", dest="kind", action="store_const", const="strong", help="keep the global batch")
    kind("--weak", dest="kind", action="store_const", const="weak", help="grow it with the ranks")
    add("--job", type=Path, metavar="SCRIPT", help="your copy of a script of jobs/; without it, mpiexec here")
    add("--steps", type=positive, default=30, metavar="N", help="of each job (30)")
    add("--threads", type=positive, default=1, metavar="N", help="of each rank, without --job (1)")
    add("--gpu", action="store_true", help="use a GPU for each rank")
    add("--lockstep", metavar="PROGRAM", help="by default the one that came with this tool")
    jobs.set_defaults(module="scaling_jobs", overrides=[])

    plot = commands.add_parser(
        "plot",
        allow_abbrev=False,
        help="print and plot the efficiency of the jobs that have run",
        description="Prints the throughput and the efficiency of each job that has run, and plots them.",
    )
    plot.add_argument("studies", type=Path, nargs="+", metavar="DIR", help="a directory that `jobs` wrote")
    add_outputs(plot)
    plot.set_defaults(module="scaling_plot")
    return parser


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    # Taken out first, since argparse would read one with a blank in its value as an operand.
    overrides = [word for word in sys.argv[1:] if re.match(r"--\w+\.[\w-]+=", word)]
    options = parser.parse_args([word for word in sys.argv[1:] if word not in overrides])
    if overrides and "overrides" not in options:
        parser.error(f"{overrides[0]} is not an option")
    options.overrides = overrides
    return options


def main(parser: argparse.ArgumentParser) -> int:
    """Calls `main` of the module that the parser names, and returns the exit status."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # a login node has many cores, and a limit on threads
    options = parse(parser)
    try:
        return int(importlib.import_module(f"postprocessing.{options.module}").main(options))
    except InputError as error:
        problem = str(error)
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except ModuleNotFoundError as error:
        if error.name not in PACKAGES:
            raise
        problem = (
            f"{sys.executable} lacks {error.name}; run `python3 -m pip install h5py matplotlib`, or load "
            "your site's modules of them (Debian: python3-h5py python3-matplotlib)"
        )
    except KeyboardInterrupt:
        return 130
    print(f"{parser.prog}: error: {problem}", file=sys.stderr)
    return 2
