"""Records what AutoTokenizer makes of small tokenizers that differ in their steps, classes and files."""

import io
import json
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceTrainer
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

from comparison.unicode_sample import PHRASES, mixed_text

Json = dict[str, Any]

TEXTS = (
    "",
    " ",
    "  The ranks  agree \n",
    "<s>so</s> it's <think>\n left<think>  ranks, outranks</s>",
    "<think>▁we've ▁▁9 THE\u0130 \ufb01x ½ \u1112\u1161\u11ab e\u0301té q\u0307\u0323",
    "I'M SureHe'Ll 节A节Ab \u0301A कितने नोड 12345.6!!\n/a\r\n \n\t\u3000b 🦀🦀?",
)
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
BEHAVIORS = ("Isolated", "Removed", "Contiguous", "MergedWithPrevious", "MergedWithNext")


def cased_pattern(ending: str, digits: str) -> str:
    upper, lower = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    signs = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
    return f"{upper}*{lower}+{ending}|{upper}+{lower}*{ending}|{digits}|{signs}{SPACES}"


PATTERNS = {
    "o200k": cased_pattern(ENDINGS + "?", r"\p{N}{1,3}"),
    "tekken": cased_pattern("", r"\p{N}"),
    "qwen3_5": ENDINGS + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + SPACES,
    "classes": r"\p{Han}+| ?[\p{L}&&[^\p{Han}]]+|\d{1,3}|\s+(?!\S)|\s+",
    "oniguruma": r"\d{1,2}+|\h\h|^.|.$|\b\w{,2}?e|(?<=a)n++|(?i)the|K",
    "empty_matches": "e*",
}


def step(kind: str, **options: object) -> Json:
    return {"type": kind, **options}


def split(pattern: str, behavior: str = "Isolated", invert: bool = False) -> Json:
    return step("Split", pattern={"Regex": pattern}, behavior=behavior, invert=invert)


def replace(kind: str, pattern: str, content: str) -> Json:
    return step("Replace", pattern={kind: pattern}, content=content)


def metaspace(scheme: str, splits: bool = False) -> Json:
    return step("Metaspace", replacement="▁", prepend_scheme=scheme, split=splits)


def normalizer(*steps: Json) -> Json:
    return {"/tokenizer/normalizer": step("Sequence", normalizers=steps)}


def pre_tokenizer(*steps: Json) -> Json:
    return {"/tokenizer/pre_tokenizer": step("Sequence", pretokenizers=steps)}


def decoder(*steps: Json) -> Json:
    return {"/tokenizer/decoder": step("Sequence", decoders=steps)}


def flags(*names: str) -> Json:
    return {f"/tokenizer/added_tokens/{at}/{name}": True for at in (2, 3, 4) for name in names}


def tokenizer_class(name: str, **config: object) -> Json:
    return {f"/config/{key}": value for key, value in {"tokenizer_class": name, **config}.items()}


def train(byte_level: bool) -> Json:
    """Trained on unsplit text, so that a misplaced end of a piece changes the ids."""
    tokenizer = Tokenizer(
        models.BPE(unk_token="<unk>", fuse_unk=not byte_level, byte_fallback=not byte_level)
    )
    if byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    trainer = trainers.BpeTrainer(
        vocab_size=700 if byte_level else 450,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet() if byte_level else [],
        special_tokens=["<unk>", "<s>", "</s>", "<pad>", "<mask>"],
        show_progress=False,
    )
    generator = random.Random(4)
    known = [text.replace("🦀", "") for text in TEXTS[4:]] * 30
    tokenizer.train_from_iterator(known + [mixed_text(generator, 5) for _ in range(500)], trainer)
    file: Json = json.loads(tokenizer.to_str())
    vocabulary = file["model"]["vocab"]
    if not byte_level:
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    first = file["added_tokens"][0]
    new_ids = iter(range(len(vocabulary), len(vocabulary) + 2))
    file["added_tokens"][3:] = [
        first | {"id": vocabulary.get(text) or next(new_ids), "content": text, "special": False}
        for text in ("<think>", "ranks")
    ]
    strip = step("Strip", content=" ", start=1, stop=0)
    steps = [replace("String", "▁", " "), step("ByteFallback"), step("Fuse"), strip]
    file["decoder"] = BYTE_LEVEL if byte_level else step("Sequence", decoders=steps)
    return file


