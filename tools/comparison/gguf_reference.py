"""Record a tiny Llama in tests/data/gguf, and its tensors as the gguf package names and quantises them.

Needs torch, transformers and gguf.
"""

import argparse
from pathlib import Path

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from transformers import LlamaConfig, LlamaForCausalLM

HEAD_SIZE = 8


def make_model() -> LlamaForCausalLM:
    """The rows of `down` are no whole blocks."""
    sizes = {"hidden_size": 32, "intermediate_size": 12, "vocab_size": 10, "head_dim": HEAD_SIZE}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, attention_bias=True, **sizes, **heads))
    torch.manual_seed(1)
    for weight in model.parameters():
        weight.data.normal_()
    table = model.get_input_embeddings().weight.data
    table[0] = 0
    table[1] = torch.arange(32) - 15.5  # two extremes
    table[2] = torch.tensor([127, *(torch.arange(31) - 15.5)])  # codes that lie halfway
    return model.to(torch.bfloat16)


def write_file(model: LlamaForCausalLM, weights: Type, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{weights.name}"])
    config = model.config
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(HEAD_SIZE)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        tensor = parameter.detach().float()
        if ".q_proj." in name or ".k_proj." in name:
            # Its rotary pairs are neighbours, and not half a head apart.
            tensor = tensor.unflatten(0, (-1, 2, HEAD_SIZE // 2)).transpose(1, 2).flatten(0, 2)
        kind = Type.Q8_0 if name == "lm_head.weight" else weights
        if tensor.ndim == 1 or tensor.shape[1] % 32 != 0:
            kind = Type.F32 if tensor.ndim == 1 else Type.BF16
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(theirs, gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[2] / "tests/data/gguf")
    output = parser.parse_args().output
    model = make_model()
    model.save_pretrained(output)
    for weights in (Type.Q8_0, Type.Q4_0):
        write_file(model, weights, output / f"{weights.name.lower()}.gguf")
