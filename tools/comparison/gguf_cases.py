"""What `tools/benchmark gguf` tries, and where it expects a refusal."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from comparison.tokenizer_variants import ENDINGS, PATTERNS, SPACES, train_sentencepiece
from comparison.unicode_sample import mixed_text

MULTIPLIERS = "embedding_multiplier=3 attention_multiplier=0.4 residual_multiplier=0.6 logit_divisor=1.7"
YARN = "rotary_scaling=yarn rotary_factor=4 rotary_original_positions=64"
LLAMA3 = "rotary_factor=4 rotary_original_positions=16"
LONGROPE = (
    "rotary_scaling=longrope rotary_factor=2 longrope_short=1,1,2,2,3,3,4,4 longrope_long=2,3,4,5,6,7,8,9"
)

# The [model] keys of a short run each.
RUNS = [
    "family=gpt",
    f"family=gpt tied=false biases=none kv_heads=2 {MULTIPLIERS}",
    f"family=gpt positions=rotary biases=qkv {YARN} {MULTIPLIERS}",
    "family=gpt_neox kv_heads=2",
    "family=gpt_neox parallel_residual=false activation=squared-relu head_size=8",
    "family=gpt_neox parallel_residual=false activation=swiglu biases=qkv",
    "family=llama kv_heads=2 head_size=8 biases=all",
    f"family=llama tied=true biases=all norm=rms-1p {MULTIPLIERS}",
    "family=llama rotary_scaling=linear rotary_factor=3",
    "family=llama rotary_scaling=dynamic rotary_factor=3 rotary_original_positions=32",
    f"family=llama {LLAMA3}",
    f"family=llama {YARN} rotary_multiplier=1.4",
    f"family=llama {YARN} yarn_beta_fast=4 yarn_truncate=false",
    f"family=llama {LONGROPE} rotary_original_positions=8",
    f"family=llama {LONGROPE} rotary_original_positions=256",
    f"family=llama rotary_share=0.5 {LLAMA3}",
    "family=llama rotary_layers=1,0",
    f"family=llama activation=squared-relu {LLAMA3}",
    "family=llama activation=geglu tied=true",
    "family=mistral",
    f"family=mistral window=5 {YARN}",
    f"family=qwen2 kv_heads=1 {YARN}",
    "family=qwen2 head_size=8",
    "family=qwen2 window=6 window_layers=0,0,1,1",
    f"family=qwen3 head_size=8 biases=qkv {MULTIPLIERS}",
    "family=smollm3",
    f"family=granite biases=attention {MULTIPLIERS}",
    f"family=olmo2 kv_heads=2 tied=true {MULTIPLIERS}",
    f"family=olmo2 qk_norm=head {LLAMA3}",
    f"family=olmo3 window=5 {YARN} rotary_multiplier=1.4",
    f"family=phi3 {LONGROPE} rotary_original_positions=8",
    f"family=gemma2 window=5 attention_cap=2 logit_cap=3 rotary_scaling=linear rotary_factor=2 {MULTIPLIERS}",
    "family=gemma2 window=0 rotary_share=0.5",
    "family=gemma2 window=7 window_rotary_theta=50 layers=46 head_size=8",
    f"family=gemma3_text window=5 window_layers=1,0,0,1 tied=false logit_cap=3 {YARN}",
    "family=gemma3_text layers=62 head_size=8",
    "family=mixtral experts=5 kv_heads=2",
    "family=qwen3_moe experts=6 experts_per_token=3 expert_hidden=32 router_normalises=true",
    f"family=granitemoe experts=4 {MULTIPLIERS}",
    "family=olmoe experts=5 experts_per_token=2",
]

# Of the models in tests/data/transformers that llama.cpp cannot compute: a key that the refusal names, and
# the members of config.json with which it can, if there are any.
PATCHES: dict[str, tuple[str, dict[str, object]]] = {
    "gpt_oss": ("model.attention_sinks", {}),
    "gpt_oss-mxfp4": ("model.attention_sinks", {}),
    "mixtral": ("model.window", {"sliding_window": None}),
    "mistral": (
        "model.rotary_scaling",
        {"max_position_embeddings": 32, "rope_parameters": {"rope_theta": 50}},
    ),
    "olmo2": ("model.head_size", {}),
    "olmo3": ("model.window_rotary_theta", {}),
    "olmoe": ("model.kv_heads", {}),
    "phi3": ("model.window", {"sliding_window": None}),
    "qwen3": ("model.biases", {}),
    "qwen3_5_text": ("model.delta_layers", {}),
    "qwen3_moe": ("model.expert_layers", {}),
}

# Of tests/data/tokenizers/variants. The others must be refused.
EXPORTED_VARIANTS = {
    "add_eos_token",
    "gemma_class_characters",
    "gemma_class_sentencepiece",
    "llama_class_sentencepiece",
    "llama_class_without_prefix",
    "metaspace_never",
    "mistral_type_characters",
    "o200k",
    "prepend",
    "qwen3_5",
}


def trained(steps: list[Any], size: int = 900, **options: Any) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    is_on_bytes = any(isinstance(step, pre_tokenizers.ByteLevel) for step in steps)
    alphabet = pre_tokenizers.ByteLevel.alphabet() if is_on_bytes else ["\n"]
    special = ["<unk>", "<s>", "</s>", "<|endoftext|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    generator = random.Random(2)
    lines = [line for _ in range(300) for line in mixed_text(generator, 5).split("\n")]
    tokenizer.train_from_iterator(lines, trainer)
    return tokenizer


def own_tokenizers() -> Iterator[tuple[str, Tokenizer]]:
    on_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    llama3 = ENDINGS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACES
    yield "as OLMo 2's", trained([pre_tokenizers.Split(Regex(llama3), "removed", invert=True), on_bytes])
    patterns = PATTERNS | {"qwen2": llama3.replace("{1,3}", "")}
    for name in ("qwen2", "o200k", "tekken"):
        yield (
            f"with {name}'s pattern",
            trained([pre_tokenizers.Split(Regex(patterns[name]), "isolated"), on_bytes]),
        )
    o200k = [pre_tokenizers.Split(Regex(PATTERNS["o200k"]), "isolated"), on_bytes]
    whole = json.loads(trained(o200k, ignore_merges=True).to_str())
    del whole["model"]["merges"][300:]
    yield "with words that no merge makes", Tokenizer.from_str(json.dumps(whole))
    yield "of single characters", trained([], size=0, unk_token="<unk>")
    yield "on characters", trained([], unk_token="<unk>")
    steps = [pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.Digits(individual_digits=True)]
    yield "on words and digits", trained(steps, unk_token="<unk>")

    phi3 = Tokenizer.from_file(
        str(Path(__file__).parents[2] / "tests/data/tokenizers/variants/characters.json")
    )
    phi3.pre_tokenizer = pre_tokenizers.Sequence([])
    phi3.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    phi3.add_special_tokens(["<|endoftext|>"])
    phi3.add_tokens(
        [AddedToken(text, rstrip=True, normalized=False) for text in ("</s>", "<think>", "ranks")]
    )
    yield "as Phi-3's", phi3


def write_sentencepiece(path: Path) -> None:
    path.write_bytes(train_sentencepiece(remove_extra_whitespaces=False))
