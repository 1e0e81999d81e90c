"""Write the tiny Hugging Face models that the tests compare Lockstep with.

Each folder is what save_pretrained wrote, and two more files, computed in float64 and stored as float32:

  outputs.safetensors      tokens [samples, sequence + 1], the first sample's logits, the mean losses of four
                           AdamW steps on those tokens, and the greedy ids after a prompt
  gradients.safetensors    of the first loss, under the weights' names

Mixtral's balanced-gradients.safetensors adds half the balance loss, and a quarter of the routers' z-loss.

generation.json has what the Llama generates under each key of generation_config.json.

Needs torch and transformers.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GPT2Config,
    LlamaConfig,
    PretrainedConfig,
    Qwen2Config,
)
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from comparison.tiny_generation import PROMPT, record_generation

SAMPLES = 2
SEQUENCE = 19
# The ids of the `bytes` tokenizer fit, and the samples are shorter than the position table.
COMMON = {"vocab_size": 257, "max_position_embeddings": 32, "bos_token_id": 256, "eos_token_id": 256}
LLAMA_FAMILY = {"num_hidden_layers": 2, "hidden_size": 24, "intermediate_size": 37, **COMMON}
# Of the five frequencies, one stays, one is blended and three are scaled.
LLAMA3_SCALING = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 0.5,
    "high_freq_factor": 2.0,
    "original_max_position_embeddings": 16,
}

# The configuration, the stored type and the largest shard.
MODELS = {
    "gpt2": (GPT2Config(n_layer=2, n_embd=21, n_head=3, n_inner=37, **COMMON), torch.float32, "1GB"),
    "llama": (
        LlamaConfig(
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=10,
            rope_parameters=LLAMA3_SCALING,
            **LLAMA_FAMILY,
        ),
        torch.bfloat16,
        "20KB",
    ),
    "qwen2": (
        Qwen2Config(
            num_attention_heads=3,
            num_key_value_heads=1,
            rope_parameters={"rope_type": "default", "rope_theta": 1e6},
            tie_word_embeddings=True,
            **LLAMA_FAMILY,
        ),
        torch.float16,
        "1GB",
    ),
}

AWKWARD = COMMON | {
    "num_hidden_layers": 2,
    "hidden_size": 20,
    "intermediate_size": 13,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "pad_token_id": 3,
    "tie_word_embeddings": True,
}
YARN = {"rope_type": "yarn", "rope_theta": 30.0, "factor": 2.0, "original_max_position_embeddings": 16}
# Between them they have every scaling, and the sequences outgrow each window and each original context.
VARIANTS: dict[str, dict[str, Any]] = {
    "qwen3": {
        "rope_parameters": YARN | {"beta_fast": 2.0, "beta_slow": 0.3, "truncate": False},
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 1,
        "attention_bias": True,
    },
    "mistral": {
        "sliding_window": 7,
        "max_position_embeddings": 16,
        "rope_parameters": {"rope_type": "dynamic", "rope_theta": 50.0, "factor": 2.0},
        "tie_word_embeddings": False,
    },
    "smollm3": {
        "num_hidden_layers": 3,
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 4,
    },
    "granite": {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.3,
        "residual_multiplier": 0.7,
        "logits_scaling": 1.5,
        "mlp_bias": True,
    },
    "olmo2": {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 4},
    "olmo3": {
        "sliding_window": 6,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "full_attention": YARN,
            "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
        },
    },
    "phi3": {
        "hidden_size": 24,
        "sliding_window": 15,
        "original_max_position_embeddings": 12,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 40.0,
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.3],
            "long_factor": [1.7, 4.0],
        },
    },
    "gemma2": {
        "sliding_window": 5,
        "query_pre_attn_scalar": 3,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 4.0,
    },
    "gemma3_text": {
        "num_hidden_layers": 3,
        "sliding_window": 5,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 7,
        "rope_theta": 200.0,
        "rope_local_base_freq": 20.0,
        "rope_scaling": {"rope_type": "linear", "factor": 3.0},
    },
    "gpt_neox": {
        "hidden_size": 21,
        "num_attention_heads": 3,
        "rotary_pct": 0.6,
        "tie_word_embeddings": False,
    },
    "mixtral": {"num_local_experts": 3, "intermediate_size": 7, "sliding_window": 9},
    # More experts than its tokens keep busy.
    "qwen3_moe": {
        "num_hidden_layers": 3,
        "num_experts": 17,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 3,
        "mlp_only_layers": [1],
        "norm_topk_prob": True,
    },
    "granitemoe": {
        "num_local_experts": 4,
        "num_experts_per_tok": 3,
        "intermediate_size": 5,
        "attention_multiplier": 0.3,
        "residual_multiplier": 0.7,
    },
    "olmoe": {"hidden_size": 24, "num_experts": 5, "num_experts_per_tok": 1, "intermediate_size": 5},
    # With its class's own YaRN. The weights are large enough for both clamps.
    "gpt_oss": {
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "intermediate_size": 7,
        "sliding_window": 9,
        "max_position_embeddings": 131072,
    },
    "qwen3_5_text": {
        "num_hidden_layers": 3,
        "full_attention_interval": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 60.0, "partial_rotary_factor": 0.7},
        "attention_bias": True,
        "linear_num_key_heads": 3,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 5,
        "linear_value_head_dim": 3,
        "linear_conv_kernel_dim": 3,
        "rms_norm_eps": 0.1,  # or the norms of heads near zero would magnify fp32's rounding twentyfold
    },
}
for model_type, keys in VARIANTS.items():
    ungrouped = ("num_key_value_heads", "head_dim") if model_type == "gpt_neox" else ()
    given = {key: value for key, value in (AWKWARD | keys).items() if key not in ungrouped}
    MODELS[model_type] = (AutoConfig.for_model(model_type, **given), torch.bfloat16, "1GB")


def record(folder: Path, config: PretrainedConfig, dtype: torch.dtype, largest_shard: str) -> None:
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    # Large enough for attention to be uneven, and with no gain at 1 and no bias at 0.
    for name, weight in model.named_parameters():
        is_gain = weight.dim() == 1 and name.endswith("weight")
        torch.nn.init.normal_(weight, mean=weight.mean().item() if is_gain else 0, std=0.25)
        if name.endswith("gate_up_proj_bias"):
            weight.data[:, :4] += 7
    shutil.rmtree(folder, ignore_errors=True)
    model.to(dtype).save_pretrained(folder, max_shard_size=largest_shard)

    # Anew, since the cast above has rounded the rotary frequencies, and dynamic ones remember a long pass.
    def load() -> Any:
        return AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float64, attn_implementation="eager", experts_implementation="eager"
        ).eval()

    model = load()
    tokens = torch.randint(config.vocab_size, (SAMPLES, SEQUENCE + 1))
    if config.pad_token_id is not None:
        tokens[:, 2] = config.pad_token_id
    prompt = torch.tensor([list(PROMPT.encode())])
    greedy = load().generate(prompt, max_new_tokens=20, do_sample=False, repetition_penalty=3.0)
    outputs = {"tokens": tokens, "greedy": greedy[0, prompt.numel() :]}
    # A smaller epsilon would turn the rounding of a gradient near 0 into a whole step.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, betas=(0.9, 0.999), eps=1e-3, weight_decay=0)
    losses = []
    for step in range(4):
        logits = model(tokens[:, :-1]).logits
        losses.append(torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()))
        optimizer.zero_grad()
        losses[-1].backward()
        if step == 0:
            outputs["logits"] = logits[0]
            gradients = {name: weight.grad.clone() for name, weight in model.named_parameters()}
        optimizer.step()
    outputs["losses"] = torch.stack(losses)
    save_floats(outputs, folder / "outputs.safetensors")
    save_gradients(model, gradients, folder / "gradients.safetensors")
    if config.model_type == "mixtral":
        record_balance(load(), tokens, folder)


def save_floats(tensors: dict[str, torch.Tensor], path: Path) -> None:
    save_file({key: tensor.detach().float().contiguous() for key, tensor in tensors.items()}, path)


def save_gradients(model: Any, gradients: dict[str, torch.Tensor], path: Path) -> None:
    """In memory, a layer's experts have other names and shapes than in files."""
    save_floats(revert_weight_conversion(model, gradients), path)


