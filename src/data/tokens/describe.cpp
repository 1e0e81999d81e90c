
#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <type_traits>
#include <vector>

#include "core/quantity.hpp"
#include "data/tokens/dataset.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::data {
namespace {

std::string name_of(TokenType type) {
  return with_token_type(type, []<class Token>(Token) {
    return fmt::format("{}int{}", std::is_signed_v<Token> ? "" : "u", 8 * sizeof(Token));
  });
}

// Returns the largest id.
Index verify_ids(const Dataset& dataset) {
  constexpr Index kPiece = 65536;
  const auto& manifest = dataset.manifest();
  const Index vocabulary = manifest ? manifest->vocabulary : std::numeric_limits<std::int32_t>::max();
  std::vector<std::int32_t> ids;
  std::int32_t largest = 0;
  std::uint64_t checksum = 0;
  for (Index piece = 0; piece < ceil_div(dataset.tokens(), kPiece); ++piece) {
    const Range positions = piece_of(dataset.tokens(), kPiece, piece);
    ids.resize(positions.size());
    dataset.read(positions.begin, ids, vocabulary);
    largest = std::max(largest, std::ranges::max(ids));
    if (manifest) checksum += dataset.checksum(positions);
  }
  dataset.verify_checksum(checksum);
  return largest;
}

// An example's first token is never a target.
std::string verify_mask(const Dataset& dataset) {
  Index targets = 0;
  Index idle_examples = 0;
  Index longest = 0;
  for (Index example = 0; example < dataset.index().entries(); ++example) {
    const Range tokens = dataset.index().tokens_of(example);
    const Index before = targets;
    for (Index position = tokens.begin; position < tokens.end; ++position)
      targets += dataset.is_predicted(position) && position > tokens.begin ? 1 : 0;
    idle_examples += targets == before ? 1 : 0;
    longest = std::max(longest, tokens.size());
  }
  return fmt::format("{} to predict in {}, the longest of {}{}", counted(targets, "token"),
                     counted(dataset.index().entries(), "example"), counted(longest, "token"),
                     idle_examples > 0 ? fmt::format("; nothing in {} of them", idle_examples) : "");
}

}  // namespace

std::string describe_dataset(const std::string& prefix) {
  const std::string name = prefix_of(prefix);
  const Dataset dataset(name);
  const IndexFile& index = dataset.index();
  const auto& manifest = dataset.manifest();
  index.verify();
  const Index largest = verify_ids(dataset);

  std::string lines = fmt::format("Dataset {}", name);
  const auto add = [&](std::string_view label, const std::string& value) {
    lines += fmt::format("\n  {:<12}{}", label, value);
  };
  add("tokens", fmt::format("{} ({}, {})", dataset.tokens(), name_of(index.type()),
                            format_bytes(dataset.bin().size())));
  add("documents", std::to_string(index.documents()));
  add("entries", std::to_string(index.entries()));
  if (dataset.tokens() > 0) add("largest id", std::to_string(largest));
  if (manifest) add("vocabulary", std::to_string(manifest->vocabulary));
  add("tokenizer", manifest ? text::tokenizer_from_json(manifest->tokenizer)->describe()
                            : "not recorded; set model.vocabulary or data.tokenizer");
  if (dataset.has_pairs()) {
    Index longest = 0;
    for (Index chosen = 0; chosen < index.entries(); chosen += 2)
      longest = std::max(longest, index.length(chosen) + index.length(chosen + 1));
    add("pairs", fmt::format("{}, for train.objective = dpo; the longest needs model.sequence = {}",
                             index.documents(), longest - 2));
  }
  if (dataset.has_mask()) add("loss mask", verify_mask(dataset));
  if (const auto defect = dataset.defect()) add("warning", *defect);
  add("verified",
      fmt::format("the index{}{}", dataset.has_mask() ? ", the mask" : "",
                  manifest || dataset.recorded_content() ? ", every id and the checksums" : " and every id"));
  return lines;
}

}  // namespace lockstep::data
