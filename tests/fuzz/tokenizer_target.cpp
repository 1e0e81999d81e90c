// Links: src/text/*.cpp src/text/jinja/*.cpp src/core/*.cpp -larchive -licui18n -licuuc -lz
#include "fuzz/target.hpp"
#include "text/conversation.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::testing {
namespace {

std::vector<std::string> seeds() {
  return {R"({"type": "hugging_face", "stop_tokens": [1], "tokenizer": {
    "model": {"type": "BPE", "vocab": {"a": 0, "Ġ": 1, "aa": 2, "Ġa": 3, "1": 4, "Ċ": 5, "Ã": 6, "©": 7},
              "merges": ["a a", ["Ġ", "a"]], "ignore_merges": true},
    "added_tokens": [{"id": 8, "content": "<|im_end|>", "special": true}, {"id": 9, "content": "é a"}],
    "normalizer": {"type": "NFC"},
    "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": true},
                                                            {"type": "ByteLevel", "add_prefix_space": false}]},
    "post_processor": {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "b"}}, {"Sequence": {}}],
                       "special_tokens": {"b": {"ids": [8]}}}},
    "config": {"eos_token": "<|im_end|>", "chat_template": ")"
          R"({# a #}{% for m in messages[0:] %}{% set r = m['role'] if loop.index0 % 2 in [0, 1] else -1 %})"
          R"({%- if not m is none and m|length > 1 %}<|im_start|>{{ r ~ '\\n' + m.content|trim -}})"
          R"( <|im_end|>{% else %}{{ raise_exception('a') }}{% endif %}{% endfor %})"
          R"({{ '<|im_start|>assistant\\n' if add_generation_prompt }}"}})",
          R"({"type": "hugging_face", "tokenizer": {
    "model": {"type": "BPE", "vocab": {"a": 0, "▁": 1, "▁a": 2, "<0x22>": 3, "<unk>": 4, "e": 5, "ae": 6},
              "merges": ["▁ a", "a e"], "byte_fallback": true, "unk_token": "<unk>", "fuse_unk": true},
    "added_tokens": [{"id": 7, "content": "</s>", "special": true, "rstrip": true},
                     {"id": 8, "content": "type", "lstrip": true, "single_word": true}],
    "normalizer": {"type": "Sequence", "normalizers": [
      {"type": "Strip", "strip_left": true, "strip_right": true}, {"type": "NFKD"}, {"type": "Lowercase"},
      {"type": "Prepend", "prepend": "a"}, {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}]},
    "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
      {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": true},
      {"type": "Split", "pattern": {"Regex": "(?i:T[^\\s\\p{N}a-e]+?)|\\d{1,3}(?!x)|(?>e*)n"}, "behavior": "Isolated"},
      {"type": "Punctuation", "behavior": "MergedWithPrevious"}]},
    "decoder": {"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"},
      {"type": "Strip", "content": " ", "start": 1, "stop": 1}]}},
    "config": {"chat_template": "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %})"
          R"({{ 'assistant: ' if add_generation_prompt }}"}})"};
}

// The bytes serve as a text too.
void read(std::string_view bytes) {
  const auto tokenizer = text::tokenizer_from_json(std::string(bytes));
  std::vector<std::int32_t> whole;
  std::vector<std::int32_t> parts;
  const std::size_t cut = tokenizer->last_cut(bytes.substr(0, bytes.size() / 2));
  tokenizer->encode(bytes, whole);
  tokenizer->encode(bytes.substr(0, cut), parts);
  tokenizer->encode(bytes.substr(cut), parts, /*continues=*/cut > 0);
  require(parts == whole, "a cut keeps the ids");
  for (const std::int32_t id : whole) require(id >= 0 && id < tokenizer->vocabulary(), "ids are tokens");
  tokenizer->decode_text(whole);

  const text::Chat chat = tokenizer->encode_chat(
      {.messages = {text::message_of("user", "a"), text::message_of("assistant", " aa")}},
      /*open_reply=*/false);
  require(chat.ids.size() == chat.is_response.size(), "each id of a chat is marked");
}

const FuzzTarget kTarget("tokenizer", seeds, read);

}  // namespace
}  // namespace lockstep::testing
