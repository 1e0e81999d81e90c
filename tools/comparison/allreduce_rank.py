"""One rank of gloo's and DeepSpeed's allreduce: `python -m comparison.allreduce_rank DIRECTORY RANK RANKS`.

Rank 0 writes DIRECTORY/times.csv in the form of comm-benchmark's output.
"""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, distributed

Allreduce = Callable[[Tensor], object]
SIZES = [4096 * 4**power for power in range(9)]


def deepspeed_allreduce(rank: int, ranks: int) -> Allreduce | None:
    """The bare operator, without the Python that DeepSpeed puts around it. None if it cannot run here."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return None
    from deepspeed.accelerator import get_accelerator

    # It names its segments after these, and never removes them.
    name = f"lockstep_{os.getppid()}"
    os.environ.update(LOCAL_SIZE=str(ranks), MASTER_ADDR=name, MASTER_PORT="0")
    get_accelerator().create_op_builder("ShareMemCommBuilder").load().initialize(ranks, rank)
    distributed.barrier()
    for segment in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_{name}_0_{rank}"):
        segment.unlink()
    return torch.ops.deepspeed.inference_all_reduce_.default


def median_seconds(allreduce: Allreduce, values: Tensor, fresh: bool) -> float:
    values.fill_(1)
    allreduce(values)
    if not values.eq(distributed.get_world_size()).all():
        raise SystemExit("an allreduce gave a wrong sum")
    token = torch.zeros(1)
    seconds = torch.zeros(min(max(2**24 // values.nbytes, 3), 200), dtype=torch.float64)
    values.zero_()
    for call in range(len(seconds)):
        if fresh:
            values.zero_()
        allreduce(token)
        start = time.perf_counter()
        allreduce(values)
        seconds[call] = time.perf_counter() - start
    distributed.all_reduce(seconds, distributed.ReduceOp.MAX)
    return float(seconds.median())


def main(directory: Path, rank: int, ranks: int) -> None:
    distributed.init_process_group("gloo", (directory / "store").as_uri(), rank=rank, world_size=ranks)
    contenders = {"gloo": distributed.all_reduce, "deepspeed": deepspeed_allreduce(rank, ranks)}
    buffer = torch.zeros(SIZES[-1] // 4)
    lines = ["contender,data,bytes,seconds"]
    for size in SIZES:
        for name, allreduce in contenders.items():
            for data in ("fresh", "resting") if allreduce else ():
                seconds = median_seconds(allreduce, buffer[: size // 4], data == "fresh")
                lines.append(f"{name},{data},{size},{seconds:.4g}")
    if rank == 0:
        (directory / "times.csv").write_text("\n".join(lines))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
