"""transformers as a contender: answers one line of JSON on stdin with one on stdout, by a method of Peer."""

import json
import sys
import time
import warnings
from typing import Any

import torch
import transformers

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SENTENCE = "A model that is small enough for one node still has to read all of its weights for every word."

Answer = dict[str, Any]


def greedy_ids(model: Any, tokenizer: Any, prompt: str, tokens: int) -> list[int]:
    """Like `lockstep generate --ignore-eos`, goes on past an end, and picks no id that lacks a token."""
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    model.generation_config.eos_token_id = None
    no_token = list(range(len(tokenizer), model.config.get_text_config().vocab_size)) or None
    out = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=tokens,
        suppress_tokens=no_token,
    )
    return out[0, ids.shape[1] :].tolist()


class Peer:
    def versions(self) -> Answer:
        return {"text": f"PyTorch {torch.__version__}, transformers {transformers.__version__}"}

    def load(self, path: str, precision: str) -> Answer:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(path)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            path, dtype=TYPES[precision], attn_implementation="sdpa"
        ).eval()
        # A mapped file's weights need not be aligned, which would slow every product.
        for weight in self.model.parameters():
            weight.data = weight.data.clone()
        cache = self.model(torch.zeros(1, 8, dtype=torch.long)).past_key_values
        # Of a table that is only looked up, a token reads one row.
        tables = {id(m.weight) for m in self.model.modules() if isinstance(m, torch.nn.Embedding)}
        tables.discard(id(self.model.get_output_embeddings().weight))
        looked_up = sum(w.numel() for w in self.model.parameters() if id(w) in tables)
        # A layer's experts are one tensor, of which a token reads those that it has chosen.
        stacks = [w for name, w in self.model.named_parameters() if w.dim() == 3 and "conv" not in name]
        unchosen = sum(w[self.model.config.num_experts_per_tok :].numel() for w in stacks)
        return {
            "unread": looked_up + unchosen,
            "cache_bytes_per_position": sum(2 * layer.keys.nbytes for layer in cache.layers) / 8,
        }

    def make_prompts(self, tokens: int, count: int) -> Answer:
        """Each begins with its own number, so that they share no work."""
        texts = [f"{number} " + " ".join([SENTENCE] * tokens) for number in range(count)]
        ids = self.tokenizer(texts, truncation=True, max_length=tokens).input_ids
        return {"texts": self.tokenizer.batch_decode(ids, skip_special_tokens=True)}

    def greedy(self, prompt: str, tokens: int) -> Answer:
        return {"ids": greedy_ids(self.model, self.tokenizer, prompt, tokens)}

    def rates(self, prompt: str, tokens: int) -> Answer:
        ids = self.tokenizer(prompt, return_tensors="pt").input_ids
        start = time.perf_counter()
        out = self.model(ids, logits_to_keep=1)
        middle = time.perf_counter()
        for _ in range(tokens):
            out = self.model(out.logits.argmax(-1), past_key_values=out.past_key_values)
        return {"prompt": ids.shape[1] / (middle - start), "decode": tokens / (time.perf_counter() - middle)}


def main() -> None:
    warnings.simplefilter("ignore", FutureWarning)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_flush_denormal(True)
    peer = Peer()
    with torch.inference_mode():
        for line in sys.stdin:
            question = json.loads(line)
            print(json.dumps(getattr(peer, question.pop("action"))(**question)), flush=True)


if __name__ == "__main__":
    main()
