"""PyTorch and the trainers that are built on it as contenders: their installation, environment and launch."""

import json
import os
import subprocess
import sys
from ctypes.util import find_library
from dataclasses import asdict
from pathlib import Path

from comparison.launch import Environment, LaunchError, measure, output_of, pinned
from comparison.results import Run
from comparison.suites import Trial

USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CACHE = Path(os.environ.get("LOCKSTEP_CACHE") or USER_CACHE / "lockstep").resolve()
PACKAGES = ["torch", "deepspeed", "numpy", "transformers", "trl", "peft"]


def install() -> Path:
    """Returns the Python of a virtual environment with the peers, which it creates on first use."""
    home = CACHE / "peers"
    python, complete = home / "bin/python", home / "complete"
    if not complete.exists() or complete.read_text().split() != PACKAGES:
        print(f"Installing {', '.join(PACKAGES)}, several gigabytes, in {home}", file=sys.stderr)
        for command in (
            [sys.executable, "-m", "venv", str(home)],
            [str(python), "-m", "pip", "install", "--quiet", *PACKAGES],
        ):
            if subprocess.run(command, stdout=sys.stderr, check=False).returncode != 0:
                raise LaunchError(
                    "could not install the peers; pass --python with an interpreter that has them"
                )
        complete.write_text(" ".join(PACKAGES))
    return python


def environment(python: Path) -> Environment:
    return {
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
    }


class Peers:
    def __init__(self, python: Path, cores: list[int], instruction_set: str) -> None:
        self.python = python
        self.cores = cores
        self.tcmalloc = find_library("tcmalloc_minimal") or find_library("tcmalloc")
        if not self.tcmalloc:
            raise LaunchError(
                "the peers are slower without tcmalloc; install it (Debian: libtcmalloc-minimal4)"
            )
        self.environment = environment(python) | {
            "TORCHINDUCTOR_CACHE_DIR": str(CACHE / f"inductor-{instruction_set}")
        }
        if instruction_set == "avx2":
            self.environment |= {
                "ATEN_CPU_CAPABILITY": "avx2",
                "MKL_ENABLE_INSTRUCTIONS": "AVX2",
                "ONEDNN_MAX_CPU_ISA": "AVX2",
            }
        probe = [*pinned(cores, 1), str(python), "-m", "comparison.matmul"]
        self.probe = json.loads(output_of(probe, self.environment | self.allocator(lean=False)))
        self.library: str = max(self.probe["flops"], key=self.probe["flops"].get)

    def allocator(self, lean: bool) -> Environment:
        """tcmalloc is faster because it keeps what is freed; glibc can be told to give it all back."""
        return {"MALLOC_MMAP_THRESHOLD_": "65536"} if lean else {"LD_PRELOAD": str(self.tcmalloc)}

    def about(self) -> dict[str, str]:
        rates = ", ".join(f"{name} {flops / 1e9:.0f}" for name, flops in self.probe["flops"].items())
        return {
            "Peers": self.probe["versions"],
            "Peers' matrix library": f"{self.library} (GFLOP/s on one core: {rates})",
        }

    def run(self, trial: Trial, scratch: Path) -> Run:
        contender = trial.contender
        job = {
            "workload": asdict(trial.workload),
            "contender": asdict(contender),
            "precision": contender.precision,
            "compiled": contender.compiled,
            "steps": trial.steps,
        }
        return self.launch("peer_rank", job, trial.ranks, scratch / "run", lean=contender.recompute)

    def launch(
        self, module: str, job: dict[str, object], ranks: int, run_dir: Path, lean: bool = False
    ) -> Run:
        """Runs the module's ranks, which share out the cores and read the job in their run directory."""
        run_dir.mkdir()
        (run_dir / "job.json").write_text(json.dumps(job | {"ranks": ranks, "library": self.library}))
        train = [str(self.python), "-m", f"comparison.{module}", str(run_dir)]
        threads = len(self.cores) // ranks
        commands = [[*pinned(self.cores, threads, rank), *train, str(rank)] for rank in range(ranks)]
        return measure(commands, self.environment | self.allocator(lean), run_dir)