def record_balance(model: Any, tokens: torch.Tensor, folder: Path) -> None:
    output = model(tokens[:, :-1], output_router_logits=True)
    loss = torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), tokens[:, 1:].flatten())
    z_loss = torch.cat(output.router_logits).logsumexp(dim=1).square().mean()
    (loss + 0.5 * output.aux_loss + 0.25 * z_loss).backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    save_gradients(model, gradients, folder / "balanced-gradients.safetensors")


def record_mxfp4(folder: Path) -> None:
    """A gpt-oss whose experts have random codes and scales, and what transformers makes of them."""
    torch.manual_seed(1)
    keys = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 64, "num_local_experts": 2}
    config = AutoConfig.for_model("gpt_oss", **AWKWARD | VARIANTS["gpt_oss"] | keys)
    shutil.rmtree(folder, ignore_errors=True)
    model = AutoModelForCausalLM.from_config(config).to(torch.bfloat16)
    tensors = {name: weight.data for name, weight in model.named_parameters()}
    unpacked = {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(110, 130, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        unpacked[name] = convert_moe_packed_tensors(blocks, scales)
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    save_file(unpacked, folder / "unpacked.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[2] / "tests/data/transformers")
    output = parser.parse_args().output
    for name, (config, dtype, largest_shard) in MODELS.items():
        record(output / name, config, dtype, largest_shard)
    record_mxfp4(output / "gpt_oss-mxfp4")
    record_generation(output / "llama", output / "generation.json")
