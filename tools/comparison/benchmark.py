"""Time Lockstep beside PyTorch, DeepSpeed and the processor's peak, on the same cores.

Studies:
  peers      workloads S and M (GPT-2 124M) against the peers; the default
  shapes     sizes that no kernel was tuned for
  families   S and M as a GPT and as a Llama with grouped-query attention
  published  Qwen3-0.6B, Gemma-3-270M and a sixth of Qwen3.5-0.8B against transformers, and a Llama
  experts    six layers of Granite 3.1 1B-A400M against transformers, and a dense model of its active size
  dropout    S and M with dropout 0.1, on the attention probabilities too, and without
  precisions S and M in fp32, fp16 and bf16, the last also without bf16 instructions and under PyTorch's
             autocast; shares are of the fp32 peak
  memory     M on 4 ranks at each ZeRO stage, measured beside planned
  sequence   memory against sequence length
  smoke      every contender on a tiny model, to try the set-up
Only `peers`, `published`, `experts`, `precisions` and `smoke` need PyTorch, unless --contenders drops it.

Method. All train the same GPT on uniform random tokens, with AdamW and clipping, as a pinned rank
per core and as one rank with a thread per core. The global batch grows if it cannot occupy every rank. A
round launches each contender in turn, for one or two warm-up steps and 2 to 10 timed ones; a step's time is
the median over all rounds. FSDP and the recomputing contenders are there for their memory and run once.
The peak is the median rate of independent fused multiply-adds, measured before every launch. A token earns
6 * (parameters in the layers' matrices + vocabulary * hidden + layers * sequence * hidden) FLOPs. Memory is
the largest rank's peak resident size, for the peers without their mapped libraries. Memory and the time
from launch to the end of step 1 are those of the best round, so compilation is not counted.

The peers get tcmalloc, fused AdamW, fused attention, flushed denormals, and the faster of PyTorch's BLAS
and oneDNN in a trial at the start. PyTorch uses DDP with bucket views, and reduces once per step; its
compiled code is checked for vector instructions. Recomputing peers get the settings, and the allocator,
that need the least memory.

`published` runs one rank, which needs 16 GiB, and times one step a round. A layer with a window earns only
the scores that it sees. transformers has each block, and the output layer with its loss, compiled, which
is faster and needs less memory. "Beyond state" is the peak less 16 bytes a parameter on both sides, so the
gradients of a micro-batch that Lockstep keeps beside their sums count against it. The plan is the peak that
`lockstep plan` predicts.

Writes results.json, results.md and a plot.
"""

import argparse
import platform
import re
import shlex
import signal
import sys
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

from comparison import plot, tables
from comparison.launch import LaunchError, physical_cores
from comparison.lockstep import Lockstep
from comparison.peers import Peers, install
from comparison.results import Results, Row
from comparison.suites import SUITES, Trial

BUILD = Path(__file__).resolve().parents[2] / "build"


