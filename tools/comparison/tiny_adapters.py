"""Write peft's adapters for some of the tiny Hugging Face models, and ten steps of training each.

Each folder is what peft's save_pretrained wrote, and two more files, computed in float64 and stored as
float32:

  outputs.safetensors    tokens [2 * sequence + 1], and the mean loss of their two windows in each step
  trained.safetensors    the adapter after those steps

Needs torch, transformers and peft.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

SEQUENCE = 19
STEPS = 10
# Separate, transposed, fused and interleaved matrices; some modules, and some layers.
ADAPTERS: dict[str, dict[str, Any]] = {
    "llama": {"target_modules": "all-linear"},
    "gpt2": {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True},
    "phi3": {"target_modules": ["qkv_proj", "gate_up_proj"]},
    "gpt_neox": {"target_modules": ["query_key_value"], "r": 4, "lora_alpha": 3, "use_rslora": True},
    "gemma3_text": {"target_modules": ["q_proj", "v_proj", "layers.1.mlp.down_proj"]},
    "qwen3_5_text": {"target_modules": "all-linear"},
}


def record(models: Path, name: str, keys: dict[str, Any]) -> None:
    torch.manual_seed(2)
    base = AutoModelForCausalLM.from_pretrained(
        models / name, dtype=torch.float64, attn_implementation="eager"
    )
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **{"r": 3, "lora_alpha": 5} | keys)).eval()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in trained:
        weight.data = torch.randn(weight.shape).mul(0.1).double()

    folder = models / "adapters" / name
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(str(folder))
    (folder / "README.md").unlink()
    config = json.loads((folder / "adapter_config.json").read_text())
    config |= {"base_model_name_or_path": f"../../{name}", "target_modules": sorted(config["target_modules"])}
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")

    def save(file: str, tensors: dict[str, torch.Tensor]) -> None:
        save_file({key: value.detach().float().contiguous() for key, value in tensors.items()}, folder / file)

    save("adapter_model.safetensors", get_peft_model_state_dict(model))
    tokens = torch.randint(base.config.vocab_size, (2 * SEQUENCE + 1,))
    windows = tokens.unfold(0, SEQUENCE + 1, SEQUENCE)
    optimizer = torch.optim.AdamW(trained, lr=3e-3, betas=(0.9, 0.999), eps=1e-3, weight_decay=0.1)
    losses = []
    for _ in range(STEPS):
        logits = model(windows[:, :-1]).logits
        losses.append(torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()))
        optimizer.zero_grad()
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
    save("outputs.safetensors", {"tokens": tokens, "losses": torch.stack(losses)})
    save("trained.safetensors", get_peft_model_state_dict(model))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", type=Path, default=Path(__file__).parents[2] / "tests/data/transformers")
    models = parser.parse_args().models
    for name, keys in ADAPTERS.items():
        record(models, name, keys)
