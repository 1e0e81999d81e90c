"""transformers' Llama with Lockstep's parameter names and shapes, on samples that hold several documents.

Shapes: B samples, S positions.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM

from comparison.workload import Settings

# In each layer: Lockstep's name, and the modules whose rows it holds.
LAYER_PARTS = {
    "attention_norm": ["input_layernorm"],
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "mlp.gate": ["mlp.gate_proj"],
    "mlp.up": ["mlp.up_proj"],
    "mlp.down": ["mlp.down_proj"],
}


def configuration(settings: Settings) -> LlamaConfig:
    return LlamaConfig(
        num_hidden_layers=settings["model.layers"],
        hidden_size=settings["model.hidden"],
        num_attention_heads=settings["model.heads"],
        num_key_value_heads=settings["model.kv_heads"],
        head_dim=settings["model.head_size"],
        intermediate_size=settings["model.ffn_hidden"],
        vocab_size=settings["model.vocabulary"],
        mlp_bias=settings["model.biases"] == "mlp",
        rms_norm_eps=1e-5,
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": settings["model.rotary_theta"],
            "factor": settings["model.rotary_factor"],
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": settings["model.rotary_original_positions"],
        },
        attn_implementation="sdpa",
    )


class Llama(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.inner = LlamaForCausalLM(configuration(settings))

    def parts(self) -> dict[str, list[Tensor]]:
        """Each of Lockstep's tensors, as the parameters that make up its rows."""
        body = self.inner.model
        found = {"embedding.tokens": [body.embed_tokens.weight]}
        for number, layer in enumerate(body.layers):
            for name, modules in LAYER_PARTS.items():
                for kind, _ in layer.get_submodule(modules[0]).named_parameters():
                    found[f"layers.{number}.{name}.{kind}"] = [
                        layer.get_parameter(f"{module}.{kind}") for module in modules
                    ]
        return found | {"final_norm.weight": [body.norm.weight], "output.weight": [self.inner.lm_head.weight]}

    def forward(self, inputs: Tensor, targets: Tensor, positions: Tensor, first_visible: Tensor) -> Tensor:
        """The mean loss over the targets that are not -1. Each argument is [B, S]."""
        keys = torch.arange(inputs.shape[1])
        sees = (first_visible[:, :, None] <= keys) & (keys <= keys[:, None])  # [B, query, key]
        logits = self.inner(inputs, attention_mask=sees[:, None], position_ids=positions).logits
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)
