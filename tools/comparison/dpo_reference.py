"""Write what TRL's DPOTrainer makes of preference pairs, for the tests to compare Lockstep with.

  ids.json            records in each of TRL's forms, with the ids that two of the small tokenizers give them
  steps.json          pairs, a parameter file, and the metrics of ten steps that each take all the pairs
  final.safetensors   the weights after those steps

The model is the tiny Llama of `tools/reference transformers`, in float64. TRL keeps log-probabilities in
float32.

Needs torch, transformers, datasets and trl.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer

Record = dict[str, Any]

DATA = Path(__file__).parents[2] / "tests/data"
MODEL = DATA / "transformers/llama"


def turns(*texts: str, first: str = "user") -> list[dict[str, str]]:
    roles = ["user", "assistant"] if first == "user" else ["assistant", "user"]
    return [{"role": roles[number % 2], "content": text} for number, text in enumerate(texts)]


SYSTEM = [{"role": "system", "content": "Count."}]
RECORDS: list[Record] = [
    {"prompt": "The queue is", "chosen": " full.", "rejected": " empty, and the job runs."},
    {"prompt": "Wait for th", "chosen": "e others", "rejected": "ree"},  # a token spans the boundary
    {"prompt": "", "chosen": "the first", "rejected": "another one"},
    {"prompt": "<|begin_of_text|>Go", "chosen": " on<|endoftext|>", "rejected": " away<|eot_id|>"},
    {"chosen": "The rank is the first.", "rejected": "The rank is another."},
    {"chosen": "In the café", "rejected": "In the cafè"},  # they part within a character
    {"chosen": "It ends here", "rejected": "It ends here or there"},
    {"prompt": turns("How long?"), "chosen": turns("An hour.", first=""), "rejected": turns("No.", first="")},
    {
        "prompt": SYSTEM + turns("1", "2", "3"),
        "chosen": turns("4", "5", "6", first=""),
        "rejected": turns("4", "5", "seven", first=""),
    },
    {"chosen": turns("Which rank?", "The first."), "rejected": turns("Which rank?", "None of them.")},
    {"chosen": SYSTEM + turns("1", "2", "3", "4"), "rejected": SYSTEM + turns("1", "2", "3", "five")},
]

# With bytes as tokens, these fill four samples of 32 with one, two or three pairs each.
PAIRS = [
    {"prompt": prompt, "chosen": chosen, "rejected": rejected}
    for prompt, chosen, rejected in [
        ("The sky is", " blue", " green"),
        ("Ice is", " cold", " hot or not"),
        ("2+2=", "4", "22"),
        ("Hi", "!", " there"),
        ("a", "b", "z"),
        ("Up", " high", ""),
        ("1 2", " 3", " 1"),
        ("Rank", " 0", " none"),
        ("", "yes", "no"),
    ]
]
BETA, RATE, DECAY, CLIP = 0.3, 1e-3, 0.0, 1.0
# A pair's two gradients nearly cancel in some elements, where a smaller one lets Adam follow rounding errors.
EPSILON = 1e-6
INPUT = f"""[model]
sequence = 32
[train]
objective = dpo
steps = 10
eval_every = 0
[dpo]
beta = {BETA}
[optimizer]
lr = {RATE}
schedule = constant
warmup_steps = 2
beta1 = 0.9
beta2 = 0.999
epsilon = {EPSILON}
weight_decay = {DECAY}
clip = {CLIP}
"""
# Lockstep's columns, and TRL's names for them.
METRICS = {
    "loss": "loss",
    "grad_norm": "grad_norm",
    "margin": "rewards/margins",
    "accuracy": "rewards/accuracies",
    "chosen_logp": "logps/chosen",
    "rejected_logp": "logps/rejected",
}


def load_model() -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float64, attn_implementation="eager")


def make_trainer(tokenizer: PreTrainedTokenizerFast, records: list[Record], folder: str) -> DPOTrainer:
    config = DPOConfig(
        folder,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        beta=BETA,
        max_steps=10,
        per_device_train_batch_size=len(records),
        optim="adamw_torch",
        learning_rate=RATE,
        lr_scheduler_type="constant_with_warmup",
        warmup_steps=2,
        adam_epsilon=EPSILON,
        weight_decay=DECAY,
        max_grad_norm=CLIP,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    dataset = Dataset.from_list(records)
    return DPOTrainer(load_model(), load_model(), config, train_dataset=dataset, processing_class=tokenizer)


def record_ids(folder: str) -> list[Record]:
    cases = []
    for name in ("smollm2", "llama3"):
        tokenizer = AutoTokenizer.from_pretrained(DATA / "tokenizers" / name)
        for record in RECORDS:
            row = make_trainer(tokenizer, [record], folder).train_dataset[0]
            ids = {part: row[f"{part}_ids"] for part in ("prompt", "chosen", "rejected")}
            cases.append({"tokenizer": name, "record": record, **ids})
    return cases


def record_steps(folder: str) -> tuple[Record, dict[str, torch.Tensor]]:
    as_bytes = models.BPE({chr(byte): byte for byte in range(256)} | {"<end>": 256}, [])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(as_bytes), eos_token="<end>")
    trainer = make_trainer(tokenizer, PAIRS, folder)
    trainer.train()
    rows = trainer.state.log_history[:10]
    metrics = {ours: [row[theirs] for row in rows] for ours, theirs in METRICS.items()}
    weights = {name: weight.detach().float() for name, weight in trainer.model.named_parameters()}
    return {"pairs": PAIRS, "input": INPUT, "metrics": metrics}, weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, default=DATA / "trl")
    output = parser.parse_args().output
    output.mkdir(exist_ok=True)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        cases = record_ids(folder)
        steps, weights = record_steps(folder)
    (output / "ids.json").write_text("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n")
    (output / "steps.json").write_text(json.dumps(steps) + "\n")
    save_file(weights, output / "final.safetensors")
