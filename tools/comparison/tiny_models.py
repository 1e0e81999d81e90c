"""Write the tiny Hugging Face models that the tests compare Lockstep with.

Each folder is what save_pretrained wrote, and two more files, computed in float64 and stored as float32:

  outputs.safetensors      tokens [samples, sequence + 1], the first sample's logits, and the mean loss
  gradients.safetensors    of that loss, under the weights' names

generation.json has what the Llama generates under each key of generation_config.json.

Needs torch and transformers.
"""

import argparse
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, PretrainedConfig, Qwen2Config

from comparison.tiny_generation import record_generation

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


def record(folder: Path, config: PretrainedConfig, dtype: torch.dtype, largest_shard: str) -> None:
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    # Large enough for attention to be uneven, and with no gain at 1 and no bias at 0.
    for name, weight in model.named_parameters():
        is_gain = weight.dim() == 1 and name.endswith("weight")
        torch.nn.init.normal_(weight, mean=1 if is_gain else 0, std=0.25)
    shutil.rmtree(folder, ignore_errors=True)
    model.to(dtype).save_pretrained(folder, max_shard_size=largest_shard)

    # Loaded anew, since the cast above has rounded the rotary frequencies too.
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64).eval()
    tokens = torch.randint(config.vocab_size, (SAMPLES, SEQUENCE + 1))
    logits = model(tokens[:, :-1]).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    outputs = {"tokens": tokens, "logits": logits[0], "loss": loss}
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    for name, tensors in {"outputs": outputs, "gradients": gradients}.items():
        stored = {key: tensor.detach().float().contiguous() for key, tensor in tensors.items()}
        save_file(stored, folder / f"{name}.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[2] / "tests/data/transformers")
    output = parser.parse_args().output
    for name, (config, dtype, largest_shard) in MODELS.items():
        record(output / name, config, dtype, largest_shard)
    record_generation(output / "llama", output / "generation.json")
