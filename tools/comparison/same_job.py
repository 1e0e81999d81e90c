"""Train one job with `lockstep pretrain_gpt` and with DeepSpeed, and compare the losses.

Both read the same JSON (ZeRO-2, clipping, gradient accumulation, WarmupDecayLR), and take 50 fp32 steps on 2
ranks. DeepSpeed starts from Lockstep's first weights, and its batches come from Megatron's order of samples,
computed here with NumPy. The exit status is 1 if a step's losses differ by more than 1e-4.

Needs torch, deepspeed, numpy and h5py.
"""

import argparse
import csv
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import TypeAlias

import h5py
import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed

from comparison.gpt import Gpt, decay_groups
from comparison.launch import measure, output_of
from comparison.lockstep import Lockstep, write_dataset
from comparison.workload import Workload

SHAPE = Workload(
    layers=2, hidden=64, heads=4, ffn_hidden=256, sequence=64, vocabulary=256, micro_batch=2, global_batch=8
)
RANKS = 2
STEPS = 50
SEED = 1234
WEIGHT_DECAY = 0.1
TOLERANCE = 1e-4

CONFIG = {
    "train_batch_size": SHAPE.global_batch,
    "train_micro_batch_size_per_gpu": SHAPE.micro_batch,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1e6, "allgather_bucket_size": 1e6},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": {"warmup_max_lr": 3e-3, "warmup_num_steps": 5, "total_num_steps": STEPS},
    },
}

Ids: TypeAlias = NDArray[np.int32]


def documents() -> list[Ids]:
    """Walks in which each id has four successors, so that there is something to learn."""
    random = np.random.RandomState(0)
    successors = random.randint(SHAPE.vocabulary - 1, size=(SHAPE.vocabulary, 4))
    walks = []
    for length in random.randint(20, 200, size=400):
        walk = [random.randint(SHAPE.vocabulary - 1)]
        for choice in random.randint(4, size=length):
            walk.append(successors[walk[-1], choice])
        walks.append(np.array([*walk, SHAPE.vocabulary - 1], dtype=np.int32))
    return walks


def megatron_batches(entries: list[Ids]) -> Ids:
    """[steps, global_batch, sequence + 1], for a run that one epoch is enough for."""
    random = np.random.RandomState(SEED)
    stream = np.concatenate([entries[number] for number in random.permutation(len(entries))])
    order = random.permutation((len(stream) - 1) // SHAPE.sequence)[: STEPS * SHAPE.global_batch]
    windows = stream[order[:, None] * SHAPE.sequence + np.arange(SHAPE.sequence + 1)]
    return windows.reshape(STEPS, SHAPE.global_batch, -1)


def lockstep_losses(build: Path, scratch: Path) -> list[float]:
    flags = {
        "--num-layers": SHAPE.layers,
        "--hidden-size": SHAPE.hidden,
        "--num-attention-heads": SHAPE.heads,
        "--seq-length": SHAPE.sequence,
        "--hidden-dropout": 0,
        "--attention-dropout": 0,
        "--tokenizer-type": "NullTokenizer",
        "--vocab-size": SHAPE.vocabulary - 1,
        "--data-path": scratch / "corpus",
        "--split": "1,0,0",
        "--seed": SEED,
        "--train-iters": STEPS,
        "--weight-decay": WEIGHT_DECAY,
        "--deepspeed_config": scratch / "deepspeed.json",
        "--save": scratch / "lockstep",
    }
    launcher = [Lockstep(build, [], "auto").launcher(), "-n", str(RANKS), str(build / "bin/lockstep")]
    command = [
        *launcher,
        "pretrain_gpt",
        "--deepspeed",
        *(f"{flag}={value}" for flag, value in flags.items()),
    ]
    # The first update has a rate of 0, so the checkpoint after it has the first weights.
    output_of([*command, "--exit-interval=1"])
    output_of(command)
    rows = csv.DictReader((scratch / "lockstep/metrics.csv").read_text().splitlines())
    return [float(row["loss"]) for row in rows]


def deepspeed_rank(scratch: Path, rank: int) -> None:
    import deepspeed  # here, so that only the ranks wait for the import

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # serves inference, yet would be compiled
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    run_dir = scratch / "deepspeed"
    distributed.init_process_group("gloo", (run_dir / "store").as_uri(), rank=rank, world_size=RANKS)
    model = Gpt(SHAPE)
    with h5py.File(scratch / "lockstep/checkpoints/step-00000001.h5") as file:
        model.load_state_dict({name: torch.from_numpy(data[()]) for name, data in file["weights"].items()})
    optimizer = torch.optim.AdamW(decay_groups(model, WEIGHT_DECAY))
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, config=str(scratch / "deepspeed.json")
    )

    lines = ["loss,seconds"]
    for batch in torch.from_numpy(megatron_batches(documents())).long():
        total = torch.zeros((), dtype=torch.float64)
        for windows in batch.split(SHAPE.micro_batch)[rank::RANKS]:
            loss = engine(windows)
            total += loss.item()
            engine.backward(loss)
            engine.step()
        distributed.all_reduce(total)
        lines.append(f"{total.item() * SHAPE.micro_batch / SHAPE.global_batch},0")
    if rank == 0:
        (run_dir / "summary.json").write_text(json.dumps({"deepspeed": deepspeed.__version__}))
        (run_dir / "metrics.csv").write_text("\n".join(lines) + "\n")
    distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    tools = Path(__file__).parents[1]
    parser.add_argument("--build", type=Path, default=tools.parent / "build", help="default: build")
    build = parser.parse_args().build

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        write_dataset(scratch / "corpus", documents())
        (scratch / "deepspeed.json").write_text(json.dumps(CONFIG, indent=2))
        ours = lockstep_losses(build, scratch)
        (scratch / "deepspeed").mkdir()
        ranks = [[sys.executable, "-m", __name__, name, str(rank)] for rank in range(RANKS)]
        theirs = measure(ranks, {"PYTHONPATH": str(tools), "OMP_NUM_THREADS": "1"}, scratch / "deepspeed")

    print(f"step  Lockstep   DeepSpeed {theirs.summary['deepspeed']}")
    for step in (1, 2, *range(10, STEPS + 1, 10)):
        print(f"{step:4}  {ours[step - 1]:.7f}  {theirs.losses[step - 1]:.7f}")
    largest = max(abs(a - b) for a, b in zip(ours, theirs.losses, strict=True))
    print(f"largest difference in {STEPS} steps: {largest:.1e}")
    sys.exit(0 if largest <= TOLERANCE else 1)


if __name__ == "__main__":
    deepspeed_rank(Path(sys.argv[1]), int(sys.argv[2]))
