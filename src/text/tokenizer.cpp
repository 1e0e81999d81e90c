#include "text/tokenizer.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <filesystem>

#include "core/error.hpp"
#include "text/json.hpp"

namespace lockstep::text {
namespace {

// A byte's id is its value.
class ByteTokenizer final : public Tokenizer {
 public:
  Index vocabulary() const override { return 257; }
  std::int32_t end_of_document() const override { return 256; }

  std::size_t encode(std::string_view text, bool /*more*/, std::vector<std::int32_t>& ids) const override {
    const auto* bytes = reinterpret_cast<const unsigned char*>(text.data());
    ids.insert(ids.end(), bytes, bytes + text.size());
    return text.size();
  }

  std::optional<std::int32_t> begin_of_text() const override { return std::nullopt; }
  std::vector<std::int32_t> stop_tokens() const override { return {256}; }

  std::vector<std::int32_t> encode_prompt(std::string_view text) const override {
    std::vector<std::int32_t> ids;
    for (std::size_t at = text.find(kEnd); at != std::string_view::npos; at = text.find(kEnd)) {
      encode(text.substr(0, at), false, ids);
      ids.push_back(256);
      text.remove_prefix(at + kEnd.size());
    }
    encode(text, false, ids);
    return ids;
  }

  bool has_chat_template() const override { return false; }
  Chat encode_chat(std::span<const Message> /*messages*/, bool /*open_reply*/) const override {
    throw InputError("the tokenizer has no chat template");
  }

  std::string_view decode(std::int32_t id) const override {
    if (id >= 0 && id < 256) return std::string_view(bytes_).substr(id, 1);
    return id == 256 ? kEnd : "";
  }
  bool is_special(std::int32_t id) const override { return id == 256; }

  std::string describe() const override { return "bytes"; }
  std::string json() const override { return R"({"type":"bytes"})"; }

  std::vector<NamedFile> hugging_face_files() const override {
    auto file = parse_json(R"({"version": "1.0", "model": {"type": "BPE", "merges": []},
      "added_tokens": [{"id": 256, "content": "<|endoftext|>", "special": true, "normalized": false,
                        "single_word": false, "lstrip": false, "rstrip": false}],
      "decoder": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true}})");
    file["pre_tokenizer"] = file["decoder"];
    for (int byte = 0, spare = 256; byte < 256; ++byte) {
      const int code = (byte > 32 && byte < 127) || (byte > 160 && byte != 173) ? byte : spare++;
      file["model"]["vocab"][parse_json(fmt::format(R"("\u{:04x}")", code)).get<std::string>()] = byte;
    }
    return {{"tokenizer.json", file.dump()},
            {"tokenizer_config.json",
             R"({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"})"}};
  }

 private:
  static constexpr std::string_view kEnd = "<|endoftext|>";
  std::string bytes_ = [] {
    std::string all;
    for (int byte = 0; byte < 256; ++byte) all += static_cast<char>(byte);
    return all;
  }();
};

}  // namespace

std::unique_ptr<Tokenizer> open_tokenizer(const std::string& name) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  if (std::ranges::equal(name, std::string_view("bytes"), {}, lower))
    return std::make_unique<ByteTokenizer>();
  throw InputError(fmt::format("`{}` is not a tokenizer of this version, which has only `bytes`", name));
}

bool holds_tokenizer(const std::string& directory) {
  return std::filesystem::exists(directory + "/tokenizer.json") ||
         std::filesystem::exists(directory + "/vocab.json");
}

std::unique_ptr<Tokenizer> tokenizer_from_json(const std::string& json) {
  return open_tokenizer(parse_json(json).value("type", ""));
}

std::optional<std::string> find_mismatch(const Tokenizer& data, const Tokenizer& model) {
  for (std::int32_t id = 0; id < data.vocabulary(); ++id) {
    if (data.decode(id) != model.decode(id)) return fmt::format("id {} differs", id);
  }
  return std::nullopt;
}

}  // namespace lockstep::text
