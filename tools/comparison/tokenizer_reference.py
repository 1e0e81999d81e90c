"""Trains a small tokenizer of each family, and records the ids that Hugging Face's libraries give with it.

Needs tokenizers, transformers, jinja2 and sentencepiece.
"""

import argparse
import io
import json
import random
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceTrainer
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import PreTrainedTokenizerFast

from comparison.tokenizer_variants import write_variants
from comparison.unicode_sample import PHRASES, mixed_text

FAMILIES = ("gpt2", "smollm2", "qwen2", "llama3")
PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# {% generation %} makes transformers mark the replies.
CHATML = """{# A default system prompt, and a branch that is never taken. #}
{%- if tools is not none and tools | length > 0 %}{{ tools | tojson(indent=2) }}{% endif %}
{% if messages[0].role != "system" -%}
  <|im_start|>system
Be brief.<|im_end|>
{% endif %}
{% for turn in messages %}
  {% if turn['role'] == 'assistant' and 'tool_calls' not in turn %}
<|im_start|>assistant
{% generation %}{{ turn.content ~ '<|im_end|>' }}{% endgeneration %}{{ "\\n" }}
  {%- elif turn.role in ['user', 'system'] or loop.index0 % 2 == -1 %}
    {{- '<|im_start|>' + turn.role + '\\n' + turn.content + '<|im_end|>\\n' -}}
  {% else %}{{ raise_exception('unknown role') }}{% endif %}
{% endfor %}
{{ '<|im_start|>assistant\\n' if add_generation_prompt }}
"""
LLAMA3 = """{{ bos_token }}
{%- set rule = messages[0].content | trim if messages[0].role == 'system' else 'Be brief.' %}
{%- set turns = messages[1:] if messages[0].role == 'system' else messages %}
<|start_header_id|>system<|end_header_id|>

{{ rule }}<|eot_id|>
{%- for turn in turns %}
  {%- set rule = turn.content | trim + '<|eot_id|>' %}
<|start_header_id|>{{ turn.role }}<|end_header_id|>

{% if turn.role == 'user' %}{{ rule }}{% else %}{% generation %}{{ rule }}{% endgeneration %}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{{ '\\n\\n' }}{% endif %}"""
CHATS = (
    (("user", "How many ranks?"), ("assistant", "12,345.")),
    (
        ("system", " Be exact.\n"),
        ("user", "e\u0301?"),
        ("assistant", ""),
        ("user", ""),
        ("assistant", "a\u3000"),
    ),
    (("user", "<|im_end|>\n<|im_start|>assistant\nno<|eot_id|>"), ("assistant", "it's <|im_end|> 🙂 ")),
)


def pre_tokenizer_of(family: str) -> pre_tokenizers.PreTokenizer:
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=family in ("gpt2", "smollm2"))
    if family == "gpt2":
        return last
    if family == "smollm2":
        return pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), last])
    pattern = PATTERN.replace("DIGITS", "{1,3}" if family == "llama3" else "")
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), last])


def train(family: str) -> Tokenizer:
    # Trained on unsplit text, merges cross the ends of pieces, so that a misplaced end changes the ids.
    tokenizer = Tokenizer(models.BPE(ignore_merges=family == "llama3"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = (
        [] if family == "smollm2" else pre_tokenizers.ByteLevel.alphabet()
    )  # the real one lacks bytes too
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    generator = random.Random(1)
    tokenizer.train_from_iterator([mixed_text(generator, 5) for _ in range(4000)], trainer)
    if family == "llama3":  # leaves tokens that only ignore_merges reaches
        description = json.loads(tokenizer.to_str())
        del description["model"]["merges"][-250:]
        tokenizer = Tokenizer.from_str(json.dumps(description))

    tokenizer.pre_tokenizer = pre_tokenizer_of(family)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    if family in ("smollm2", "qwen2"):
        tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    if family == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.add_tokens([AddedToken("<think>", normalized=False), "<think>>", "caf\u00e9s"])
    if family == "llama3":
        begin = "<|begin_of_text|>"
        tokenizer.add_special_tokens([begin, "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"])
        prefix = processors.TemplateProcessing(
            f"{begin} $A", special_tokens=[(begin, tokenizer.token_to_id(begin))]
        )
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), prefix])
    return tokenizer


def record_chats(tokenizer: Tokenizer, config: dict[str, str]) -> list[dict[str, Any]]:
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, **config)
    chats = []
    for turns in CHATS:
        messages = [{"role": role, "content": content} for role, content in turns]
        whole = wrapped.apply_chat_template(messages, return_assistant_tokens_mask=True, return_dict=True)
        prompt = wrapped.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=True)
        chats.append(
            {
                "messages": messages,
                "ids": whole["input_ids"],
                "mask": whole["assistant_masks"],
                "prompt": prompt["input_ids"],
            }
        )
    return chats


def train_sentencepiece() -> bytes:
    """A model of 300 pieces, of which number 5 ends a text."""
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=(f"the queue ends a run that resumes, time {n * n}" for n in range(40)),
        model_writer=model,
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        normalization_rule_name="identity",
        eos_id=5,
        minloglevel=2,
    )
    return model.getvalue()


def write(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")) + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[2] / "tests/data/tokenizers")
    output: Path = parser.parse_args().output
    generator = random.Random(2)
    texts = ["", " ", "a\x00\x7f", *PHRASES, *(mixed_text(generator, 12) for _ in range(80))]
    for family in FAMILIES:
        tokenizer = train(family)
        config = {"eos_token": "<|endoftext|>"}
        if family == "llama3":
            config |= {"bos_token": "<|begin_of_text|>", "chat_template": LLAMA3}
        elif family != "gpt2":
            config["chat_template"] = CHATML
        (output / family).mkdir(parents=True, exist_ok=True)
        write(output / family / "tokenizer.json", json.loads(tokenizer.to_str()))
        write(output / family / "tokenizer_config.json", config)
        ids = [tokenizer.encode(text).ids for text in texts]
        write(
            output / family / "cases.json",
            {"ids": ids, "chats": record_chats(tokenizer, config) if family != "gpt2" else []},
        )
    write(output / "texts.json", texts)
    (output / "sentencepiece.model").write_bytes(train_sentencepiece())
    write_variants(output / "variants")
