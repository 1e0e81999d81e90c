"""One rank of a PyTorch, DeepSpeed or transformers run."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TextIO

import torch
from torch import Tensor, distributed, nn

from comparison.gpt import Gpt, decay_groups
from comparison.rank import Job, run_rank
from comparison.suites import Contender
from comparison.workload import CLIP, LR, WEIGHT_DECAY, Workload

# Makes one update from this rank's micro-batches, and returns their mean loss.
Step = Callable[[Sequence[Tensor]], float]


def fused_adamw(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW(decay_groups(model, WEIGHT_DECAY), lr=LR, fused=True)


def pytorch_step(model: nn.Module, contender: Contender) -> Step:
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
    if (
        contender.program == "transformers"
    ):  # its second step is timed, so the first must find the moments there
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight)
        optimizer.step()
        optimizer.zero_grad()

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


def deepspeed_step(model: nn.Module, contender: Contender, workload: Workload) -> Step:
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


def initial_model(workload: Workload, contender: Contender) -> nn.Module:
    if contender.program == "transformers":
        from comparison.transformers_model import CausalLm  # here, so that only it needs the package

        return CausalLm(workload, contender.experts)
    model = Gpt(workload, contender.recompute)
    for weight in model.parameters():
        if weight.dim() == 2:
            torch.nn.init.normal_(weight, std=0.02)
    return model


def train(job: Job, metrics: TextIO) -> dict[str, int]:
    workload, contender = Workload(**job["workload"]), Contender(**job["contender"])
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    torch.manual_seed(0)  # the same weights and data for all peers, so that their losses can be compared
    batches = torch.randint(workload.vocabulary, (job["steps"], workload.global_batch, workload.sequence + 1))
    model = initial_model(workload, contender)
    parameters = sum(weight.numel() for weight in model.parameters())
    if contender.program == "deepspeed":
        step = deepspeed_step(model, contender, workload)
    else:
        step = pytorch_step(model, contender)

    for batch in batches:
        start = time.perf_counter()
        loss = torch.tensor(step(batch.split(workload.micro_batch)[rank::ranks]) / ranks)
        distributed.all_reduce(loss)
        print(f"{loss.item()},{time.perf_counter() - start}", file=metrics)
    return {"parameters": parameters}


if __name__ == "__main__":
    run_rank(train)
