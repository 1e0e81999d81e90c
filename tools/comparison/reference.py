"""Write the PyTorch training run that the tests compare Lockstep with.

Ten AdamW updates of a small GPT, computed in float64 from float32 weights and stored as float32:

  /tokens                   [steps, global_batch, sequence + 1], int32
  /initial/NAME             each weight before the first update
  /gradient/NAME            its mean gradient in the first step, before clipping
  /final/NAME               each weight after the last update
  /loss, /grad_norm, /lr    [steps]
  input (root attribute)    the equal parameter file

Needs torch, numpy and h5py.
"""

import argparse
import math
from pathlib import Path

import h5py
import numpy as np
import torch

from comparison.gpt import Gpt, decay_groups
from comparison.workload import Workload, parameter_file

# No size is a multiple of a vector or tile width, so every kernel meets its tails.
SHAPE = Workload(
    layers=2, hidden=21, heads=3, ffn_hidden=53, sequence=71, vocabulary=131, micro_batch=3, global_batch=9
)
SEED = 1
STEPS = 10
WARMUP_STEPS = 3
LR = 0.01
MIN_LR = 0.001
BETAS = (0.9, 0.95)
EPSILON = (
    1e-5  # the key bias has a true gradient of zero, and a smaller value would amplify its rounding noise
)
WEIGHT_DECAY = 0.1
CLIP = 0.7  # amid the run's gradient norms: some steps are clipped and some are not

SETTINGS = {
    **SHAPE.settings(),
    "model.dropout": 0,
    "data.path": "unused",
    "train.steps": STEPS,
    "train.precision": "fp32",
    "train.eval_every": 0,
    "optimizer.type": "adamw",
    "optimizer.lr": LR,
    "optimizer.min_lr": MIN_LR,
    "optimizer.schedule": "cosine",
    "optimizer.warmup_steps": WARMUP_STEPS,
    "optimizer.beta1": BETAS[0],
    "optimizer.beta2": BETAS[1],
    "optimizer.epsilon": EPSILON,
    "optimizer.weight_decay": WEIGHT_DECAY,
    "optimizer.clip": CLIP,
}


def learning_rate(updates_done: int) -> float:
    if updates_done <= WARMUP_STEPS:
        return LR * updates_done / WARMUP_STEPS
    progress = (updates_done - WARMUP_STEPS) / (STEPS - WARMUP_STEPS)
    return MIN_LR + (LR - MIN_LR) * (1 + math.cos(math.pi * progress)) / 2


def random_model(random: np.random.RandomState) -> Gpt:
    """Weights so large that attention is far from uniform, and no bias or gain at its neutral value."""
    model = Gpt(SHAPE).double()
    for name, weight in model.named_parameters():
        mean = 1.0 if name.endswith("norm.weight") else 0.0
        values = random.normal(mean, 0.3, weight.shape).astype(np.float32)
        weight.data.copy_(torch.from_numpy(values))
    return model


def train(model: Gpt, tokens: torch.Tensor) -> dict[str, torch.Tensor]:
    """Returns the results by their path in the file."""
    weights = dict(model.named_parameters())
    optimizer = torch.optim.AdamW(decay_groups(model, WEIGHT_DECAY), betas=BETAS, eps=EPSILON)
    results = {f"initial/{name}": weight.detach().clone() for name, weight in weights.items()}
    history = []
    for step, batch in enumerate(tokens):
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        if step == 0:
            results |= {f"gradient/{name}": weight.grad.clone() for name, weight in weights.items()}
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), CLIP)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step)
        optimizer.step()
        history.append((loss.item(), norm.item(), learning_rate(step)))
    results |= {f"final/{name}": weight.detach() for name, weight in weights.items()}
    results["loss"], results["grad_norm"], results["lr"] = torch.tensor(history, dtype=torch.float64).T
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path(__file__).parents[2] / "tests/data/gpt-reference.h5",
        help="the file to write (default: tests/data/gpt-reference.h5)",
    )
    output = parser.parse_args().output

    torch.set_num_threads(1)
    random = np.random.RandomState(SEED)  # the generator whose stream NumPy promises never to change
    tokens = random.randint(
        SHAPE.vocabulary, size=(STEPS, SHAPE.global_batch, SHAPE.sequence + 1), dtype=np.int32
    )
    results = train(random_model(random), torch.from_numpy(tokens).long())
    if not results["grad_norm"].min() < CLIP < results["grad_norm"].max():
        raise SystemExit(f"choose a CLIP amid the gradient norms {results['grad_norm'].tolist()}")

    with h5py.File(output, "w", libver=("earliest", "v110")) as file:
        file.attrs["input"] = np.bytes_(parameter_file(SETTINGS))
        file.create_dataset("tokens", data=tokens, track_times=False)
        for path, values in results.items():
            file.create_dataset(path, data=values.float().numpy(), track_times=False)
