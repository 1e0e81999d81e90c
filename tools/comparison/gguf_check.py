"""Compare Lockstep with llama.cpp on the files of `lockstep export --format gguf`, in fp32:

  loss    `lockstep eval` against llama.cpp, on the first windows of a text
  text    `lockstep generate` against llama.cpp, greedily
  ids     `lockstep prepare` against llama.cpp's tokenizer, on awkward texts
  blocks  the tensors of --weights q8_0 and q4_0 against the gguf package's, bit for bit

Each MODEL is a Hugging Face directory. Without one, it checks the models and the tokenizers in tests/data,
a short run for each of many settings, and new tokenizers. A refusal must be an expected one.
The exit status is 1 if a check fails. Needs gguf, transformers, sentencepiece and llama-cpp-python,
which takes another build of llama.cpp from the directory LLAMA_CPP_LIB_PATH.
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import unicodedata
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from llama_cpp import Llama, llama_log_callback, llama_log_set, llama_vocab_is_control
from tokenizers import Tokenizer

from comparison.generation import PROMPTS
from comparison.gguf_cases import EXPORTED_VARIANTS, PATCHES, RUNS, own_tokenizers, write_sentencepiece
from comparison.unicode_sample import mixed_text

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data"
TOLERANCE = 1e-5
GELU_TOLERANCE = 1e-3  # llama.cpp looks GELU up in a table of fp16
SHORT_RUN = (
    "--model.layers=4 --model.hidden=64 --model.heads=4 --model.ffn_hidden=96 --model.sequence=32 "
    "--model.init_std=0.2 --train.steps=2 --train.global_batch=1 --train.eval_every=0 "
    # Large steps, so that biases and gains matter.
    "--optimizer.lr=0.1 --optimizer.schedule=constant --optimizer.warmup_steps=0"
)
SILENCE = llama_log_callback(lambda *_: None)


class Refusal(Exception):
    pass


class Check:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options = options
        self.scratch = scratch
        self.file = scratch / "model.gguf"
        self.passed = True

    def lockstep(self, *arguments: object) -> subprocess.CompletedProcess[str]:
        command = [self.options.lockstep, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            if done.returncode == 2 and "llama.cpp" in done.stderr:
                raise Refusal(done.stderr.strip())
            sys.exit(f"{' '.join(command)}\n{done.stderr}")
        return done

    def report(self, check: str, finding: str, passed: bool) -> None:
        print(f"  {check:<8} {finding}: {'ok' if passed else 'FAILED'}", flush=True)
        self.passed &= passed

    def export(self, model: Path, option: str = "--precision=fp32", file: Path | None = None) -> str:
        """Returns its warnings."""
        output = f"--output={file or self.file}"
        return self.lockstep("export", model, "--format=gguf", option, output, "--overwrite").stderr

    def prepare(self, source: Path, tokenizer: object) -> tuple[Path, list[int]]:
        prefix = Path(tempfile.mkdtemp(dir=self.scratch)) / "data"
        self.lockstep("prepare", source, "--tokenizer", tokenizer, "--output", prefix)
        is_narrow = prefix.with_suffix(".idx").read_bytes()[17] == 8
        return prefix, np.fromfile(prefix.with_suffix(".bin"), "<u2" if is_narrow else "<i4").tolist()

    def compare_model(
        self, name: str, model: Path, data: tuple[Path, list[int]], prompts: list[str], sequence: int
    ) -> None:
        self.export(model)
        fp32 = gguf.GGMLQuantizationType.F32
        peer = Llama(
            str(self.file),
            n_ctx=256,
            logits_all=True,
            type_k=fp32,
            type_v=fp32,
            n_threads=1,
            n_threads_batch=1,
            verbose=False,
        )
        architecture = peer.metadata["general.architecture"]
        losses = []
        for first in (0, sequence):
            window = data[1][first : first + sequence + 1]
            peer.reset()
            peer.eval(window[:-1])
            losses += list(-Llama.logits_to_logprobs(peer.scores[:sequence])[range(sequence), window[1:]])
        sizes = [f"--sequence={sequence}", "--windows=2", "--precision=fp32", "--json"]
        loss = json.loads(self.lockstep("eval", model, "--data", data[0], *sizes).stdout)["loss"]
        apart = abs(loss - np.mean(losses, dtype=float))
        tolerance = GELU_TOLERANCE if architecture.startswith(("gpt", "gemma")) else TOLERANCE
        print(f"{name}, as {architecture}")
        self.report("loss", f"{loss:.6f}, {apart:.0e} apart", apart <= tolerance)

        for prompt in prompts:
            ids = peer.tokenize(prompt.encode(), special=True)
            tokens = min(self.options.tokens, sequence - len(ids))
            greedily = [f"--tokens={tokens}", "--precision=fp32", "--temperature=0", "--ignore-eos", "--json"]
            ours = json.loads(self.lockstep("generate", model, f"--prompt={prompt}", *greedily).stdout)["ids"]
            peer.reset()
            theirs: list[int] = []
            for _ in ours:
                peer.eval(theirs[-1:] or ids)
                theirs.append(int(peer.scores[peer.n_tokens - 1].argmax()))
            same = len(os.path.commonprefix([ours, theirs]))
            self.report("text", f"the first {same} of {tokens} tokens are identical", ours == theirs)

    def compare_blocks(self, model: Path) -> None:
        """With the file in fp32 that is there."""
        wide = gguf.GGUFReader(self.file).tensors
        for weights in ("q8_0", "q4_0"):
            self.export(model, f"--weights={weights}", self.scratch / "quantised.gguf")
            tensors = gguf.GGUFReader(self.scratch / "quantised.gguf").tensors
            same = all(
                gguf.quantize(source.data, tensor.tensor_type).tobytes() == tensor.data.tobytes()
                for source, tensor in zip(wide, tensors, strict=True)
            )
            count = sum(tensor.tensor_type.name == weights.upper() for tensor in tensors)
            self.report("blocks", f"{count} matrices in {weights}", same and count > 0)

    def compare_ids(self, name: str, model: Path, megatron: str = "") -> None:
        """With the model's tokenizer, or one of Megatron's, to which an added token's text is ordinary."""
        warnings = self.export(model)
        peer = Llama(str(self.file), vocab_only=True, verbose=False)
        generator = random.Random(1)
        texts = json.loads((DATA / "tokenizers/texts.json").read_text())
        texts += json.loads((DATA / "tokenizers/variants/cases.json").read_text())["texts"]
        texts += [mixed_text(generator, 8) for _ in range(300)]
        # What the manual says that llama.cpp does otherwise.
        texts = [text.replace("'ſ", "ſ") for text in texts]
        if "NFC" in warnings:
            texts = [unicodedata.normalize("NFC", text) for text in texts]
        if "its case" in warnings:
            texts = [text if text.isascii() else text.lower() for text in texts]
        if "white space" in warnings:
            texts = [re.sub(r"\s", " ", text) for text in texts]
        fields = gguf.GGUFReader(self.file).fields
        tokens, types = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type"))
        if gguf.TokenType.BYTE not in types:
            letters = {letter: letter.encode() for letter in "".join(texts)}
            known = {c for c, code in letters.items() if code in peer.detokenize(peer.tokenize(b"a" + code))}
            texts = ["".join(filter(known.__contains__, text)) for text in texts]
        for number, token in enumerate(tokens):
            if types[number] == gguf.TokenType.NORMAL and llama_vocab_is_control(peer._model.vocab, number):
                texts = [text.replace(token, "") for text in texts]
        texts = [text for text in texts if text.strip()]
        source = self.scratch / "texts.jsonl"
        source.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        prefix, ids = self.prepare(source, megatron or model)
        lengths = np.fromfile(prefix.with_suffix(".idx"), "<i4", count=len(texts), offset=34)
        differing = []
        for text, ours in zip(texts, np.split(ids, np.cumsum(lengths)[:-1]), strict=True):
            theirs = peer.tokenize(text.encode(), special=not megatron)
            ends = peer.metadata["tokenizer.ggml.add_eos_token"] == "true"
            if theirs + [peer.token_eos()] * (not ends) != ours.tolist():
                differing.append(text)
        scheme = peer.metadata.get("tokenizer.ggml.pre", "SentencePiece")
        finding = f"{len(texts) - len(differing)} of {len(texts)} texts agree"
        finding += f", but not {min(differing, key=len)!r}" if differing else ""
        print(f"{name}, as {scheme}")
        self.report("ids", finding, not differing)

    def expect_refusal(self, name: str, model: Path, word: str) -> None:
        print(name)
        try:
            self.export(model)
            self.report("refusal", "none", False)
        except Refusal as refusal:
            self.report(
                "refusal", f"names {word}" if word in str(refusal) else str(refusal), word in str(refusal)
            )

    def copy(self, source: Path) -> Path:
        return Path(shutil.copytree(source, tempfile.mkdtemp(dir=self.scratch), dirs_exist_ok=True))

    def train(self, name: str, data: Path, keys: str) -> Path:
        run = self.scratch / name
        self.lockstep(
            "train", os.devnull, *SHORT_RUN.split(), *keys.split(), f"--data.path={data}", f"--run.dir={run}"
        )
        return run

    def check_published(self, model: Path) -> None:
        self.compare_model(model.name, model, self.prepare(self.options.text, model), PROMPTS, 128)
        self.compare_blocks(model)
        self.compare_ids("its tokenizer", model)

    def check_families(self) -> None:
        data = self.prepare(self.options.text, "bytes")
        for number, keys in enumerate(RUNS):
            run = self.train(f"run-{number}", data[0], " ".join(f"--model.{key}" for key in keys.split()))
            self.compare_model(keys, run, data, ["The history"], 32)
            self.compare_blocks(run)
        self.lockstep("export", run, "--output", self.scratch / "exported")
        for config in sorted(DATA.glob("transformers/*/config.json")):
            name, model = config.parent.name, self.copy(config.parent)
            for file in (self.scratch / "exported").glob("tokenizer*"):
                shutil.copy(file, model)
            if name in PATCHES:
                key, patch = PATCHES[name]
                self.expect_refusal(name, model, key)
                if not patch:
                    continue
                (model / "config.json").write_text(json.dumps(json.loads(config.read_text()) | patch))
            self.compare_model(
                name + " without that" * (name in PATCHES), model, data, ["The history of"], 30
            )

    def check_tokenizers(self) -> None:
        run = self.train(
            "wide",
            self.prepare(self.options.text, "bytes")[0],
            "--model.family=llama --model.vocabulary=2048",
        )
        blank = self.scratch / "blank"
        self.lockstep("export", run, "--output", blank)
        for file in [*blank.glob("tokenizer*"), blank / "generation_config.json"]:
            file.unlink()
        config = json.loads((blank / "config.json").read_text()) | {
            "eos_token_id": None,
            "bos_token_id": None,
        }
        (blank / "config.json").write_text(json.dumps(config))

        for file in sorted(DATA.glob("tokenizers/*/tokenizer.json")):
            model = shutil.copytree(file.parent, self.copy(blank), dirs_exist_ok=True)
            if file.parent.name == "qwen2":  # one of its added tokens hides another
                self.expect_refusal("qwen2", model, "overlap")
            else:
                self.compare_ids(file.parent.name, model)
        variants = json.loads((DATA / "tokenizers/variants/cases.json").read_text())["variants"]
        for name, case in variants.items():
            write_variant(case, model := self.copy(blank))
            if name in EXPORTED_VARIANTS:
                self.compare_ids(name, model)
            else:
                self.expect_refusal(name, model, "tokenizer")
        for name, tokenizer in own_tokenizers():
            tokenizer.save(str((model := self.copy(blank)) / "tokenizer.json"))
            self.compare_ids(f"a new one, {name}", model)
        write_sentencepiece((model := self.copy(blank)) / "tokenizer.model")
        self.compare_ids("a new one by SentencePiece", model)

        pair = Tokenizer.from_file(str(DATA / "tokenizers/gpt2/tokenizer.json")).model.save(str(self.scratch))
        for name, megatron in (("bytes", "bytes"), ("pair", ",".join(pair))):
            self.compare_ids(
                name, self.train(name, self.prepare(self.options.text, megatron)[0], ""), megatron
            )


