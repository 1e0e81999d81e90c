#include "prepare/findings.hpp"

#include <algorithm>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <span>

namespace lockstep::prepare {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Remark, input, row, place, text)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Findings, files, shapes, notes, columns, first_example, bad_records,
                                   first_bad_records, empty_documents, blank_rows, documents, tokens,
                                   response_tokens, examples_by_length)

void Findings::merge(const Findings& other) {
  const auto add = [](auto& counts, const auto& more) {
    for (const auto& [key, count] : more) counts[key] += count;
  };
  add(files, other.files);
  add(shapes, other.shapes);
  add(notes, other.notes);
  add(examples_by_length, other.examples_by_length);
  for (const auto& [column, is_used] : other.columns) {
    if (is_used || columns.size() < kMostListed) columns[column] |= is_used;
  }
  if (!other.first_example.text.empty() &&
      (first_example.text.empty() || other.first_example < first_example))
    first_example = other.first_example;

  const auto middle = first_bad_records.insert(first_bad_records.end(), other.first_bad_records.begin(),
                                               other.first_bad_records.end());
  std::inplace_merge(first_bad_records.begin(), middle, first_bad_records.end());
  first_bad_records.resize(std::min(first_bad_records.size(), kMostListed));
  bad_records += other.bad_records;
  empty_documents += other.empty_documents;
  blank_rows += other.blank_rows;
  documents += other.documents;
  tokens += other.tokens;
  response_tokens += other.response_tokens;
}

Index Findings::length_at(double share) const {
  Index within = 0;
  for (const auto& [length, examples] : examples_by_length) {
    within += examples;
    if (static_cast<double>(within) >= share * static_cast<double>(documents)) return length;
  }
  return 0;
}

// Along a binomial tree.
Findings reduce(Findings mine, const comm::Communicator& ranks) {
  constexpr int kFindingsTag = 1;
  for (int distance = 1; distance < ranks.size(); distance *= 2) {
    comm::Pending pending;
    std::vector<std::uint8_t> bytes;
    std::size_t size = 0;
    if (ranks.rank() % (2 * distance) != 0) {
      bytes = nlohmann::json::to_cbor(mine);
      size = bytes.size();
      ranks.send(std::as_bytes(std::span(&size, 1)), ranks.rank() - distance, kFindingsTag, pending);
      ranks.send(std::as_bytes(std::span(bytes)), ranks.rank() - distance, kFindingsTag, pending);
      pending.wait("rank 0 to take the counts");
      break;
    }
    if (ranks.rank() + distance >= ranks.size()) continue;
    ranks.receive(std::as_writable_bytes(std::span(&size, 1)), ranks.rank() + distance, kFindingsTag,
                  pending);
    pending.wait("the others' counts");
    bytes.resize(size);
    ranks.receive(std::as_writable_bytes(std::span(bytes)), ranks.rank() + distance, kFindingsTag, pending);
    pending.wait("the others' counts");
    mine.merge(nlohmann::json::from_cbor(bytes).get<Findings>());
  }
  return mine;
}

}  // namespace lockstep::prepare
