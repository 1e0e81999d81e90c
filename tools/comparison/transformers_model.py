"""A workload as transformers builds it, with random weights."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

from comparison.workload import DELTA_HEADS, Workload


class Head(nn.Module):
    def __init__(self, output: nn.Linear) -> None:
        super().__init__()
        self.output = output

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(self.output(x).flatten(0, 1), targets.flatten())


class CausalLm(nn.Module):
    def __init__(self, workload: Workload, experts: str) -> None:
        super().__init__()
        config = AutoConfig.for_model(
            workload.family,
            num_hidden_layers=workload.layers,
            hidden_size=workload.hidden,
            num_attention_heads=workload.heads,
            num_key_value_heads=workload.kv_heads,
            head_dim=workload.head_size,
            intermediate_size=workload.ffn_hidden,
            vocab_size=workload.vocabulary,
            tie_word_embeddings=workload.tied,
            sliding_window=workload.window,
            num_local_experts=workload.experts,
            num_experts_per_tok=workload.experts_per_token,
            **({"linear_num_value_heads": DELTA_HEADS} if workload.delta_layers else {}),
        )
        model = AutoModelForCausalLM.from_config(
            config, attn_implementation="sdpa", experts_implementation=experts
        )
        self.decoder = model.get_decoder()
        self.head = Head(model.get_output_embeddings())

    def compile(self, **options: Any) -> None:
        """A block at a time, since the blocks then share one compilation."""
        for part in [*self.decoder.layers, self.head]:
            part.compile(**options)

    def forward(self, windows: Tensor) -> Tensor:
        return self.head(self.decoder(windows[:, :-1], use_cache=False).last_hidden_state, windows[:, 1:])