def train_sentencepiece(**options: object) -> bytes:
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(PHRASES),
        model_writer=model,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def variants() -> Iterator[tuple[str, str, Json]]:
    """A name, a base, and the values to set in its files, by JSON pointer."""
    older = normalizer(step("Prepend", prepend="▁"), replace("String", " ", "▁")) | pre_tokenizer()
    for scheme in ("always", "first", "never"):
        for splits in (False, True):
            steps = pre_tokenizer(metaspace(scheme, splits)) | decoder(
                step("ByteFallback"), metaspace(scheme)
            )
            yield f"metaspace_{scheme}" + "_split" * splits, "characters", steps
    yield "prepend", "characters", older
    yield "prepend_to_tokens", "characters", older | flags("normalized")
    yield "no_decoder", "characters", {"/tokenizer/decoder": None}
    no_bytes: Json = {"/tokenizer/model/byte_fallback": False}
    yield "fused_unknown", "characters", no_bytes
    yield "unknown", "characters", no_bytes | {"/tokenizer/model/fuse_unk": False}
    yield "dropped_unknown", "characters", no_bytes | {"/tokenizer/model/unk_token": None}
    for form in ("NFC", "NFD", "NFKC", "NFKD", "Lowercase"):
        yield form, "characters", normalizer(step(form))
    strip = step("Strip", strip_left=True, strip_right=True)
    yield "strip", "characters", normalizer(strip, replace("Regex", r"\s{2,}", " "))
    for name in ("lstrip", "rstrip", "single_word"):
        yield name, "characters", flags(name) | pre_tokenizer(metaspace("always"))

    for name, pattern in PATTERNS.items():
        yield name, "bytes", pre_tokenizer(split(pattern), BYTE_LEVEL)
    for behavior in BEHAVIORS:
        yield behavior, "bytes", pre_tokenizer(step("Punctuation", behavior=behavior), BYTE_LEVEL)
        yield behavior + "_inverted", "bytes", pre_tokenizer(split(r"\s", behavior, invert=True), BYTE_LEVEL)
    prefixed = BYTE_LEVEL | {"add_prefix_space": True, "use_regex": True}
    yield "prefix_space", "bytes", pre_tokenizer(prefixed)
    yield "digits", "bytes", pre_tokenizer(step("Digits", individual_digits=False), prefixed)
    roberta = step("RobertaProcessing", cls=["<s>", 1], sep=["</s>", 2], trim_offsets=False)
    yield "both_ends", "bytes", {"/tokenizer/post_processor": roberta | {"add_prefix_space": False}}

    gpt2 = pre_tokenizer(BYTE_LEVEL | {"use_regex": True})
    names = {"unk_token": "<unk>", "bos_token": "<s>", "pad_token": "<pad>"}
    yield (
        "neox_class",
        "bytes",
        gpt2 | normalizer(step("NFC")) | tokenizer_class("GPTNeoXTokenizer", add_prefix_space=True, **names),
    )
    llama = tokenizer_class("LlamaTokenizerFast", add_bos_token=True)
    gemma = tokenizer_class("GemmaTokenizer", **names)
    for base in ("characters", "sentencepiece"):
        file = older if base == "characters" else {}
        yield f"llama_class_{base}", base, file | llama
        yield f"legacy_llama_class_{base}", base, file | llama | {"/config/legacy": True}
        yield f"gemma_class_{base}", base, file | gemma
        yield f"mistral_type_{base}", base, file | llama | {"/model/model_type": "mistral"}
    yield "llama_class_without_prefix", "characters", llama | {"/config/add_prefix_space": False}
    yield "add_eos_token", "sentencepiece", llama | {"/config/add_eos_token": True}


def record(base: Json | bytes, changes: Json, directory: Path) -> Json:
    files: Json = {
        "tokenizer": json.loads(json.dumps(base)) if isinstance(base, dict) else None,
        "config": {"eos_token": "</s>"},
        "model": {"model_type": "llama"},
    }
    for pointer, value in changes.items():
        *path, key = pointer.split("/")[1:]
        parent: Any = files
        for part in path:
            parent = parent[int(part) if part.isdigit() else part]
        parent[key] = value
    if isinstance(base, bytes):
        (directory / "tokenizer.model").write_bytes(base)
    else:
        (directory / "tokenizer.json").write_text(json.dumps(files["tokenizer"]))
    (directory / "tokenizer_config.json").write_text(json.dumps(files["config"]))
    (directory / "config.json").write_text(json.dumps(files["model"]))

    tokenizer = AutoTokenizer.from_pretrained(directory)
    ids = [tokenizer(text)["input_ids"] for text in TEXTS]
    # Of the text with added tokens, which is ASCII.
    offsets = tokenizer(TEXTS[3], add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    return {"ids": ids, "decoded": [tokenizer.decode(some) for some in ids], "offsets": offsets}


def write_variants(output: Path) -> None:
    def dump(value: object) -> str:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))

    output.mkdir(parents=True, exist_ok=True)
    bases: dict[str, Json | bytes] = {
        "bytes": train(byte_level=True),
        "characters": train(byte_level=False),
        "sentencepiece": train_sentencepiece(user_defined_symbols=["<think>", "<pad>", "<mask>"]),
    }
    for name, content in bases.items():
        if isinstance(content, bytes):
            (output / f"{name}.model").write_bytes(content)
        else:
            (output / f"{name}.json").write_text(dump(content) + "\n", encoding="utf-8")
    lines = []
    for name, base, changes in variants():
        with tempfile.TemporaryDirectory() as directory:
            case = {"base": base, "changes": changes} | record(bases[base], changes, Path(directory))
        lines.append(f"{dump(name)}:{dump(case)}")
    cases = ",\n".join(lines)
    (output / "cases.json").write_text(
        f'{{"texts":{dump(TEXTS)},"variants":{{\n{cases}}}}}\n', encoding="utf-8"
    )
