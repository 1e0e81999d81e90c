"""Record what lm-evaluation-harness makes of small tasks, in tests/data/harness.

The questions are made up here, in the formats of the hub, and the harness words them by its own definitions.
The tests derive the benchmarks' original formats from them. `model` is a random Llama for the tokenizer in
tests/data/tokenizers/llama3. The models of `tools/reference transformers` score bytes.
"""

import argparse
import json
import random
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from comparison import harness
from comparison.tiny_generation import byte_tokenizer

Row = dict[str, Any]

DATA = Path(__file__).parents[2] / "tests/data"
OUTPUT = DATA / "harness"
TOKENIZER = DATA / "tokenizers/llama3"
WORDS = [
    "the",
    "queue",
    "ends",
    "a",
    "run",
    "that",
    "resumes",
    "in",
    "Zürich",
    "日本",
    '"twice,"',
    "on",
    "GPUs",
]
FAMILIES = ["gpt2", "mistral", "phi3", "gemma2"]  # learned positions, windows, long frequencies and caps
SUBJECTS = ["astronomy", "world_religions"]
# Spaces and empty texts, choices that begin alike or are the same, and a context that has to be cut.
CORNERS = [
    {"context": "a run ends \n", "choices": ["a", "b", "c"], "answer": 2},
    {"context": "", "choices": ["the run", "the rung", "the"], "answer": 1},
    {"context": "a run", "choices": ["ends", "ends", "日本", ""], "answer": 1},
    {"context": "a run ends", "choices": [" again", "and resumes"], "answer": 0},
    {
        "context": "<|begin_of_text|>the queue that ends a run that resumes",
        "choices": ["in", "on it"],
        "answer": 0,
    },
]

rng = random.Random(0)


def phrase(most: int = 4) -> str:
    return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))


def phrases(count: int) -> list[str]:
    return [phrase() for _ in range(count)]


def own(_: int) -> Row:
    return {"context": phrase(9), "choices": phrases(3), "answer": rng.randrange(3)}


def hellaswag(number: int) -> Row:
    marked = f"[header] {phrase()} [title] {phrase()}  [step] [\n] {phrase()} "
    return {
        "activity_label": phrase(2),
        "ctx_a": marked if number % 2 else phrase(),
        "ctx_b": "" if number % 2 else "über GPUs",
        "endings": [f"{phrase()} [substeps] {phrase()}", *phrases(3)],
        "label": str(rng.randrange(4)),
    }


def arc(number: int) -> Row:
    labels = list(["ABCD", "1234", "ABC", "ABCDE"][number % 4])
    choices = {"text": phrases(len(labels)), "label": labels}
    return {"question": phrase(), "choices": choices, "answerKey": rng.choice(labels)}


def piqa(_: int) -> Row:
    return {"goal": phrase(), "sol1": phrase(), "sol2": phrase(), "label": rng.randrange(2)}


def mmlu(number: int) -> Row:
    question = f" {phrase()}\n{phrase()} "
    return {
        "question": question,
        "subject": SUBJECTS[number // 4],
        "choices": phrases(4),
        "answer": number % 4,
    }


def write_rows(path: Path, rows: list[Row]) -> Path:
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return path


def make_task(name: str, make: Callable[[int], Row], examples: int) -> tuple[Path, Path]:
    return (
        write_rows(OUTPUT / f"{name}.jsonl", list(map(make, range(8)))),
        write_rows(OUTPUT / f"{name}-examples.jsonl", list(map(make, range(examples)))),
    )


def make_model(scratch: Path) -> Path:
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    vocabulary = len(AutoTokenizer.from_pretrained(TOKENIZER))
    config = LlamaConfig(vocab_size=vocabulary, initializer_range=0.5, tie_word_embeddings=True, **sizes)
    LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(OUTPUT / "model")
    shutil.copytree(OUTPUT / "model", scratch / "model")
    return Path(shutil.copytree(TOKENIZER, scratch / "model", dirs_exist_ok=True))


def score_mmlu(model: harness.TimedModel, scratch: Path, files: tuple[Path, Path], shots: int) -> Row:
    """The harness has a task for each subject."""
    parts = []
    for subject in SUBJECTS:
        splits = {}
        for split, path in zip(["test", "dev"], files, strict=True):
            rows = [
                row for row in map(json.loads, path.read_text().splitlines()) if row["subject"] == subject
            ]
            splits[split] = write_rows(scratch / f"{split}.jsonl", rows)
        definition = {"include": str(harness.DEFINITIONS / f"mmlu/default/mmlu_{subject}.yaml")}
        parts.append(harness.score(model, definition, splits, num_fewshot=shots))
    return {
        "accuracy": sum(part["accuracy"] for part in parts) / len(parts),
        "logprobs": [row for part in parts for row in part["logprobs"]],
    }


def record(scratch: Path) -> list[Row]:
    cases = []

    def add(model: str, task: str, shots: int, has_examples: bool, result: Row) -> None:
        result["logprobs"] = [[round(value, 5) for value in row] for row in result["logprobs"]]
        cases.append({"model": model, "task": task, "shots": shots, "has_examples": has_examples} | result)

    model = harness.load(make_model(scratch))
    # Python's sample() has one way for up to 21 examples, or more with over five shots, and one for more.
    for name, make, definition, examples in [
        ("hellaswag", hellaswag, "hellaswag/hellaswag.yaml", 6),
        ("arc", arc, "arc/arc_easy.yaml", 22),
        ("piqa", piqa, "piqa/piqa.yaml", 30),
    ]:
        task, train = make_task(name, make, examples)
        splits = {"train": train, "validation": task, "test": task}
        for shots in (0, 5):
            result = harness.score(
                model, {"include": str(harness.DEFINITIONS / definition)}, splits, num_fewshot=shots
            )
            add("model", name, shots, shots > 0, result)
    files = make_task("mmlu", mmlu, 8)
    for shots in (0, 3):
        add("model", "mmlu", shots, shots > 0, score_mmlu(model, scratch, files, shots))
    task = write_rows(OUTPUT / "own.jsonl", list(map(own, range(8))))
    itself = harness.OWN_FORMAT | {"fewshot_split": "test"}
    add("model", "own", 2, False, harness.score(model, itself, {"test": task}, num_fewshot=2))

    corners = {"test": write_rows(OUTPUT / "corners.jsonl", CORNERS)}
    add("model", "corners", 0, False, harness.score(model, harness.OWN_FORMAT, corners))
    for family in FAMILIES:
        byte_tokenizer().save_pretrained(shutil.copytree(DATA / "transformers" / family, scratch / family))
        add(
            family,
            "corners",
            0,
            False,
            harness.score(harness.load(scratch / family), harness.OWN_FORMAT, corners),
        )
    return cases


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    OUTPUT.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        write_rows(OUTPUT / "cases.jsonl", record(Path(scratch)))
