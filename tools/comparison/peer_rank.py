"""One rank of a PyTorch or DeepSpeed run: `python -m comparison.peer_rank RUN_DIR RANK`.

Reads RUN_DIR/job.json, and writes metrics.csv and summary.json there in Lockstep's form.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor, distributed

from comparison import matmul
from comparison.gpt import Gpt, decay_groups
from comparison.suites import Contender
from comparison.workload import CLIP, LR, WEIGHT_DECAY, Workload

# Makes one update from this rank's micro-batches, and returns their mean loss.
Step = Callable[[Sequence[Tensor]], float]


def fused_adamw(model: Gpt) -> torch.optim.AdamW:
    return torch.optim.AdamW(decay_groups(model, WEIGHT_DECAY), lr=LR, fused=True)


def pytorch_step(model: Gpt, contender: Contender) -> Step:
    if contender.compiled:
        torch._dynamo.config.optimize_ddp = False  # one graph: no core is free to overlap messages
        model.compile(fullgraph=True, dynamic=False)
    replicated = contender.stage == 0 and distributed.get_world_size() > 1
    forward = model
    if replicated:
        forward = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    elif contender.stage == 3:
        from torch.distributed.fsdp import fully_shard  # here, so that only FSDP waits for the import

        mesh = distributed.init_device_mesh("cpu", (distributed.get_world_size(),))
        for unit in [*model.layers, model]:
            fully_shard(unit, mesh=mesh)
    optimizer = fused_adamw(model)

    def step(micro_batches: Sequence[Tensor]) -> float:
        total = 0.0
        for number, windows in enumerate(micro_batches, 1):
            with forward.no_sync() if replicated and number < len(micro_batches) else nullcontext():
                with torch.autocast("cpu", torch.bfloat16, enabled=contender.precision == "bf16"):
                    loss = forward(windows) / len(micro_batches)
                loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return total

    return step


def deepspeed_step(model: Gpt, contender: Contender, workload: Workload) -> Step:
    import deepspeed  # here, so that only DeepSpeed waits for the import

    # This op serves inference alone, yet would be compiled at the start, and needs AVX-512.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # The default buckets, of 2 GB each, would count against DeepSpeed's memory.
    bucket = 5_000_000 if contender.recompute else 50_000_000
    zero = {"stage": contender.stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    if contender.recompute:
        zero |= {
            "sub_group_size": bucket,
            "stage3_prefetch_bucket_size": 0,
            "stage3_max_live_parameters": 0,
            "stage3_max_reuse_distance": 0,
        }
    config = {
        "train_batch_size": workload.global_batch,
        "train_micro_batch_size_per_gpu": workload.micro_batch,
        "gradient_clipping": CLIP,
        "zero_optimization": zero,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=fused_adamw(model), config=config)

    def step(micro_batches: Sequence[Tensor]) -> float:
        total = 0.0
        for windows in micro_batches:
            loss = engine(windows)
            engine.backward(loss)
            engine.step()
            total += loss.item()
        return total / len(micro_batches)

    return step


def initial_model(workload: Workload, recompute: bool) -> Gpt:
    model = Gpt(workload, recompute)
    for weight in model.parameters():
        if weight.dim() == 2:
            torch.nn.init.normal_(weight, std=0.02)
    return model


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


def main(run_dir: Path, rank: int) -> None:
    job = json.loads((run_dir / "job.json").read_text())
    workload, contender, ranks = Workload(**job["workload"]), Contender(**job["contender"]), job["ranks"]
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    distributed.init_process_group("gloo", (run_dir / "store").as_uri(), rank=rank, world_size=ranks)
    torch.set_flush_denormal(True)
    if contender.precision == "fp32":  # PyTorch gives bf16 products to oneDNN by itself
        matmul.use(job["library"])

    torch.manual_seed(0)  # the same weights and data for all peers, so that their losses can be compared
    batches = torch.randint(workload.vocabulary, (job["steps"], workload.global_batch, workload.sequence + 1))
    model = initial_model(workload, contender.recompute)
    if contender.program == "deepspeed":
        step = deepspeed_step(model, contender, workload)
    else:
        step = pytorch_step(model, contender)

    with (run_dir / "metrics.csv" if rank == 0 else Path(os.devnull)).open("w", buffering=1) as metrics:
        print("loss,seconds", file=metrics)
        for batch in batches:
            start = time.perf_counter()
            loss = torch.tensor(step(batch.split(workload.micro_batch)[rank::ranks]) / ranks)
            distributed.all_reduce(loss)
            print(f"{loss.item()},{time.perf_counter() - start}", file=metrics)

    summary = memory_summary()
    if contender.compiled:
        require_vector_code()
    if rank == 0:
        (run_dir / "summary.json").write_text(json.dumps(summary))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
    # gloo's threads sometimes abort the interpreter's own exit, and all files are closed.
    sys.stdout.flush()
    os._exit(0)
