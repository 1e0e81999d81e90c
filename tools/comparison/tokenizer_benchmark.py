"""Runs `lockstep prepare` and Hugging Face's tokenizers in turn on the same cores, and compares their ids.

Lockstep's time is that of the whole command, from its start to the synced files. The peer's is only that of
encode_batch_fast, on documents that are in memory. Needs transformers, pyarrow and numpy, GNU time, and
Debian's dict-gcide.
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
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from comparison.unicode_sample import every_character, mixed_text

DOCUMENT_LINES = 100
BATCH = 1000
CONTAINERS = ("jsonl", "jsonl.zst", "parquet")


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


def write_files(documents: list[str], stem: Path) -> list[Path]:
    """One for each of CONTAINERS. The Parquet file has a single row group, as pandas writes it."""
    paths = [stem.with_suffix("." + container) for container in CONTAINERS]
    lines = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in documents).encode()
    paths[0].write_bytes(lines)
    with pa.CompressedOutputStream(str(paths[1]), "zstd") as stream:
        stream.write(lines)
    pq.write_table(pa.table({"text": documents}), paths[2])
    return paths


def run_lockstep(program: Path, corpus: Path, tokenizer: Path) -> tuple[float, float]:
    """Returns the seconds and the peak of resident memory in MiB. The dataset is `ids`, beside the corpus."""
    output = ["--output", corpus.with_name("ids"), "--no-end-of-document"]
    peak = corpus.with_name("peak")
    command = ["time", "-f", "%M", "-o", peak, program, "prepare", corpus, "--tokenizer", tokenizer, *output]
    start = time.perf_counter()
    subprocess.run([str(word) for word in command], check=True, capture_output=True)
    return time.perf_counter() - start, int(peak.read_text()) / 1024


def read_ids(prefix: Path) -> NDArray[np.int32]:
    narrow = json.loads(prefix.with_suffix(".json").read_bytes())["vocabulary"] < 65500
    return np.fromfile(prefix.with_suffix(".bin"), "<u2" if narrow else "<i4").astype(np.int32)


def compare(
    name: str, documents: list[str], directory: Path, arguments: argparse.Namespace, scratch: Path
) -> bool:
    files = write_files(documents, scratch / "documents")
    # Not the file as it is: a model's class, such as Llama's, may replace its steps.
    tokenizer = AutoTokenizer.from_pretrained(directory).backend_tokenizer
    ours: dict[Path, list[float]] = {file: [] for file in files}
    theirs, same = [], True
    for _ in range(arguments.rounds):
        their_seconds, their_ids = run_peer(tokenizer, documents)
        theirs.append(their_seconds)
        for file in files:
            ours[file].append(run_lockstep(arguments.program, file, directory)[0])
            same = same and np.array_equal(read_ids(scratch / "ids"), their_ids)
    megabytes = sum(len(text.encode()) for text in documents) / 1e6
    peer = statistics.median(theirs)
    medians = [statistics.median(seconds) for seconds in ours.values()]
    cells = " | ".join(f"{megabytes / seconds:.1f} ({peer / seconds:.1f})" for seconds in medians)
    verdict = "the same" if same else "DIFFERENT"
    print(
        f"| {directory.name} | {name}, {megabytes:.0f} MB | {verdict} | {megabytes / peer:.1f} | {cells} |",
        flush=True,
    )
    return same


def measure_memory(documents: list[str], arguments: argparse.Namespace, scratch: Path) -> None:
    print(f"\n| Peak memory, MiB | {' | '.join(CONTAINERS)} |\n" + "|---" * 4 + "|")
    for copies in (1, 10):
        # Numbered, or Parquet's dictionary would hold each once.
        texts = [f"{copy} {text}" for copy in range(copies) for text in documents]
        files = write_files(texts, scratch / "documents")
        peaks = (run_lockstep(arguments.program, file, arguments.tokenizers[0])[1] for file in files)
        print(f"| {files[0].stat().st_size / 1e6:.0f} MB | {' | '.join(f'{peak:.0f}' for peak in peaks)} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizers", type=Path, nargs="+", help="models' directories, with tokenizer.json")
    parser.add_argument("--program", type=Path, default=Path(__file__).parents[2] / "build/bin/lockstep")
    parser.add_argument("--dictionary", type=Path, default=Path("/usr/share/dictd/gcide.dict.dz"))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = str(arguments.threads)

    print("MB/s, and in brackets the ratio to tokenizers.\n")
    print(f"| Tokenizer | Text | Ids | tokenizers | {' | '.join(CONTAINERS)} |\n" + "|---" * 7 + "|")
    texts = {"dict-gcide": dictionary(arguments.dictionary), "many scripts": many_scripts()}
    with tempfile.TemporaryDirectory() as scratch:
        same = [
            compare(name, documents, directory, arguments, Path(scratch))
            for directory in arguments.tokenizers
            for name, documents in texts.items()
        ]
        measure_memory(texts["dict-gcide"], arguments, Path(scratch))
    return 0 if all(same) else 1
