"""One rank of a peer's CIFAR-10 run: `python -m comparison.convnet_rank RUN_DIR RANK`.

Reads RUN_DIR/job.json, and writes metrics.csv and summary.json there.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, distributed

from comparison.convnet import Convnet, Sizes

# As in inputs/cifar10.ini.
SIZES = Sizes((3, 32, 32), [6, 16], kernel=[5, 5], padding=[0, 0], pool=[2, 2], linear=[120, 84], classes=10)
GLOBAL_BATCH = 16
CLIP = 1.0

# Makes one update from this rank's pixels and labels, and returns their mean loss.
Step = Callable[[Tensor, Tensor], Tensor]


def fused_adam(model: Convnet) -> torch.optim.Adam:
    return torch.optim.Adam(model.parameters(), lr=1e-3, betas=(0.8, 0.999), fused=True)


def pytorch_step(model: Convnet) -> Step:
    forward = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = fused_adam(model)

    def step(pixels: Tensor, labels: Tensor) -> Tensor:
        loss = forward(pixels, labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def deepspeed_step(model: Convnet, stage: int) -> Step:
    import deepspeed  # here, so that only DeepSpeed waits for the import

    # This op serves inference alone, yet would be compiled at the start, and needs AVX-512.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    bucket = sum(weight.numel() for weight in model.parameters())  # one message, and no larger a buffer
    config = {
        "train_batch_size": GLOBAL_BATCH,
        "gradient_clipping": CLIP,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 2 * bucket},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=fused_adam(model), config=config)

    def step(pixels: Tensor, labels: Tensor) -> Tensor:
        loss = engine(pixels, labels)
        engine.backward(loss)
        engine.step()
        return loss

    return step


def micro_batches(folder: Path, rank: int, ranks: int) -> list[tuple[Tensor, Tensor]]:
    """Normalised ahead, and with the channels last, for which PyTorch has its fastest kernels."""
    files = sorted(folder.glob("data_batch_*.bin"))
    records = torch.from_numpy(np.concatenate([np.fromfile(path, np.uint8) for path in files])).view(-1, 3073)
    pixels = (records[:, 1:] / 127.5 - 1).view(-1, *SIZES.image).contiguous(memory_format=torch.channels_last)
    size = GLOBAL_BATCH // ranks
    return list(zip(pixels.split(size), records[:, 0].long().split(size), strict=True))[rank::ranks]


def main(run_dir: Path, rank: int) -> None:
    job = json.loads((run_dir / "job.json").read_text())
    ranks, stage = job["ranks"], job["stage"]
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    distributed.init_process_group("gloo", (run_dir / "store").as_uri(), rank=rank, world_size=ranks)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    model = Convnet(SIZES)
    step = pytorch_step(model) if stage is None else deepspeed_step(model, stage)
    batches = micro_batches(Path(job["data"]), rank, ranks)

    rows = ["loss,seconds"]
    for number in range(job["steps"]):
        start = time.perf_counter()
        loss = step(*batches[number % len(batches)]).item()
        rows.append(f"{loss},{time.perf_counter() - start}")
    if rank == 0:
        (run_dir / "summary.json").write_text("{}")
        (run_dir / "metrics.csv").write_text("\n".join(rows) + "\n")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
