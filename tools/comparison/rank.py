"""What the ranks of all peers do around their training, as `python -m comparison.MODULE RUN_DIR RANK`.

Each reads RUN_DIR/job.json, and the first writes metrics.csv and summary.json there in Lockstep's form.
"""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TextIO

import torch
from torch import distributed

from comparison import matmul

Job = dict[str, Any]
# Prints `loss,seconds` for each step, and returns what it has to add to the summary.
Train = Callable[[Job, TextIO], dict[str, int]]


def require_vector_code() -> None:
    """torch.compile falls back to scalar loops without a word if its probe of the compiler fails."""
    from torch._inductor.codecache import PyCodeCache

    if not any("at::vec::Vectorized" in Path(module.__file__).read_text() for module in PyCodeCache.modules):
        raise SystemExit(
            "torch.compile emitted no vector code; use the torch wheel from PyPI and a recent g++"
        )


def memory_summary() -> dict[str, int]:
    """The largest rank's. Mapped libraries are left out of the peak, since the ranks share them."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    peak, files = (1024 * int(status[key].split()[0]) for key in ("VmHWM", "RssFile"))
    largest = torch.tensor([peak - files, files])
    distributed.all_reduce(largest, distributed.ReduceOp.MAX)
    return {"peak_rss_bytes": int(largest[0]), "mapped_file_bytes": int(largest[1])}


def run_rank(train: Train) -> NoReturn:
    run_dir, rank = Path(sys.argv[1]), int(sys.argv[2])
    job = json.loads((run_dir / "job.json").read_text())
    ranks = job["ranks"]
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks)
    )
    distributed.init_process_group("gloo", (run_dir / "store").as_uri(), rank=rank, world_size=ranks)
    torch.set_flush_denormal(True)
    if job["precision"] == "fp32":  # PyTorch gives bf16 products to oneDNN by itself
        matmul.use(job["library"])

    with (run_dir / "metrics.csv" if rank == 0 else Path(os.devnull)).open("w", buffering=1) as metrics:
        print("loss,seconds", file=metrics)
        summary = train(job, metrics) | memory_summary()
    if job["compiled"]:
        require_vector_code()
    if rank == 0:
        (run_dir / "summary.json").write_text(json.dumps(summary))
    distributed.destroy_process_group()
    # gloo's threads sometimes abort the interpreter's own exit, and all files are closed.
    sys.stdout.flush()
    os._exit(0)
