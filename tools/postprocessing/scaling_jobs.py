"""lockstep-scaling jobs."""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from postprocessing import units
from postprocessing.files import InputError, replace_file
from postprocessing.job_script import JobScript
from postprocessing.settings import Settings, parse_settings
from postprocessing.study import Study
from postprocessing.text_table import print_table

MOST_JOBS = 64
FEWEST_STEPS = 5


@dataclass(frozen=True)
class Job:
    ranks: int
    options: list[str]
    settings: Settings
    planned_bytes: float
    idle_ranks: int  # in the last round of a step


def find_program(given: str | None) -> str:
    tools = Path(__file__).resolve().parent.parent
    installed, built = Path(sys.argv[0]).parent / "lockstep", tools.parent / "build/bin/lockstep"
    for candidate in [given] if given else [os.path.abspath(installed), str(built), "lockstep"]:
        if program := shutil.which(candidate):
            return os.path.abspath(program)
    raise InputError(f"cannot run {given or 'lockstep'}; name the program with --lockstep")


def merged(*option_lists: Sequence[str]) -> list[str]:
    """The last of each key."""
    return list({option.partition("=")[0]: option for options in option_lists for option in options}.values())


def plan(program: str, source: Path, ranks: int, placement: Sequence[str], options: list[str]) -> Job:
    """The program checks the input, and says what its settings come to."""
    command = [program, "plan", str(source), f"--ranks={ranks}", *placement, *options, "--json"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        problem = result.stderr.strip().removeprefix("lockstep: error: ")
        raise InputError(f"on {units.counted(ranks, 'rank')}: {problem}")
    fields = json.loads(result.stdout)
    settings = parse_settings(fields["input"])
    return Job(ranks, options, settings, fields["peak_bytes_per_rank"], fields["layout"]["idle_ranks"])


def plan_jobs(options: argparse.Namespace, study: Study, program: str, script: JobScript | None) -> list[Job]:
    # Only steps are timed. Stopping early leaves the input's schedule as it is.
    short = [f"--run.stop_after={options.steps}", "--run.save=false", "--train.eval_every=0"]
    common = merged(script.options if script else [], ["--gpu"] * options.gpu, options.overrides, short)
    jobs: list[Job] = []
    for ranks in options.ranks:
        placement = [f"--ranks-per-node={ranks // script.nodes(ranks) if script else ranks}"]
        placement.append(f"--threads={script.threads if script else options.threads}")
        placement.append(f"--run.dir={study.run(ranks)}")
        grown = []
        if jobs and options.kind == "weak":
            batch, rest = divmod(int(jobs[0].settings["train.global_batch"]) * ranks, jobs[0].ranks)
            if rest:
                raise InputError(
                    f"the global batch cannot grow by {ranks}/{jobs[0].ranks}; choose other --ranks"
                )
            grown = [f"--train.global_batch={batch}"]
        jobs.append(plan(program, options.input.resolve(), ranks, placement, merged(common, grown)))
        if "train.rampup_start" in jobs[0].settings:
            raise InputError("a batch that grows cannot be timed; add --train.rampup_start=")
    return jobs


def write_script(path: Path, text: str) -> None:
    replace_file(path, os.fsencode(text))
    path.chmod(path.stat().st_mode | 0o111)


def write_jobs(
    study: Study, jobs: Sequence[Job], program: str, script: JobScript | None, threads: int
) -> None:
    source = str(study.directory / "input.ini")
    # The input's own paths are relative to where the user is now.
    here = f"#!/bin/bash\ncd {shlex.quote(os.getcwd())} || exit\n"
    for job in jobs:
        run = str(study.run(job.ranks))
        if script:
            text = script.rewritten(job.ranks, [source, run, *job.options])
        else:
            command = shlex.join([program, "train", source, f"--run.dir={run}", *job.options])
            text = f'{here}OMP_NUM_THREADS={threads} exec "${{MPIEXEC:-mpiexec}}" -n {job.ranks} {command}\n'
        write_script(study.job(job.ranks), text)
    start = script.scheduler.submit if script else "bash"
    lines = [f"{start} {shlex.quote(str(study.job(job.ranks)))} || status=1\n" for job in jobs]
    write_script(study.directory / "submit", f"{here}status=0\n{''.join(lines)}exit $status\n")


def main(options: argparse.Namespace) -> int:
    if not 2 <= len(options.ranks) <= MOST_JOBS:
        raise InputError(f"give --ranks 2 to {MOST_JOBS} different numbers, as in 4,8,16")
    if options.steps < FEWEST_STEPS:
        raise InputError(f"--steps {options.steps} is too few to time; use {FEWEST_STEPS} or more")
    if options.input.exists() and not options.input.is_file():
        raise InputError(f"{options.input} is not a file; the study keeps a copy of its input")
    if options.output.exists() and any(options.output.iterdir()):
        raise InputError(f"{options.output} is not empty; choose a new directory for the study")
    program = find_program(options.lockstep)
    script = JobScript(options.job) if options.job else None
    study = Study(options.output.resolve(), options.kind, options.ranks)
    jobs = plan_jobs(options, study, program, script)

    # A copy, so that jobs that wait in the queue all run the same input.
    replace_file(study.directory / "input.ini", options.input.read_bytes())
    write_jobs(study, jobs, program, script, options.threads)
    study.write()

    rows = [["job", "nodes", "global batch", "planned for a rank", "idle ranks"]]
    for job in jobs:
        nodes = script.nodes(job.ranks) if script else 1
        sizes = [str(nodes), job.settings["train.global_batch"], units.size(job.planned_bytes)]
        rows.append([study.job(job.ranks).name, *sizes, str(job.idle_ranks)])
    print_table(rows)
    if any(job.idle_ranks for job in jobs):
        print("Idle ranks sit out a step's last round; a larger train.global_batch keeps all busy.")
    submit, directory = (shlex.quote(str(path)) for path in (options.output / "submit", options.output))
    print(f"Run {submit}, and then: lockstep-scaling plot {directory} --output scaling.html")
    return 0
