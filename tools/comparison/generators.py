"""The contenders of the generation benchmark, each pinned to the same cores."""

import hashlib
import json
import os
import re
import subprocess
from ctypes.util import find_library
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from comparison.launch import LaunchError, failure, output_of, pinned
from comparison.lockstep import write_dataset

# The bytes of a number.
PRECISIONS = {"fp32": 4.0, "bf16": 2.0, "fp16": 2.0}
QUANTISED = {"q8_0": 34 / 32, "q4_0": 18 / 32}


def type_option(precision: str) -> str:
    return f"--{'weights' if precision in QUANTISED else 'precision'}={precision}"


class Rates(NamedTuple):
    """Tokens a second."""

    prompt: float
    decode: float


@dataclass(frozen=True)
class Subject:
    model: Path
    precision: str
    gguf: Path
    prompts: list[str]
    prompt_tokens: int
    tokens: int
    bytes_per_pass: float


class Generators:
    """Owns the process in which transformers waits for its turn."""

    def __init__(self, build: Path, python: Path, llama_cpp: Path, cores: list[int], output: Path) -> None:
        self.programs = build / "bin"
        self.llama_programs = llama_cpp
        self.output = output
        self.threads = len(cores)
        self.pinned = pinned(cores, len(cores))
        tcmalloc = find_library("tcmalloc_minimal") or find_library("tcmalloc")
        if not tcmalloc:
            raise LaunchError(
                "transformers is slower without tcmalloc; install it (Debian: libtcmalloc-minimal4)"
            )
        environment = {
            "PYTHONPATH": str(Path(__file__).parents[1]),
            "CUDA_VISIBLE_DEVICES": "",
            "LD_PRELOAD": tcmalloc,
        }
        self.peer = subprocess.Popen(
            [*self.pinned, str(python), "-m", "comparison.transformers_peer"],
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self) -> "Generators":
        return self

    def __exit__(self, *error: object) -> None:
        self.peer.terminate()
        self.peer.wait()

    def ask(self, **question: object) -> dict[str, Any]:
        assert self.peer.stdin and self.peer.stdout
        print(json.dumps(question), file=self.peer.stdin, flush=True)
        if not (answer := self.peer.stdout.readline()):
            raise LaunchError("transformers failed; pass --python with torch and transformers")
        return json.loads(answer)

    def load(self, model: Path, precision: str) -> dict[str, Any]:
        return self.ask(action="load", path=str(model), precision=precision)

    def export(self, model: Path, precision: str) -> Path:
        origin = hashlib.sha256(f"{model.resolve()} {model.stat().st_mtime_ns}".encode()).hexdigest()[:8]
        gguf = self.output / f"{model.name}-{origin}-{precision}.gguf"
        if not gguf.exists():
            export = ["export", str(model), "--format=gguf", type_option(precision), f"--output={gguf}"]
            output_of([str(self.programs / "lockstep"), *export])
        return gguf

    def prepare(
        self, model: Path, precision: str, sequences: int, prompt_tokens: int, tokens: int
    ) -> Subject:
        sizes = self.load(model, "bf16" if precision in QUANTISED else precision)
        gguf = self.export(model, precision)
        prompts = self.ask(action="make_prompts", tokens=prompt_tokens, count=sequences)["texts"]
        read = gguf.stat().st_size - sizes["unread"] * (PRECISIONS | QUANTISED)[precision]
        read += sequences * sizes["cache_bytes_per_position"] * (prompt_tokens + tokens / 2)
        return Subject(model, precision, gguf, prompts, prompt_tokens, tokens, read)

    def bandwidth(self) -> float:
        return float(output_of([*self.pinned, str(self.programs / "kernel-benchmark"), "reading"]))

    def lockstep_replies(
        self, model: Path, precision: str, prompts: list[str], tokens: int
    ) -> tuple[list[dict[str, Any]], str]:
        """With what it printed on stderr."""
        file = self.output / "prompts.jsonl"
        file.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        command = [*self.pinned, str(self.programs / "lockstep"), "generate", str(model), f"--prompts={file}"]
        command += [f"--batch={len(prompts)}", f"--tokens={tokens}", type_option(precision)]
        command += ["--temperature=0", "--ignore-eos"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise failure(command, done.returncode, done.stderr)
        return [json.loads(line) for line in done.stdout.splitlines()], done.stderr

    def lockstep(self, subject: Subject) -> Rates:
        # The first token comes with the prompt.
        replies, log = self.lockstep_replies(
            subject.model, subject.precision, subject.prompts, subject.tokens + 1
        )
        for reply in replies:
            if (reply["prompt_tokens"], len(reply["ids"])) != (subject.prompt_tokens, subject.tokens + 1):
                raise LaunchError(
                    f"Lockstep read {reply['prompt_tokens']} tokens and wrote {len(reply['ids'])}"
                )
        return Rates(*map(float, re.findall(r"tokens? at ([\d.]+) tokens/s", log)))

    def run_llama_cpp(self, program: str, options: dict[str, object]) -> str:
        words = [str(word) for option in options.items() for word in option]
        return output_of(
            [*self.pinned, str(self.llama_programs / program), "--threads", str(self.threads), *words]
        )

    def llama_cpp(self, subject: Subject, flash: str) -> Rates:
        sequences = len(subject.prompts)
        options = {
            "--model": subject.gguf,
            "--ctx-size": sequences * max(subject.prompt_tokens + subject.tokens, 256),
            "--flash-attn": flash,
            "--output-format": "jsonl",
            # It may exit before it has printed its last result, so a short trial follows ours.
            "-npp": f"{subject.prompt_tokens},1",
            "-ntg": subject.tokens,
            "-npl": sequences,
        }
        lines = self.run_llama_cpp("llama-batched-bench", options).splitlines()
        result = json.loads(next(line for line in lines if line.startswith("{")))
        return Rates(result["speed_pp"], result["speed_tg"])

    def transformers(self, subject: Subject) -> Rates:
        # Its tokens take several times as long, so fewer give as steady a rate.
        tokens = max(subject.tokens // 4, 1)
        return Rates(**self.ask(action="rates", prompt=subject.prompts[0], tokens=tokens))

    def perplexities(self, model: Path, precision: str, text: Path, chunks: int) -> tuple[float, float]:
        """Lockstep's and llama.cpp's, which scores the second half of each chunk."""
        length = 512
        gguf = self.export(model, precision)
        tokenize = [str(self.llama_programs / "llama-tokenize"), "--model", str(gguf), "--ids", "--no-escape"]
        ids = json.loads(output_of([*tokenize, "--file", str(text)]))
        # The first token of a text, if the model has one, replaces that of each chunk.
        opening = ids[: len(ids) - len(json.loads(output_of([*tokenize, "--no-bos", "--file", str(text)])))]
        if len(ids) < max(chunks, 2) * length:
            raise LaunchError(f"{text} has {len(ids)} tokens; give a text of {max(chunks, 2) * length}")
        starts = range(0, chunks * length, length)
        data = self.output / "perplexity"
        write_dataset(data, [opening + ids[start + len(opening) : start + length] for start in starts])
        data.with_suffix(".mask").write_bytes(bytes(at > length // 2 for at in range(length)) * chunks)
        command = [str(self.programs / "lockstep"), "eval", str(model), f"--data={data}", "--json"]
        ours = output_of([*self.pinned, *command, f"--sequence={length - 1}", type_option(precision)])
        options = {"--model": gguf, "--file": text, "--ctx-size": length}
        running = self.run_llama_cpp("llama-perplexity", options | {"--chunks": chunks})
        return json.loads(ours)["perplexity"], float(re.findall(r"\[\d+\]([\d.]+)", running)[-1])
