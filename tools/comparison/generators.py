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


class Rates(NamedTuple):
    """Tokens a second."""

    prompt: float
    decode: float


@dataclass(frozen=True)
class Subject:
    model: Path
    precision: str
    gguf: Path
    prompt: str
    prompt_tokens: int
    tokens: int
    bytes_per_token: float


class Generators:
    """Owns the process in which transformers waits for its turn."""

    def __init__(self, build: Path, python: Path, llama_cpp: str, cores: list[int]) -> None:
        self.programs = build / "bin"
        self.llama_program = llama_cpp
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

    def prepare(self, model: Path, precision: str, prompt_tokens: int, tokens: int, output: Path) -> Subject:
        sizes = self.load(model, precision)
        origin = hashlib.sha256(f"{model.resolve()} {model.stat().st_mtime_ns}".encode()).hexdigest()[:8]
        gguf = output / f"{model.name}-{origin}-{precision}.gguf"
        if not gguf.exists():
            export = ["export", str(model), "--format=gguf", f"--precision={precision}", f"--output={gguf}"]
            output_of([str(self.programs / "lockstep"), *export])
        prompt = self.ask(action="make_prompt", tokens=prompt_tokens)["text"]
        read = sizes["weight_bytes"] + sizes["cache_bytes_per_position"] * (prompt_tokens + tokens / 2)
        return Subject(model, precision, gguf, prompt, prompt_tokens, tokens, read)

    def bandwidth(self) -> float:
        return float(output_of([*self.pinned, str(self.programs / "kernel-benchmark"), "reading"]))

    def lockstep_reply(
        self, model: Path, precision: str, prompt: str, tokens: int
    ) -> tuple[dict[str, Any], str]:
        """With what it printed on stderr."""
        command = [
            *self.pinned,
            str(self.programs / "lockstep"),
            "generate",
            str(model),
            f"--prompt={prompt}",
        ]
        command += [
            f"--tokens={tokens}",
            f"--precision={precision}",
            "--temperature=0",
            "--ignore-eos",
            "--json",
        ]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise failure(command, done.returncode, done.stderr)
        return json.loads(done.stdout), done.stderr

    def lockstep(self, subject: Subject) -> Rates:
        # The first token comes with the prompt.
        reply, log = self.lockstep_reply(subject.model, subject.precision, subject.prompt, subject.tokens + 1)
        if (reply["prompt_tokens"], len(reply["ids"])) != (subject.prompt_tokens, subject.tokens + 1):
            raise LaunchError(f"Lockstep read {reply['prompt_tokens']} tokens and wrote {len(reply['ids'])}")
        return Rates(*map(float, re.findall(r"([\d.]+) tokens/s", log)))

    def llama_cpp(self, subject: Subject, flash: str) -> Rates:
        options = {
            "--model": subject.gguf,
            "--ctx-size": max(subject.prompt_tokens + subject.tokens, 256),
            "--threads": self.threads,
            "--flash-attn": flash,
            "--output-format": "jsonl",
            # It may exit before it has printed its last result, so a short trial follows ours.
            "-npp": f"{subject.prompt_tokens},1",
            "-ntg": subject.tokens,
            "-npl": 1,
        }
        words = [str(word) for option in options.items() for word in option]
        lines = output_of([*self.pinned, self.llama_program, *words]).splitlines()
        result = json.loads(next(line for line in lines if line.startswith("{")))
        return Rates(result["speed_pp"], result["speed_tg"])

    def transformers(self, subject: Subject) -> Rates:
        # Its tokens take several times as long, so fewer give as steady a rate.
        return Rates(**self.ask(action="rates", prompt=subject.prompt, tokens=max(subject.tokens // 4, 1)))
