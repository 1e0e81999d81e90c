"""What transformers generates from a tiny model on bytes, under each key of generation_config.json."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

Settings = dict[str, Any]

PROMPT = "abcab"
END = 256
FILE = "generation_config.json"

# With do_sample, each leaves at most 50 ids, none of them rare.
SAMPLED: list[Settings] = [
    {},
    {"temperature": 0.6, "top_k": 9, "top_p": 0.8},
    {"top_k": 0, "min_p": 0.4},
    {"top_k": 20, "typical_p": 0.5},
    {"top_k": 20, "epsilon_cutoff": 0.05},
    {"top_k": 20, "eta_cutoff": 0.6},
    {"top_h": 0.3},
    {"top_h": 0.9, "top_k": 30, "top_p": 0.9, "min_p": 0.2, "typical_p": 0.7, "epsilon_cutoff": 0.06},
]


def byte_tokenizer() -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE({letter: byte for byte, letter in bytes_to_unicode().items()}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>")


def load(source: Path, settings: Settings, file: str = FILE) -> PreTrainedModel:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(source, scratch, dirs_exist_ok=True))
        (folder / FILE).unlink()
        (folder / file).write_text(json.dumps(json.loads((source / file).read_text()) | settings))
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def generate(
    source: Path, settings: Settings, prompt: str = PROMPT, file: str = FILE
) -> tuple[list[int], torch.Tensor]:
    """The new ids, and the probabilities of the first."""
    model = load(source, settings, file)
    ids = torch.tensor([list(prompt.encode())])
    result = model.generate(ids, tokenizer=byte_tokenizer(), return_dict_in_generate=True, output_scores=True)
    return result.sequences[0, ids.shape[1] :].tolist(), result.scores[0][0].softmax(0)


def greedy_cases(source: Path) -> list[Settings]:
    cases: list[Settings] = []

    def add(base: Settings, keys: Settings, prompt: str = PROMPT, file: str = FILE) -> list[int]:
        base = base if "max_length" in base else {"max_new_tokens": 12} | base
        ids = generate(source, base | keys, prompt, file)[0]
        if keys and ids == generate(source, base, prompt, file)[0]:
            raise ValueError(f"{keys} changes nothing, and so tests nothing")
        cases.append({"file": file, "settings": base | keys, "prompt": prompt, "ids": ids})
        return ids

    plain = add({}, {})
    letters = {"sequence_bias": [[[letter], 9.0] for letter in b"abc"]}
    ending = {"sequence_bias": [[[END], 20.0]]}
    spelt = bytes(add({}, letters)).decode()
    add({}, {"sequence_bias": [[[plain[0], 7], 20.0], [[*PROMPT.encode(), plain[0], 7, 8], 20.0]]})
    add({}, {"encoder_repetition_penalty": 30.0})
    add(letters, {"repetition_penalty": 3.0})
    add(letters, {"no_repeat_ngram_size": 1})
    add(letters, {"no_repeat_ngram_size": 3})
    add({"sequence_bias": [[[ord("c")], 20.0]]}, {"encoder_no_repeat_ngram_size": 2})
    add({}, {"bad_words_ids": [[plain[3]], plain[:2]]})
    add(ending, {"min_length": 9, "bad_words_ids": [[END]]})
    add(ending | {"min_length": 11}, {"min_new_tokens": 2})
    add({}, {"forced_eos_token_id": 9})
    add({}, {"exponential_decay_length_penalty": [2, 1.8]})
    add({}, {"suppress_tokens": plain[1:4]})
    add(letters, {"begin_suppress_tokens": list(b"abc")})
    add(letters, {"forced_bos_token_id": 5, "begin_suppress_tokens": list(b"abc")}, prompt="a")
    add(letters, {"stop_strings": ["x", spelt[2:5]]})
    add(letters, {"stop_strings": PROMPT[-2:] + spelt[0]})
    add({"max_length": 9}, {"max_new_tokens": 7})
    add({"max_length": 9}, {})
    add({"max_length": 15}, {"suppress_tokens": plain[:1]}, file="config.json")
    return cases


def logprobs_case(source: Path) -> Settings:
    """The model's own log-probabilities, of a text that rules have steered away from the likeliest ids."""
    settings = {"max_new_tokens": 6, "repetition_penalty": 3.0, "sequence_bias": [[[ord("a")], 9.0]]}
    ids = generate(source, settings)[0]
    logits = load(source, {})(torch.tensor([[*PROMPT.encode(), *ids]])).logits[0, len(PROMPT) - 1 : -1]
    logprobs = logits.double().log_softmax(-1).round(decimals=6)
    top = logprobs.topk(3)
    return {
        "settings": settings,
        "ids": ids,
        "logprobs": logprobs[range(len(ids)), ids].tolist(),
        "top_ids": top.indices.tolist(),
        "top_logprobs": top.values.tolist(),
    }


def record_generation(source: Path, output: Path) -> None:
    sampled = []
    for keys in SAMPLED:
        settings = {"do_sample": True, "max_new_tokens": 1} | keys
        left = {token: round(p, 5) for token, p in enumerate(generate(source, settings)[1].tolist()) if p > 0}
        sampled.append({"settings": settings, "probabilities": left})
    lists = {"greedy": greedy_cases(source), "sampled": sampled, "logprobs": [logprobs_case(source)]}
    parts = [f'"{name}": [\n' + ",\n".join(map(json.dumps, cases)) + "]" for name, cases in lists.items()]
    output.write_text(f'{{"prompt": "{PROMPT}",\n' + ",\n".join(parts) + "}\n")
