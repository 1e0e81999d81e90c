"""What the benchmark runs: contenders, workloads, and the suites that pair them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from comparison.workload import Workload


@dataclass(frozen=True)
class Contender:
    name: str
    program: str  # lockstep, pytorch, deepspeed or transformers
    stage: int  # of ZeRO; for PyTorch, 0 is DDP and 3 is FSDP
    recompute: bool = False  # with every other setting for the least memory too
    compiled: bool = False
    dropout: float = 0.0
    precision: str = "fp32"
    in_integers: bool = False  # multiplies as a processor without bf16 instructions does
    experts: str = "eager"  # transformers' experts_implementation


@dataclass(frozen=True)
class Trial:
    """One contender on one workload and layout: a row of the report."""

    suite: str
    name: str  # the workload's
    workload: Workload
    ranks: int
    threads: int
    contender: Contender
    warmup_steps: int
    timed_steps: int
    every_round: bool  # trials that are there for their memory run once

    @property
    def steps(self) -> int:
        return self.warmup_steps + self.timed_steps

    @property
    def layout(self) -> str:
        return f"{self.ranks} \N{MULTIPLICATION SIGN} {self.threads}"


LOCKSTEP = [Contender(f"lockstep-{stage}", "lockstep", stage) for stage in range(4)]
LOCKSTEP_DEFAULT = LOCKSTEP[2]
LOCKSTEP_LEAN = Contender("lockstep-3-recompute", "lockstep", 3, recompute=True)
LOCKSTEP_DROPOUT = replace(LOCKSTEP_DEFAULT, name="lockstep-2-dropout", dropout=0.1)
DEEPSPEED = [Contender(f"deepspeed-{stage}", "deepspeed", stage) for stage in range(4)]
TRANSFORMERS = Contender("transformers", "transformers", 0, compiled=True)

# In running order: each peer is close in time to the Lockstep run that it is compared with.
FOR_SPEED = [
    Contender("pytorch-eager", "pytorch", 0),
    Contender("pytorch-compiled", "pytorch", 0, compiled=True),
    *(contender for pair in zip(LOCKSTEP, DEEPSPEED, strict=True) for contender in pair),
]
FOR_PRECISIONS = [
    LOCKSTEP_DEFAULT,
    replace(LOCKSTEP_DEFAULT, name="lockstep-2-fp16", precision="fp16"),
    replace(LOCKSTEP_DEFAULT, name="lockstep-2-bf16-integers", precision="bf16", in_integers=True),
    replace(LOCKSTEP_DEFAULT, name="lockstep-2-bf16", precision="bf16"),
    Contender("pytorch-eager-bf16", "pytorch", 0, precision="bf16"),
    Contender("pytorch-compiled-bf16", "pytorch", 0, compiled=True, precision="bf16"),
]
FOR_MEMORY = [
    Contender("pytorch-fsdp", "pytorch", 3),
    LOCKSTEP_LEAN,
    Contender("pytorch-fsdp-recompute", "pytorch", 3, recompute=True),
    Contender("deepspeed-3-recompute", "deepspeed", 3, recompute=True),
]

# layers, hidden, heads, ffn_hidden, sequence, vocabulary, micro_batch, global_batch
STANDARD = {
    "S": Workload(4, 256, 4, 1024, 256, 8192, 4, 8),
    "M": Workload(12, 768, 12, 3072, 1024, 50304, 1, 2),
}
# A Llama's output is untied.
FAMILIES = {
    "S": STANDARD["S"],
    "S-llama": replace(STANDARD["S"], family="llama", kv_heads=2, ffn_hidden=640),
    "M": STANDARD["M"],
    "M-llama": replace(STANDARD["M"], family="llama", kv_heads=4, ffn_hidden=2048),
    "L": Workload(4, 1024, 16, 2816, 4096, 8192, 1, 2, "llama", kv_heads=4),
}
QWEN3 = Workload(28, 1024, 16, 3072, 1024, 151936, 1, 2, "qwen3", kv_heads=8, head_size=128, tied=True)
GEMMA3 = Workload(18, 640, 4, 2048, 1024, 262144, 1, 2, "gemma3_text", kv_heads=1, head_size=256, tied=True)
# One period of its layers, and a vocabulary that leaves them their share of the work.
QWEN35 = Workload(4, 1024, 8, 3584, 1024, 41387, 1, 2, "qwen3_5_text", kv_heads=2, head_size=256, tied=True)
# The Llama is there as the measure of the others.
PUBLISHED = {
    "Llama-0.6B": replace(QWEN3, family="llama"),
    "Qwen3-0.6B": QWEN3,
    "Gemma-3-270M": replace(GEMMA3, window=512, windowed_layers=15),
    "Qwen3.5-sixth": replace(QWEN35, delta_layers=3),
}
GRANITE = Workload(6, 1024, 16, 8 * 512, 1024, 49155, 2, 4, "granite", kv_heads=8, head_size=64, tied=True)
# Six layers of Granite 3.1 1B-A400M, and a dense model of its active size.
SPARSE = {
    "Granite-dense": GRANITE,
    "Granite-MoE": replace(GRANITE, family="granitemoe", ffn_hidden=512, experts=32, experts_per_token=8),
}
UNTUNED = {
    "hidden-320": Workload(4, 320, 8, 1280, 128, 5003, 8, 16),
    "hidden-1000": Workload(2, 1000, 10, 4000, 512, 4099, 2, 4),
    "hidden-1600": Workload(2, 1600, 25, 6400, 1024, 2003, 1, 2),
    "head-128": Workload(2, 512, 4, 2048, 2048, 4001, 1, 2),
    "sequence-4096": Workload(2, 384, 8, 1536, 4096, 3001, 1, 2),
    "vocabulary-50257": Workload(2, 240, 3, 960, 200, 50257, 6, 12),
}
TINY = Workload(2, 64, 2, 256, 32, 257, 2, 8)

TIMED_FLOPS_PER_CORE = 2.5e11  # a few seconds


def occupying(workload: Workload, ranks: int) -> Workload:
    """Rounds the global batch up until each rank has the same number of micro-batches."""
    return replace(
        workload, global_batch=workload.global_batch + -workload.global_batch % (ranks * workload.micro_batch)
    )


def timed(
    suite: str, workloads: dict[str, Workload], cores: int, contenders: list[Contender]
) -> Iterator[Trial]:
    """Each contender on each workload, as a rank per core and as one rank with all the cores."""
    for name, given in workloads.items():
        workload = occupying(given, cores)
        steps = min(max(round(TIMED_FLOPS_PER_CORE * cores / workload.flops_per_step), 2), 10)
        warmup = 1 if steps == 2 else 2
        for ranks in sorted({cores, 1}, reverse=True):
            for contender in contenders:
                every_round = contender not in FOR_MEMORY
                yield Trial(
                    suite, name, workload, ranks, cores // ranks, contender, warmup, steps, every_round
                )


def against_peers(suite: str, workloads: dict[str, Workload], cores: int) -> Iterator[Trial]:
    for trial in timed(suite, workloads, cores, FOR_SPEED + FOR_MEMORY):
        if trial.ranks > 1 or trial.contender.stage == 0:  # one rank has nothing to shard
            yield trial


def against_transformers(cores: int) -> Iterator[Trial]:
    """One rank, since two copies of these models need over 24 GiB; and one timed step, since it is long."""
    for name, workload in PUBLISHED.items():
        for contender in [LOCKSTEP[0]] if workload.family == "llama" else [LOCKSTEP[0], TRANSFORMERS]:
            yield Trial("published", name, workload, 1, cores, contender, 1, 1, every_round=True)


def with_experts(cores: int) -> Iterator[Trial]:
    peers = [
        Contender("transformers-eager", "transformers", 0),
        replace(TRANSFORMERS, name="transformers-grouped", experts="grouped_mm", compiled=False),
    ]
    for name, workload in SPARSE.items():
        for contender in [LOCKSTEP[0], *(peers if workload.experts else [])]:
            yield Trial("experts", name, workload, 1, cores, contender, 1, 1, every_round=True)


def memory_by_stage(_cores: int) -> Iterator[Trial]:
    for contender in [*LOCKSTEP, LOCKSTEP_LEAN]:
        yield Trial("memory", "M", occupying(STANDARD["M"], 4), 4, 1, contender, 0, 1, every_round=False)


def memory_by_sequence(cores: int) -> Iterator[Trial]:
    for length in (512, 1024, 2048, 4096, 8192):
        workload = replace(STANDARD["S"], sequence=length, micro_batch=1, global_batch=1)
        yield Trial("sequence", f"S-{length}", workload, 1, cores, LOCKSTEP_DEFAULT, 0, 1, every_round=False)


# Each takes the number of cores.
SUITES: dict[str, Callable[[int], Iterator[Trial]]] = {
    "peers": lambda cores: against_peers("peers", STANDARD, cores),
    "shapes": lambda cores: timed("shapes", UNTUNED, cores, [LOCKSTEP_DEFAULT]),
    "families": lambda cores: timed("families", FAMILIES, cores, [LOCKSTEP_DEFAULT]),
    "published": against_transformers,
    "experts": with_experts,
    "dropout": lambda cores: timed("dropout", STANDARD, cores, [LOCKSTEP_DEFAULT, LOCKSTEP_DROPOUT]),
    "precisions": lambda cores: timed("precisions", STANDARD, cores, FOR_PRECISIONS),
    "memory": memory_by_stage,
    "sequence": memory_by_sequence,
    "smoke": lambda cores: against_peers("smoke", {"tiny": TINY}, cores),
}
