"""A transformers model as a GGUF file for llama.cpp's benchmarks, which need no tokenizer."""

from pathlib import Path
from typing import Any

import gguf
import torch

ARCHITECTURES = {"gpt2": gguf.MODEL_ARCH.GPT2, "llama": gguf.MODEL_ARCH.LLAMA, "qwen2": gguf.MODEL_ARCH.QWEN2}


def describe(writer: gguf.GGUFWriter, config: Any, head_size: int) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def write_gguf(model: Any, path: Path) -> None:
    """Matrices keep the model's type. llama.cpp wants vectors and the table of positions in fp32."""
    config = model.config
    architecture = ARCHITECTURES[config.model_type]
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    describe(writer, config, head_size)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        tensor = parameter.detach()
        if config.model_type == "gpt2" and ".h." in name and tensor.ndim == 2:
            tensor = tensor.T
        if config.model_type == "llama" and (".q_proj." in name or ".k_proj." in name):
            # Its rotary pairs are neighbours, and not half a head apart.
            tensor = tensor.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        tensor = (tensor.float() if tensor.ndim == 1 or ".wpe." in name else tensor).contiguous()
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if tensor.dtype == torch.bfloat16:
            writer.add_tensor(
                theirs, tensor.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16
            )
        else:
            writer.add_tensor(theirs, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
