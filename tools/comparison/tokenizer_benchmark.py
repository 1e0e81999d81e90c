"""Runs `lockstep prepare` and Hugging Face's tokenizers in turn on the same cores, and compares their ids.

Lockstep's time is that of the whole command, from its start to the synced files. The peer's is only that of
encode_batch_fast, on documents that are in memory. Needs tokenizers and numpy, and Debian's dict-gcide.
"""

import argparse
import gzip
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from comparison.unicode_sample import every_character, mixed_text

DOCUMENT_LINES = 100
BATCH = 1000


def dictionary(path: Path) -> list[str]:
    lines = gzip.decompress(path.read_bytes()).decode("utf-8", "replace").splitlines(keepends=True)
    return ["".join(lines[start : start + DOCUMENT_LINES]) for start in range(0, len(lines), DOCUMENT_LINES)]


def many_scripts() -> list[str]:
    generator = random.Random(3)
    return every_character(generator) + [mixed_text(generator, 400) for _ in range(4000)]


def run_peer(tokenizer: Tokenizer, documents: list[str]) -> tuple[float, NDArray[np.int32]]:
    seconds = 0.0
    ids: list[NDArray[np.int32]] = []
    for first in range(0, len(documents), BATCH):
        start = time.perf_counter()
        encodings = tokenizer.encode_batch_fast(documents[first : first + BATCH])
        seconds += time.perf_counter() - start
        ids += (np.array(encoding.ids, np.int32) for encoding in encodings)
    return seconds, np.concatenate(ids)


def run_lockstep(command: list[str | Path], prefix: Path) -> tuple[float, NDArray[np.int32]]:
    start = time.perf_counter()
    subprocess.run([*command, "--output", prefix], check=True, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - start
    narrow = json.loads(prefix.with_suffix(".json").read_bytes())["vocabulary"] < 65500
    return seconds, np.fromfile(prefix.with_suffix(".bin"), "<u2" if narrow else "<i4").astype(np.int32)


def compare(name: str, documents: list[str], arguments: argparse.Namespace, scratch: Path) -> bool:
    corpus = scratch / "documents.jsonl"
    lines = (json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in documents)
    corpus.write_text("".join(lines), encoding="utf-8")
    command = [
        arguments.program,
        "prepare",
        corpus,
        "--tokenizer",
        arguments.tokenizer,
        "--no-end-of-document",
    ]
    tokenizer = Tokenizer.from_file(str(arguments.tokenizer / "tokenizer.json"))

    ours, theirs, same = [], [], True
    for _ in range(arguments.rounds):
        our_seconds, our_ids = run_lockstep(command, scratch / "corpus")
        their_seconds, their_ids = run_peer(tokenizer, documents)
        ours.append(our_seconds)
        theirs.append(their_seconds)
        same = same and np.array_equal(our_ids, their_ids)
    megabytes = sum(len(text.encode()) for text in documents) / 1e6
    our_rate, their_rate = megabytes / statistics.median(ours), megabytes / statistics.median(theirs)
    print(
        f"| {name} | {megabytes:.1f} | {len(their_ids):,} | {'the same' if same else 'DIFFERENT'} "
        f"| {our_rate:.1f} | {their_rate:.1f} | {our_rate / their_rate:.1f} |",
        flush=True,
    )
    return same


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", type=Path, help="a model's directory, with tokenizer.json")
    parser.add_argument("--program", type=Path, default=Path(__file__).parents[2] / "build/bin/lockstep")
    parser.add_argument("--dictionary", type=Path, default=Path("/usr/share/dictd/gcide.dict.dz"))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = str(arguments.threads)

    print("| Text | MB | Tokens | Ids | Lockstep, MB/s | tokenizers, MB/s | Ratio |\n" + "|---" * 7 + "|")
    texts = {"dict-gcide": dictionary(arguments.dictionary), "many scripts": many_scripts()}
    with tempfile.TemporaryDirectory() as scratch:
        same = [compare(name, documents, arguments, Path(scratch)) for name, documents in texts.items()]
    return 0 if all(same) else 1
