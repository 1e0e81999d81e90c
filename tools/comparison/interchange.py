"""Compare Lockstep with transformers on a Hugging Face model of any family that both load, in fp32:

  loss        `lockstep eval` against transformers, on the first windows of the text
  text        `lockstep generate` against transformers, greedily from three prompts
  tensors     `lockstep export` of the model against the model, as transformers loads both, bit for bit
  fine-tuned  a few steps on 2 ranks at stage 3, exported: `eval` of the run against transformers
  tokenizer   AutoTokenizer on that export against the model's own tokenizer.json

With `bytes-gpt` or `bytes-llama` as the model, it makes the last two checks on a small new model.
Each side tokenizes the text itself. The exit status is 1 if a check fails. Needs torch and transformers.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from comparison.generation import PROMPTS
from comparison.transformers_peer import greedy_ids

TOLERANCE = 1e-4
ROOT = Path(__file__).parents[2]
FROM_SCRATCH = {
    "bytes-gpt": ["--model.family=gpt"],
    "bytes-llama": ["--model.family=llama", "--model.kv_heads=2"],
}


class Comparison:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options = options
        self.scratch = scratch
        self.passed = True

    def lockstep(self, *arguments: object, ranks: int = 1) -> str:
        launcher = ["mpiexec", "-n", str(ranks)] if ranks > 1 else []
        command = [*launcher, self.options.lockstep, *map(str, arguments)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def report(self, check: str, finding: str, passed: bool) -> None:
        print(f"{check:<11} {finding}: {'ok' if passed else 'FAILED'}", flush=True)
        self.passed &= passed

    def their_loss(self, directory: Path) -> float:
        sequence, windows = self.options.sequence, self.options.windows
        text = self.options.text.read_text()[: 64 * sequence * windows]
        ids = torch.tensor(ids_of(text, directory))
        model = load(directory, torch.float32)
        with torch.no_grad():
            losses = [
                torch.nn.functional.cross_entropy(model(window[None, :-1]).logits[0].double(), window[1:])
                for window in ids.unfold(0, sequence + 1, sequence)[:windows]
            ]
        return torch.stack(losses).mean().item()

    def compare_loss(self, check: str, ours: Path, theirs: Path) -> None:
        sizes = ["--sequence", self.options.sequence, "--windows", self.options.windows]
        printed = self.lockstep(
            "eval", ours, "--data", self.scratch / "text", *sizes, "--precision", "fp32", "--json"
        )
        loss, expected = json.loads(printed)["loss"], self.their_loss(theirs)
        finding = f"{loss:.7f}, and {expected:.7f} in transformers, {abs(loss - expected):.1e} apart"
        self.report(check, finding, abs(loss - expected) <= TOLERANCE)

    def compare_text(self, directory: Path) -> None:
        model, tokenizer = load(directory, torch.float32), AutoTokenizer.from_pretrained(directory)
        tokens = self.options.tokens
        greedily = [f"--tokens={tokens}", "--precision=fp32", "--temperature=0", "--ignore-eos", "--json"]
        for prompt in PROMPTS:
            ours = json.loads(self.lockstep("generate", directory, f"--prompt={prompt}", *greedily))["ids"]
            theirs = greedy_ids(model, tokenizer, prompt, tokens)
            same = len(os.path.commonprefix([ours, theirs]))
            self.report("text", f"the first {same} of {tokens} tokens are identical", ours == theirs)

    def compare_tensors(self, model: Path) -> None:
        self.lockstep("export", model, "--output", self.scratch / "copy", "--shard-size", 0.2)
        original, copy = weights_in(model), weights_in(self.scratch / "copy")
        same = original.keys() == copy.keys() and all(
            tensor.dtype == copy[name].dtype and torch.equal(tensor, copy[name])
            for name, tensor in original.items()
        )
        self.report("tensors", f"{len(original)} imported and {len(copy)} exported", same)

    def compare_trained(self, model_keys: list[str]) -> None:
        run, exported = self.scratch / "run", self.scratch / "exported"
        keys = {
            "model.sequence": self.options.sequence,
            "data.path": self.scratch / "text",
            "train.steps": self.options.steps,
            "train.global_batch": 2,
            "train.eval_every": 0,
            "optimizer.lr": 1e-4,
            "optimizer.schedule": "constant",
            "zero.stage": 3,
            "run.dir": run,
        }
        self.lockstep("train", os.devnull, *model_keys, *(f"--{k}={v}" for k, v in keys.items()), ranks=2)
        self.lockstep("export", run, "--output", exported)
        self.compare_loss("fine-tuned", run, exported)

        text = self.options.text.read_text()[:4096]
        if self.options.model in FROM_SCRATCH:
            expected = list(text.encode())
        else:
            expected = ids_of(text, Path(self.options.model))
        ids = AutoTokenizer.from_pretrained(exported).encode(text, verbose=False)
        self.report("tokenizer", f"{len(ids)} ids from the exported one", ids == expected)


def ids_of(text: str, directory: Path) -> list[int]:
    """By the file as it is: for some models, AutoTokenizer puts a pre-tokenizer of its own in its place."""
    return Tokenizer.from_file(str(directory / "tokenizer.json")).encode(text).ids


def load(directory: Path, dtype: torch.dtype | str) -> PreTrainedModel:
    """With plain attention, since the fused one may leave out a cap on the scores."""
    model, loading = AutoModelForCausalLM.from_pretrained(
        directory, dtype=dtype, attn_implementation="eager", output_loading_info=True
    )
    if any(loading.values()):
        sys.exit(f"transformers does not load {directory} as it is: {loading}")
    return model


def weights_in(directory: Path) -> dict[str, torch.Tensor]:
    """The language model's. Its files may also hold masks and other models, and spell names differently."""
    model = load(directory, "auto")
    return model.get_decoder().state_dict() | model.get_output_embeddings().state_dict(prefix="output.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a directory with a tokenizer, bytes-gpt or bytes-llama")
    parser.add_argument("--text", type=Path, default=ROOT / "docs/design.md")
    parser.add_argument("--sequence", type=int, default=128)
    parser.add_argument("--windows", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=32, help="to generate from each prompt")
    parser.add_argument("--steps", type=int, default=3, help="of fine-tuning; 0: none")
    parser.add_argument("--lockstep", default=str(ROOT / "build/bin/lockstep"))
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        comparison = Comparison(options, Path(scratch))
        tokenizer = "bytes" if options.model in FROM_SCRATCH else options.model
        comparison.lockstep("prepare", options.text, "--tokenizer", tokenizer, "--output", f"{scratch}/text")
        if options.model in FROM_SCRATCH:
            sizes = ["--model.layers=2", "--model.hidden=64", "--model.heads=4"]
            comparison.compare_trained([*FROM_SCRATCH[options.model], *sizes])
        else:
            model = Path(options.model)
            comparison.compare_loss("loss", model, model)
            comparison.compare_text(model)
            comparison.compare_tensors(model)
            if options.steps > 0:
                comparison.compare_trained([f"--model.from={model}"])
    sys.exit(0 if comparison.passed else 1)
