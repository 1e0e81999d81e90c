"""Time `lockstep generate` beside llama.cpp and transformers, on the same cores, weights and weight type.

Each MODEL is a Hugging Face directory. A round gives each contender in turn a prompt for each sequence, and
then lets it decode greedily; a rate is the median over the rounds. Lockstep is a fresh process each time, and
its rates include sampling and printing. llama.cpp is llama-batched-bench with or without flash attention,
whichever wins the first round for each rate; its GGUF files are exported once, into the output directory.
transformers stays loaded, and runs a bare loop over its cache, with tcmalloc and fused attention. It takes
part only with one sequence, and weights that are not quantised.

Decoding's share of the bandwidth counts the weights and the cached keys and values that a pass reads,
over the fastest plain read of 1 GiB on the same cores in the same rounds.

With --tokens-agree it times nothing, and compares greedy tokens in fp32 with those of transformers.
With --perplexity it compares `lockstep eval` with llama-perplexity, on the same tokens of a text.
"""

import argparse
import json
import shutil
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import median

from comparison.benchmark import BUILD, UsageError, processor_name
from comparison.generators import PRECISIONS, QUANTISED, Generators, Rates, Subject
from comparison.launch import LaunchError, physical_cores

PEERS = ["llama.cpp", "transformers"]
PROMPTS = [
    "The history of computing began",
    "def fibonacci(n):\n",
    "In 1969, after four days in space, Überraschung: the crew reported that",
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="+", type=Path, metavar="MODEL")
    add("--precisions", nargs="+", choices=[*PRECISIONS, *QUANTISED], default=list(PRECISIONS))
    add("--sequences", nargs="+", type=int, default=[1], metavar="N", help="at once (default: 1)")
    add("--prompt", type=int, default=512, metavar="N", help="tokens of the prompt (default: 512)")
    add("--tokens", type=int, default=64, metavar="N", help="tokens to decode (default: 64)")
    add("--rounds", type=int, default=3, metavar="N", help="turns of each contender (default: 3)")
    add("--cores", type=int, default=2, metavar="N", help="physical cores to use (default: 2)")
    add("--tokens-agree", action="store_true", help="see above")
    add("--perplexity", type=Path, metavar="FILE", help="see above")
    add("--chunks", type=int, default=8, metavar="N", help="of 512 tokens of that file (default: 8)")
    add("--texts", nargs="+", default=PROMPTS, metavar="TEXT", help="the prompts of --tokens-agree")
    add("--python", type=Path, default=Path(sys.executable), help="one with torch and transformers")
    add("--llama-cpp", type=Path, metavar="DIR", help="with llama-batched-bench (default: from PATH)")
    add("--build", type=Path, default=BUILD, metavar="DIR", help="the build to measure (default: build)")
    add("--output", type=Path, metavar="DIR", help="for the results (default: benchmark/ in the build)")
    return parser.parse_args()


def tokens_agree(generators: Generators, model: Path, prompts: list[str], tokens: int) -> bool:
    generators.load(model, "fp32")
    agree = True
    for prompt in prompts:
        theirs = generators.ask(action="greedy", prompt=prompt, tokens=tokens)["ids"]
        ours = generators.lockstep_replies(model, "fp32", [prompt], tokens)[0][0]["ids"]
        same = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), len(ours))
        print(f"{model.name}, {prompt!r}: the first {same} of {tokens} tokens are identical", flush=True)
        agree = agree and ours == theirs
    return agree


def compare_perplexities(generators: Generators, arguments: argparse.Namespace) -> None:
    print("| Model | Type | Perplexity | llama.cpp | Ratio |\n|---|---|--:|--:|--:|")
    for model, precision in product(arguments.models, arguments.precisions):
        ours, theirs = generators.perplexities(model, precision, arguments.perplexity, arguments.chunks)
        print(f"| {model.name} | {precision} | {ours:.5g} | {theirs:.5g} | {ours / theirs:.4f} |", flush=True)