class UsageError(Exception):
    """The command line asks for something that cannot be done."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("suite", nargs="?", choices=SUITES, default="peers", metavar="STUDY", help="see above")
    add(
        "--workloads", nargs="+", default=["*"], metavar="PATTERN", help="only these, such as S or 'hidden-*'"
    )
    add("--contenders", nargs="+", default=["*"], metavar="PATTERN", help="only these, such as 'lockstep-*'")
    add("--ranks", type=int, metavar="N", help="only the layout with this many ranks")
    add("--rounds", type=int, default=2, metavar="N", help="launches of each contender (default: 2)")
    add("--cores", type=int, default=2, metavar="N", help="physical cores to use (default: 2)")
    add("--instruction-set", choices=["auto", "avx512", "avx2"], default="auto", help="for all contenders")
    add("--python", type=Path, help="a Python with the peers (default: install one in ~/.cache)")
    add("--build", type=Path, default=BUILD, metavar="DIR", help="the build to measure (default: build)")
    add("--output", type=Path, metavar="DIR", help="for the results (default: benchmark/ in the build)")
    add("--list", action="store_true", help="print what would run, and stop")
    add("--redraw", type=Path, metavar="JSON", help="run nothing; report an earlier results.json, beside it")
    return parser.parse_args()


def matching(option: str, patterns: list[str], names: list[str]) -> set[str]:
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise UsageError(f"{option} {pattern} matches none of {', '.join(dict.fromkeys(names))}")
    return {name for name in names for pattern in patterns if fnmatchcase(name, pattern)}


def select_trials(arguments: argparse.Namespace) -> list[Trial]:
    trials = list(SUITES[arguments.suite](arguments.cores))
    if arguments.ranks is not None:
        matching("--ranks", [str(arguments.ranks)], [str(trial.ranks) for trial in trials])
        trials = [trial for trial in trials if trial.ranks == arguments.ranks]
    workloads = matching("--workloads", arguments.workloads, [trial.name for trial in trials])
    trials = [trial for trial in trials if trial.name in workloads]
    contenders = matching("--contenders", arguments.contenders, [trial.contender.name for trial in trials])
    return [trial for trial in trials if trial.contender.name in contenders]


def label(trial: Trial) -> str:
    return f"{trial.suite}: {trial.name}, {trial.layout}, {trial.contender.name}"


def processor_name() -> str:
    found = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


def run_rounds(results: Results, rounds: int, lockstep: Lockstep, peers: Peers | None, saved: Path) -> None:
    """A contender that fails is dropped and the others go on. Saves after every launch."""
    queue = [row for number in range(rounds) for row in results.rows if number == 0 or row.trial.every_round]
    for number, row in enumerate(queue, 1):
        if label(row.trial) in results.failures:
            continue
        print(f"[{number}/{len(queue)}] {label(row.trial)}: ", end="", file=sys.stderr, flush=True)
        results.peak_samples.append(lockstep.peak_flops())
        program = peers if peers and row.trial.contender.program != "lockstep" else lockstep
        try:
            with tempfile.TemporaryDirectory(prefix="lockstep-benchmark-") as scratch:
                row.runs.append(program.run(row.trial, Path(scratch)))
            print(f"{row.seconds:.3f} s a step, {results.share_of_peak(row):.1%} of peak", file=sys.stderr)
        except LaunchError as error:
            print(error, file=sys.stderr)
            results.failures.append(label(row.trial))
        results.save(saved)


def report(results: Results, output: Path) -> None:
    output.mkdir(parents=True, exist_ok=True)
    text = tables.markdown(results)
    (output / "results.md").write_text(text)
    for suite, rows in results.by_suite().items():
        if suite not in tables.MEMORY_SUITES:
            (output / f"{suite}.svg").write_text(plot.svg(results, rows))
    print(text)
    print(f"The tables and plots are in {output}", file=sys.stderr)


def redraw(saved: Path, output: Path) -> None:
    try:
        results = Results.load(saved)
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"--redraw {saved} is not a results.json of this benchmark: {error}") from error
    report(results, output)


def benchmark(arguments: argparse.Namespace) -> int:
    if arguments.redraw:
        redraw(arguments.redraw, arguments.output or arguments.redraw.parent)
        return 0
    cores = physical_cores()
    if not 1 <= arguments.cores <= len(cores):
        raise UsageError(f"--cores {arguments.cores} is out of range; use 1 to {len(cores)} here")
    if arguments.rounds < 1:
        raise UsageError(f"--rounds {arguments.rounds} is out of range; use at least 1")
    cores = cores[: arguments.cores]
    trials = select_trials(arguments)
    if arguments.list:
        print("\n".join(f"{label(trial)}, {trial.steps} steps of {trial.workload}" for trial in trials))
        return 0
    for program in ("lockstep", "kernel-benchmark"):
        if not (arguments.build / "bin" / program).exists():
            raise UsageError(f"{arguments.build}/bin/{program} is missing; run tools/test, or pass --build")
    output = arguments.output or arguments.build / "benchmark"
    output.mkdir(parents=True, exist_ok=True)

    about = {
        "Command": f"`{shlex.join(['tools/benchmark', 'training', *sys.argv[1:]])}`",
        "Processor": f"{len(cores)} cores of {processor_name()}, instruction set {arguments.instruction_set}",
    }
    peers = None
    if any(trial.contender.program != "lockstep" for trial in trials):
        peers = Peers(arguments.python or install(), cores, arguments.instruction_set)
        about |= peers.about()
    results = Results(about, [Row(trial) for trial in trials])
    lockstep = Lockstep(arguments.build, cores, arguments.instruction_set)
    run_rounds(results, arguments.rounds, lockstep, peers, output / "results.json")
    report(results, output)
    return 1 if results.failures else 0


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running contender is ended too
    try:
        return benchmark(parse_arguments())
    except (UsageError, LaunchError, OSError) as error:
        print(f"benchmark training: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print(
            "\nbenchmark training: interrupted; --redraw can report the results.json so far", file=sys.stderr
        )
        return 1
