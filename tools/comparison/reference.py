"""Write the PyTorch training runs that the tests compare Lockstep with.

Ten AdamW updates of a small GPT, of transformers' Llama on packed documents, and of a convnet, computed in
float64 from float32 weights and stored as float32. transformers keeps its norms and rotary angles in float32.

  /tokens                   [steps, global_batch, sequence + 1], int32
  /targets, /positions,     [steps, global_batch, sequence], int32; only for the Llama. A target of -1 does
  /first_visible            not count, and a query sees the keys from its first_visible on.
  /pixels, /labels          [steps, global_batch, ...]; the convnet's, instead of /tokens
  /hits                     [1]: how many of those labels the convnet finds before the first update
  /initial/NAME             each weight before the first update
  /gradient/NAME            its mean gradient in the first step, before clipping
  /final/NAME               each weight after the last update
  /loss, /grad_norm, /lr    [steps]
  input (root attribute)    the equal parameter file

optimizer-reference.h5 has ten updates of one GPT by each of the other optimizers: /tokens and /initial as
above, and for each case /optimizers/CASE/loss and final/NAME, and its input as the root attribute CASE.

Needs torch, transformers, numpy and h5py.
"""

import argparse
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import torch

from comparison.convnet import Convnet, Sizes
from comparison.gpt import Gpt, decay_groups
from comparison.llama import Llama
from comparison.optimizers import CASES, Groups
from comparison.workload import Settings, Workload, parameter_file

# Each of Lockstep's tensors, as the parameters that make up its rows.
Parts = dict[str, list[torch.Tensor]]

# No size is a multiple of a vector or tile width, so every kernel meets its tails.
SHAPE = Workload(
    layers=2, hidden=21, heads=3, ffn_hidden=53, sequence=71, vocabulary=131, micro_batch=3, global_batch=9
)
LLAMA_SHAPE = Workload(
    family="llama",
    layers=2,
    hidden=20,
    heads=4,
    kv_heads=2,
    ffn_hidden=37,
    sequence=71,
    vocabulary=67,
    micro_batch=2,
    global_batch=4,
)
# The heads are wider than the stream. Of their 5 frequencies, one is kept, one blended, and three scaled.
LLAMA = {
    **LLAMA_SHAPE.settings(),
    "model.head_size": 10,
    "model.biases": "mlp",
    "model.rotary_theta": 500.0,
    "model.rotary_factor": 8.0,
    "model.rotary_original_positions": 48,
}
LLAMA_CLIP = 1.9
# With padding and without, an even kernel, and pooling that leaves rows and columns over.
CONVNET = Sizes(
    (2, 17, 14),
    channels=[5, 7, 3],
    kernel=[5, 3, 2],
    padding=[0, 1, 1],
    pool=[3, 1, 2],
    linear=[19, 11],
    classes=4,
)
CONVNET_BATCHES = {"train.micro_batch": 2, "train.global_batch": 4}
CONVNET_CLIP = 28.0
# The embedding has two of the blocks that norms are added up from.
OPTIMIZERS_SHAPE = Workload(
    layers=1, hidden=10, heads=2, ffn_hidden=13, sequence=12, vocabulary=413, micro_batch=2, global_batch=4
)
OPTIMIZERS_CLIP = 1.0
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
ADAMW = partial(torch.optim.AdamW, betas=BETAS, eps=EPSILON)

TRAINING = {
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
}


def learning_rate(updates_done: int) -> float:
    if updates_done <= WARMUP_STEPS:
        return LR * updates_done / WARMUP_STEPS
    progress = (updates_done - WARMUP_STEPS) / (STEPS - WARMUP_STEPS)
    return MIN_LR + (LR - MIN_LR) * (1 + math.cos(math.pi * progress)) / 2


def randomise(parts: Parts, random: np.random.RandomState) -> None:
    """Weights so large that attention is far from uniform, and no bias or gain at its neutral value."""
    for name, weights in parts.items():
        for weight in weights:
            mean = 1.0 if name.endswith("norm.weight") else 0.0
            weight.data.copy_(torch.from_numpy(random.normal(mean, 0.3, weight.shape).astype(np.float32)))


def train(
    model: torch.nn.Module,
    parts: Parts,
    arguments: list[torch.Tensor],
    clip: float,
    make_optimizer: Callable[[Groups], torch.optim.Optimizer] = ADAMW,
) -> dict[str, torch.Tensor]:
    """`arguments` are the model's, each with a row for each step. Returns the results by their path."""

    def snapshot(group: str, of: Callable[[torch.Tensor], torch.Tensor]) -> dict[str, torch.Tensor]:
        return {f"{group}/{name}": torch.cat([of(w) for w in weights]) for name, weights in parts.items()}

    names = {weight: name for name, weight in model.named_parameters()}
    groups = decay_groups(model, WEIGHT_DECAY)
    optimizer = make_optimizer([g | {"params": [w], "name": names[w]} for g in groups for w in g["params"]])
    results = snapshot("initial", torch.Tensor.detach)
    history = []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = model(*(argument[step] for argument in arguments))
        loss.backward()
        if step == 0:
            results |= snapshot("gradient", lambda weight: weight.grad)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step) * group.get("lr_factor", 1)
        optimizer.step()
        history.append((loss.item(), norm.item(), learning_rate(step)))
    results |= snapshot("final", torch.Tensor.detach)
    results["loss"], results["grad_norm"], results["lr"] = torch.tensor(history, dtype=torch.float64).T
    if not results["grad_norm"].min() < clip < results["grad_norm"].max():
        raise SystemExit(f"choose a clip amid the gradient norms {results['grad_norm'].tolist()}")
    return results


