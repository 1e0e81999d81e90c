#include "text/decoding.hpp"

#include <algorithm>
#include <utility>

#include "core/error.hpp"
#include "text/spelling.hpp"
#include "text/unicode.hpp"

namespace lockstep::text {
namespace {

// Without a limit, steps could double a token again and again.
constexpr std::size_t kMostDecodedGrowth = 64;

class Decoder {
 public:
  Decoder(std::vector<std::string>& tokens, Extent extent) : tokens_(tokens), extent_(extent) {}

  void operator()(Fuse /*step*/) {
    for (std::size_t at = 1; at < tokens_.size(); ++at) tokens_.front() += tokens_[at];
    tokens_.resize(1);
    is_fused_ = true;
  }

  void operator()(ByteLevel /*step*/) {
    for (std::string& token : tokens_) {
      if (std::optional<std::string> bytes = bytes_of(token)) token = std::move(*bytes);
    }
    (*this)(Fuse());
    std::string_view bytes = tokens_.front();
    if (extent_ == Extent::whole) tokens_.front() = take_characters(bytes, /*more=*/false);
  }

  void operator()(ByteFallback /*step*/) {
    if (std::ranges::none_of(tokens_,
                             [](const std::string& token) { return fallback_byte_of(token).has_value(); }))
      return;
    std::string run;
    const auto end_run = [&] {
      if (extent_ == Extent::whole && !is_utf8(run)) {
        tokens_.insert(tokens_.end(), run.size(), "\uFFFD");
      } else if (!run.empty()) {
        tokens_.push_back(run);
      }
      run.clear();
    };
    for (std::string& token : std::exchange(tokens_, {})) {
      if (const std::optional<char> byte = fallback_byte_of(token)) {
        run += *byte;
      } else {
        end_run();
        tokens_.push_back(std::move(token));
      }
    }
    end_run();
  }

  void operator()(SpaceBetween /*step*/) {
    for (std::size_t at = 0; at < tokens_.size(); ++at) {
      if (!is_first(at)) tokens_[at].insert(0, " ");
    }
  }

  void operator()(const StripEnds& step) {
    const std::size_t start = is_fused_ && extent_ == Extent::middle ? 0 : step.start;
    const std::size_t stop = is_fused_ && extent_ != Extent::whole ? 0 : step.stop;
    for (std::string& token : tokens_) {
      std::string_view rest = token;
      for (std::size_t count = 0; count < start && rest.starts_with(step.content); ++count)
        rest.remove_prefix(step.content.size());
      for (std::size_t count = 0; count < stop && rest.ends_with(step.content); ++count)
        rest.remove_suffix(step.content.size());
      if (rest.size() < token.size()) token = std::string(rest);
    }
  }

  void operator()(const Replace& step) {
    for (std::string& token : tokens_) token = replaced(step, {token}, rewriter_).text;
  }

  void operator()(const Metaspace& step) {
    for (std::size_t at = 0; at < tokens_.size(); ++at) {
      const bool drops = step.scheme != Metaspace::Scheme::never && (is_fused_ || is_first(at));
      std::string spaced;
      for (std::string_view rest = tokens_[at]; !rest.empty();) {
        const bool is_space = rest.starts_with(step.replacement);
        if (!is_space || !drops) spaced += is_space ? ' ' : rest.front();
        rest.remove_prefix(is_space ? step.replacement.size() : 1);
      }
      tokens_[at] = std::move(spaced);
    }
  }

  std::size_t bytes() const {
    std::size_t sum = 0;
    for (const std::string& token : tokens_) sum += token.size() + 1;
    return sum;
  }

 private:
  bool is_first(std::size_t at) const { return at == 0 && extent_ != Extent::middle; }

  std::vector<std::string>& tokens_;
  Extent extent_;
  bool is_fused_ = false;
  Rewriter rewriter_;
};

}  // namespace

std::string decoded(std::span<const Decoding> steps, std::vector<std::string>& tokens, Extent extent) {
  if (tokens.empty()) return {};
  Decoder decoder(tokens, extent);
  const std::size_t longest = kMostDecodedGrowth * decoder.bytes();
  for (const Decoding& step : steps) {
    std::visit(decoder, step);
    if (decoder.bytes() > longest) throw InputError("the decoder makes tokens many times as long");
  }
  decoder(Fuse());
  return std::move(tokens.front());
}

}  // namespace lockstep::text