def race(generators: Generators, subject: Subject, rounds: int) -> dict[str, object]:
    rates: dict[str, list[Rates]] = defaultdict(list)
    bandwidths = []
    settings = ["on", "off"]
    for number in range(1, rounds + 1):
        print(f"{subject.model.name}, {subject.precision}: round {number} of {rounds}", file=sys.stderr)
        bandwidths.append(generators.bandwidth())
        rates["lockstep"].append(generators.lockstep(subject))
        for flash in settings:
            rates[f"llama.cpp, flash {flash}"].append(generators.llama_cpp(subject, flash))
        if number == 1:
            on, off = (rates[f"llama.cpp, flash {flash}"][0] for flash in settings)
            settings = sorted({"on" if a > b else "off" for a, b in zip(on, off, strict=True)})
        if subject.precision in PRECISIONS and len(subject.prompts) == 1:
            rates["transformers"].append(generators.transformers(subject))

    def best(contender: str, phase: str) -> float:
        ways = (runs for name, runs in rates.items() if name.startswith(contender) and len(runs) == rounds)
        return max((median(getattr(run, phase) for run in runs) for runs in ways), default=0)

    cells = [subject.model.name, subject.precision, str(len(subject.prompts))]
    for phase in ("prompt", "decode"):
        ours = best("lockstep", phase)
        cells.append(f"{ours:.4g}")
        theirs = [best(peer, phase) for peer in PEERS]
        cells += [f"{rate:.4g} ({ours / rate:.2f})" if rate else "" for rate in theirs]
    bandwidth = median(bandwidths)
    share = best("lockstep", "decode") / len(subject.prompts) * subject.bytes_per_pass / bandwidth
    cells.append(f"{share:.0%} of {bandwidth / 1e9:.0f} GB/s")
    print(f"| {' | '.join(cells)} |", flush=True)
    return {
        "model": str(subject.model),
        "precision": subject.precision,
        "sequences": len(subject.prompts),
        "rates": rates,
        "bandwidths": bandwidths,
    }


def benchmark(arguments: argparse.Namespace) -> int:
    cores = physical_cores()
    if not 1 <= arguments.cores <= len(cores):
        raise UsageError(f"--cores {arguments.cores} is out of range; use 1 to {len(cores)} here")
    if min(arguments.prompt, arguments.tokens, arguments.rounds, arguments.chunks, *arguments.sequences) < 1:
        raise UsageError("--prompt, --tokens, --rounds, --chunks and --sequences must be at least 1")
    for model in arguments.models:
        if not (model / "config.json").exists():
            raise UsageError(f"{model} has no config.json; give a Hugging Face directory")
    for program in ("lockstep", "kernel-benchmark"):
        if not (arguments.build / "bin" / program).exists():
            raise UsageError(f"{arguments.build}/bin/{program} is missing; run tools/test, or pass --build")
    llama_cpp = shutil.which("llama-batched-bench", path=arguments.llama_cpp)
    if not llama_cpp and not arguments.tokens_agree:
        raise UsageError("found no llama-batched-bench; install llama.cpp, or pass --llama-cpp")
    output = arguments.output or arguments.build / "benchmark"
    output.mkdir(parents=True, exist_ok=True)

    with Generators(
        arguments.build, arguments.python, Path(llama_cpp or "").parent, cores[: arguments.cores], output
    ) as generators:
        if arguments.tokens_agree:
            verdicts = [
                tokens_agree(generators, model, arguments.texts, arguments.tokens)
                for model in arguments.models
            ]
            return 0 if all(verdicts) else 1
        if arguments.perplexity:
            compare_perplexities(generators, arguments)
            return 0
        print(f"{arguments.cores} cores of {processor_name()}; {generators.ask(action='versions')['text']}")
        print("Tokens a second; in brackets, Lockstep's rate over the peer's.\n")
        peers = " | ".join(PEERS)
        print(f"| Model | Type | Sequences | Prompt | {peers} | Decode | {peers} | Bandwidth |")
        print("|---" * 10 + "|")
        results = []
        for model, precision, sequences in product(
            arguments.models, arguments.precisions, arguments.sequences
        ):
            subject = generators.prepare(model, precision, sequences, arguments.prompt, arguments.tokens)
            results.append(race(generators, subject, arguments.rounds))
            (output / "generation.json").write_text(json.dumps(results, indent=1) + "\n")
    return 0


def main() -> int:
    try:
        return benchmark(parse_arguments())
    except (UsageError, LaunchError, OSError) as error:
        print(f"benchmark generation: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 1
