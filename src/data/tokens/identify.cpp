#include "data/tokens/identify.hpp"

#include <fmt/core.h>

#include <filesystem>
#include <numeric>
#include <optional>
#include <vector>

#include "core/error.hpp"
#include "core/file.hpp"
#include "core/quantity.hpp"
#include "data/tokens/dataset.hpp"

namespace lockstep::data {
namespace {

constexpr std::string_view kAwaitedScan = "the others to read the data";

// Collective: the sum of term(piece) over the pieces of [0, count).
template <class Term>
std::uint64_t sum_in_pieces(const comm::Communicator& ranks, Index count, Term term) {
  constexpr Index kPiece = Index{1} << 22;
  const Range mine = share_of(ceil_div(count, kPiece), ranks.size(), ranks.rank());
  std::uint64_t sum = 0;
#pragma omp parallel for reduction(+ : sum) if (mine.size() > 1)
  for (Index piece = mine.begin; piece < mine.end; ++piece) sum += term(piece_of(count, kPiece, piece));
  const std::vector<std::uint64_t> sums = ranks.all_gather(sum, kAwaitedScan);
  return std::accumulate(sums.begin(), sums.end(), std::uint64_t{0});
}

std::string checksum_of_lengths(const comm::Communicator& ranks, const IndexFile& index) {
  return fmt::format("{:016x}", sum_in_pieces(ranks, index.entries(), [&](Range entries) {
                       std::uint64_t sum = 0;
                       for (Index entry = entries.begin; entry < entries.end; ++entry)
                         sum += checksum_term(entry, index.length(entry));
                       return sum;
                     }));
}

void announce_scan(const Part& part, const Log& log) {
  constexpr Index kNoticeableBytes = Index{1} << 30;
  if (part.dataset->bin().size() < kNoticeableBytes) return;
  log.line(
      "Reading the {0} of {1} once, to recognise them later; after `lockstep inspect {1} --write-sums`, no "
      "run has to",
      format_bytes(part.dataset->bin().size()), part.prefix);
}

}  // namespace

Content scan_content(const comm::Communicator& ranks, const Dataset& dataset) {
  const Index tokens = dataset.tokens();
  const Content content{
      .tokens = tokens,
      .ids = sum_in_pieces(ranks, tokens, [&](Range positions) { return dataset.checksum(positions); }),
      .mask =
          sum_in_pieces(ranks, tokens, [&](Range positions) { return dataset.mask_checksum(positions); })};
  dataset.verify_checksum(content.ids);
  return content;
}

void write_checksums(const comm::Communicator& ranks, const std::string& prefix) {
  const std::string path = prefix + ".sums";
  std::optional<Dataset> opened;
  ranks.agree(kAwaitedScan, [&] {
    opened.emplace(prefix);
    if (std::filesystem::exists(path) && !ChecksumsFile::is_at(path))
      throw InputError(fmt::format("{} exists, and is not Lockstep's; rename it", path));
  });
  const Dataset& dataset = opened.value();
  const ChecksumsHeader header{.content = scan_content(ranks, dataset),
                               .bin_bytes = dataset.tokens() * bytes_per_token(dataset.index().type()),
                               .mask_bytes = dataset.has_mask() ? dataset.tokens() : 0};
  ranks.on_root(kAwaitedScan, [&] {
    std::string bytes(reinterpret_cast<const char*>(&header), sizeof(header));
    const auto add_blocks = [&](std::string_view file) {
      BlockChecksums blocks;
      for (const std::vector<std::uint32_t>& sums :
           {blocks.add(std::as_bytes(std::span(file))), blocks.finish()})
        bytes.append(reinterpret_cast<const char*>(sums.data()), 4 * sums.size());
    };
    add_blocks(dataset.bin().bytes().substr(0, header.bin_bytes));
    if (const auto& mask = dataset.mask()) add_blocks(mask->bytes());
    replace_file(path, bytes);
  });
}

Position first_position(const comm::Communicator& ranks, const Corpus& corpus,
                        std::span<const Counts> training, Index sequence, Index seed,
                        const std::map<std::string, std::string>& scanned, const Log& log) {
  Position position{.seed = seed};
  const auto content_of = [&](const Part& part) {
    const std::optional<Content> recorded = part.dataset->recorded_content();
    if (!ranks.any(!recorded, kAwaitedScan)) return recorded.value_or(Content{}).text();
    const std::string stamp = ranks.broadcast(part.dataset->stamp(), 0, kAwaitedScan);
    std::string& content = position.scanned[stamp];
    if (scanned.contains(stamp)) content = scanned.at(stamp);
    if (content.empty()) {
      announce_scan(part, log);
      content = scan_content(ranks, *part.dataset).text();
    }
    return content;
  };
  const auto blend_of = [&](Split split) {
    std::vector<DatasetPosition> blend = unread_blend(corpus, split);
    for (std::size_t at = 0; at < blend.size(); ++at) {
      const Part& part = corpus.parts(split)[at];
      blend[at].identity.content = content_of(part);
      if (corpus.cuts_entries(part))
        blend[at].identity.index = checksum_of_lengths(ranks, part.dataset->index());
    }
    return blend;
  };

  position.blend = blend_of(Split::train);
  for (std::size_t at = 0; at < position.blend.size(); ++at) {
    const Part& part = corpus.parts(Split::train)[at];
    position.blend[at].epoch = training[at].samples;
    position.blend[at].cut = fmt::format(
        "{} {}-{}{}", corpus.order() == Order::megatron ? "megatron" : "stream", part.tokens.begin,
        part.tokens.end, part.dataset->has_mask() && corpus.cuts_long_examples() ? " cut" : "");
    position.blend[at].sequence = sequence;
  }
  if (corpus.key(Split::validation) != corpus.key(Split::train))
    position.validation = fingerprint_of(blend_of(Split::validation));
  if (!corpus.is_divided()) position.test = fingerprint_of(blend_of(Split::test));
  if (corpus.documents().any()) position.end_of_document = corpus.documents().end_id.value_or(-1);
  return position;
}

}  // namespace lockstep::data