def write_variant(case: dict[str, Any], model: Path) -> None:
    files = {"config": {"eos_token": "</s>"}, "model": json.loads((model / "config.json").read_text())}
    base = DATA / "tokenizers/variants" / case["base"]
    if case["base"] == "sentencepiece":
        shutil.copy(base.with_suffix(".model"), model / "tokenizer.model")
    else:
        files["tokenizer"] = json.loads(base.with_suffix(".json").read_text())
    for pointer, value in case["changes"].items():
        *path, key = pointer.split("/")[1:]
        parent: Any = files
        for part in path:
            parent = parent[int(part) if part.isdigit() else part]
        parent[key] = value
    files["model"].pop("architectures")
    names = {"config": "tokenizer_config.json", "model": "config.json", "tokenizer": "tokenizer.json"}
    for name, content in files.items():
        (model / names[name]).write_text(json.dumps(content))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path, metavar="MODEL")
    parser.add_argument("--only", choices=["families", "tokenizers"], help="of what is in tests/data")
    parser.add_argument("--text", type=Path, default=ROOT / "docs/design.md")
    parser.add_argument("--tokens", type=int, default=32, help="to generate from each prompt, at most")
    parser.add_argument("--lockstep", default=str(ROOT / "build/bin/lockstep"))
    options = parser.parse_args()

    llama_log_set(SILENCE, None)
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(options, Path(scratch))
        for model in options.models:
            check.check_published(model)
        if not options.models and options.only != "tokenizers":
            check.check_families()
        if not options.models and options.only != "families":
            check.check_tokenizers()
    return 0 if check.passed else 1
