"""The sizes of a training job."""

from collections.abc import Mapping
from dataclasses import dataclass

# A parameter file, by section.key.
Settings = Mapping[str, object]

# The update that every contender of a benchmark makes.
LR = 1e-4
WEIGHT_DECAY = 0.01
CLIP = 1.0


@dataclass(frozen=True)
class Workload:
    layers: int
    hidden: int
    heads: int
    ffn_hidden: int
    sequence: int
    vocabulary: int
    micro_batch: int
    global_batch: int
    family: str = "gpt"  # the peers have only this one
    kv_heads: int | None = None  # if not as many as heads

    @property
    def tokens_per_step(self) -> int:
        return self.global_batch * self.sequence

    @property
    def flops_per_step(self) -> int:
        """Model FLOPs: recomputation and the masked half of attention earn nothing."""
        attention = 2 * self.hidden + 2 * self.hidden * (self.kv_heads or self.heads) // self.heads
        mlp = (3 if self.family == "llama" else 2) * self.ffn_hidden
        matrices = self.layers * (attention + mlp) + self.vocabulary
        return 6 * self.hidden * (matrices + self.layers * self.sequence) * self.tokens_per_step

    def settings(self) -> Settings:
        return {
            "model.family": self.family,
            "model.layers": self.layers,
            "model.hidden": self.hidden,
            "model.heads": self.heads,
            **({"model.kv_heads": self.kv_heads} if self.kv_heads else {}),
            "model.ffn_hidden": self.ffn_hidden,
            "model.sequence": self.sequence,
            "model.vocabulary": self.vocabulary,
            "train.micro_batch": self.micro_batch,
            "train.global_batch": self.global_batch,
        }


def parameter_file(settings: Settings) -> str:
    sections: dict[str, str] = {}
    for name, value in settings.items():
        section, key = name.split(".")
        sections[section] = sections.get(section, "") + f"{key} = {value}\n"
    return "\n".join(f"[{section}]\n{lines}" for section, lines in sections.items())
