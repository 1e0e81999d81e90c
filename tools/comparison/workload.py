"""The sizes of a training job."""

import configparser
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# A parameter file, by section.key.
Settings = Mapping[str, object]

# The update that every contender of a benchmark makes.
LR = 1e-4
WEIGHT_DECAY = 0.01
CLIP = 1.0

DELTA_HEADS = 16
DELTA_HEAD_SIZE = 128


def visible_keys(sequence: int, window: int | None) -> float:
    """How many keys a query sees on average."""
    reach = min(window or sequence, sequence)
    return reach - reach**2 / (2 * sequence)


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
    family: str = "gpt"
    kv_heads: int | None = None  # if not as many as heads
    head_size: int | None = None  # if not hidden / heads
    tied: bool | None = None  # if not as the family has it
    window: int | None = None
    windowed_layers: int = 0  # as many as the family gives the window to
    delta_layers: int = 0  # likewise; their heads are those of the smallest Qwen3.5
    experts: int | None = None  # each of width ffn_hidden
    experts_per_token: int | None = None

    @property
    def tokens_per_step(self) -> int:
        return self.global_batch * self.sequence

    @property
    def flops_per_step(self) -> int:
        """Model FLOPs: recomputation and the scores that are masked earn nothing."""
        head_size = self.head_size or self.hidden // self.heads
        attention = 2 * (self.heads + (self.kv_heads or self.heads)) * head_size
        mlp = (2 if self.family == "gpt" else 3) * self.ffn_hidden
        mlp = mlp * (self.experts_per_token or 1) + (self.experts or 0)
        attending = self.layers - self.delta_layers
        matrices = self.hidden * (attending * attention + self.layers * mlp + self.vocabulary)
        if self.delta_layers:
            gates = attending * self.heads * head_size * self.hidden
            # Five wide matrices and two narrow ones, three products with the state, and three convolutions.
            delta_head = (5 * DELTA_HEAD_SIZE + 2) * self.hidden + 3 * DELTA_HEAD_SIZE * (DELTA_HEAD_SIZE + 4)
            matrices += gates + self.delta_layers * DELTA_HEADS * delta_head
        keys = (attending - self.windowed_layers) * visible_keys(self.sequence, None)
        keys += self.windowed_layers * visible_keys(self.sequence, self.window)
        return round(6 * (matrices + 2 * keys * self.heads * head_size) * self.tokens_per_step)

    def settings(self) -> Settings:
        keys = {
            "model.family": self.family,
            "model.layers": self.layers,
            "model.hidden": self.hidden,
            "model.heads": self.heads,
            "model.kv_heads": self.kv_heads,
            "model.head_size": self.head_size,
            "model.tied": self.tied,
            "model.window": self.window,
            "model.delta_key_heads": DELTA_HEADS if self.delta_layers else None,
            "model.ffn_hidden": self.ffn_hidden,
            "model.experts": self.experts,
            "model.experts_per_token": self.experts_per_token,
            "model.sequence": self.sequence,
            "model.vocabulary": self.vocabulary,
            "train.micro_batch": self.micro_batch,
            "train.global_batch": self.global_batch,
        }
        return {key: value for key, value in keys.items() if value is not None}


def parameter_file(settings: Settings) -> str:
    sections: dict[str, str] = {}
    for name, value in settings.items():
        section, key = name.split(".")
        sections[section] = sections.get(section, "") + f"{key} = {value}\n"
    return "\n".join(f"[{section}]\n{lines}" for section, lines in sections.items())


def read_workload(path: str, overrides: Sequence[str]) -> Workload:
    file = configparser.ConfigParser(inline_comment_prefixes="#")
    file.read(path)
    for override in overrides:
        name, value = override.removeprefix("--").split("=")
        section, key = name.split(".")
        file[section][key] = value
    model = file["model"]
    sizes: dict[str, Any] = {
        **{key: int(model[key]) for key in ("layers", "hidden", "heads", "sequence", "vocabulary")},
        **{key: int(file["train"][key]) for key in ("micro_batch", "global_batch")},
    }
    return Workload(
        **sizes,
        ffn_hidden=int(model.get("ffn_hidden", str(4 * int(model["hidden"])))),
        family=model.get("family", "gpt"),
        kv_heads=int(model.get("kv_heads", model["heads"])),
    )