def random_tokens(shape: Workload, random: np.random.RandomState) -> torch.Tensor:
    size = (STEPS, shape.global_batch, shape.sequence + 1)
    return torch.from_numpy(random.randint(shape.vocabulary, size=size, dtype=np.int32)).long()


def write(path: Path, settings: Settings, datasets: dict[str, torch.Tensor]) -> None:
    with h5py.File(path, "w", libver=("earliest", "v110")) as file:
        file.attrs["input"] = np.bytes_(parameter_file(settings))
        for name, values in datasets.items():
            stored = values.float() if values.is_floating_point() else values.int()
            file.create_dataset(name, data=stored.numpy(), track_times=False)


def record_gpt(path: Path, random: np.random.RandomState) -> None:
    tokens = random_tokens(SHAPE, random)
    model = Gpt(SHAPE).double()
    parts: Parts = {name: [weight] for name, weight in model.named_parameters()}
    randomise(parts, random)
    results = train(model, parts, [tokens], CLIP)
    write(path, {**SHAPE.settings(), **TRAINING, "optimizer.clip": CLIP}, {"tokens": tokens} | results)


def record_llama(path: Path, random: np.random.RandomState) -> None:
    """Token 0 begins a document, and a third of the targets do not count."""
    tokens = random_tokens(LLAMA_SHAPE, random)
    inputs, places = tokens[..., :-1], torch.arange(LLAMA_SHAPE.sequence)
    first_visible = torch.where(inputs == 0, places, 0).cummax(-1).values
    masks = {
        "targets": torch.where(tokens[..., 1:] % 3 == 0, -1, tokens[..., 1:]),
        "positions": 2 * (places - first_visible),  # doubled, as scores see only differences
        "first_visible": first_visible,
    }
    model = Llama(LLAMA).double()
    randomise(model.parts(), random)
    results = train(model, model.parts(), [inputs, *masks.values()], LLAMA_CLIP)
    write(path, {**LLAMA, **TRAINING, "optimizer.clip": LLAMA_CLIP}, {"tokens": tokens} | masks | results)


def record_convnet(path: Path, random: np.random.RandomState) -> None:
    size = (STEPS, CONVNET_BATCHES["train.global_batch"])
    pixels = torch.from_numpy(random.normal(size=(*size, *CONVNET.image)).astype(np.float32)).double()
    labels = torch.from_numpy(random.randint(CONVNET.classes, size=size, dtype=np.int32)).long()
    model = Convnet(CONVNET).double()
    parts: Parts = {name: [weight] for name, weight in model.named_parameters()}
    randomise(parts, random)
    hits = (model.logits(pixels.flatten(0, 1)).argmax(1) == labels.flatten()).sum(0, keepdim=True)
    results = train(model, parts, [pixels, labels], CONVNET_CLIP)
    settings = {**CONVNET.settings(), **CONVNET_BATCHES, **TRAINING, "optimizer.clip": CONVNET_CLIP}
    write(path, settings, {"pixels": pixels, "labels": labels, "hits": hits} | results)


def record_optimizers(path: Path) -> None:
    datasets, inputs = {}, {}
    for name, case in CASES.items():
        random = np.random.RandomState(SEED)
        datasets["tokens"] = random_tokens(OPTIMIZERS_SHAPE, random)
        model = Gpt(OPTIMIZERS_SHAPE).double()
        parts: Parts = {part: [weight] for part, weight in model.named_parameters()}
        randomise(parts, random)
        model.final_norm.bias.data.zero_()  # for LAMB, a tensor without a norm
        for key, values in train(model, parts, [datasets["tokens"]], OPTIMIZERS_CLIP, case.make).items():
            if key.startswith("initial/"):
                datasets[key] = values
            elif key.startswith(("final/", "loss")):
                datasets[f"optimizers/{name}/{key}"] = values
        own = {f"optimizer.{key}": value for key, value in case.keys.items()}
        inputs[name] = {**OPTIMIZERS_SHAPE.settings(), **TRAINING, "optimizer.clip": OPTIMIZERS_CLIP, **own}
    write(path, inputs["adam"], datasets)
    with h5py.File(path, "a") as file:
        file.attrs.update({name: np.bytes_(parameter_file(settings)) for name, settings in inputs.items()})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path(__file__).parents[2] / "tests/data",
        metavar="DIR",
        help="for the *-reference.h5 (default: tests/data)",
    )
    output = parser.parse_args().output

    torch.set_num_threads(1)
    # RandomState is the generator whose stream NumPy promises never to change.
    record_gpt(output / "gpt-reference.h5", np.random.RandomState(SEED))
    record_llama(output / "llama-reference.h5", np.random.RandomState(SEED))
    record_convnet(output / "convnet-reference.h5", np.random.RandomState(SEED))
    record_optimizers(output / "optimizer-reference.h5")
