"""PyTorch and DeepSpeed as contenders: their installation, environment and launch."""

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


def install() -> Path:
    """Returns the Python of a virtual environment with the peers, which it creates on first use."""
    home = CACHE / "peers"
    python, complete = home / "bin/python", home / "complete"
    if not complete.exists():
        print(f"Installing PyTorch and DeepSpeed, several gigabytes, in {home}", file=sys.stderr)
        for command in (
            [sys.executable, "-m", "venv", str(home)],
            [str(python), "-m", "pip", "install", "--quiet", "torch", "deepspeed", "numpy"],
        ):
            if subprocess.run(command, stdout=sys.stderr, check=False).returncode != 0:
                raise LaunchError(
                    "could not install the peers; pass --python with an interpreter that has them"
                )
        complete.touch()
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
        run_dir = scratch / "run"
        run_dir.mkdir()
        job = {
            "workload": asdict(trial.workload),
            "contender": asdict(trial.contender),
            "ranks": trial.ranks,
            "steps": trial.steps,
            "library": self.library,
        }
        (run_dir / "job.json").write_text(json.dumps(job))
        train = [str(self.python), "-m", "comparison.peer_rank", str(run_dir)]
        commands = [
            [*pinned(self.cores, trial.threads, rank), *train, str(rank)] for rank in range(trial.ranks)
        ]
        return measure(commands, self.environment | self.allocator(trial.contender.recompute), run_dir)
