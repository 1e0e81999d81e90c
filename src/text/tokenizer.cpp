#include "text/tokenizer.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "core/error.hpp"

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

  std::string json() const override { return R"({"type":"bytes"})"; }
};

}  // namespace

std::unique_ptr<Tokenizer> open_tokenizer(const std::string& name) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  if (std::ranges::equal(name, std::string_view("bytes"), {}, lower))
    return std::make_unique<ByteTokenizer>();
  throw InputError(fmt::format("`{}` is not a tokenizer of this version, which has only `bytes`", name));
}

}  // namespace lockstep::text
