#pragma once

#include <compare>
#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "comm/communicator.hpp"
#include "core/index.hpp"
#include "records/columns.hpp"

namespace lockstep::prepare {

// Something about one row.
struct Remark {
  Index input = 0;
  Index row = 0;
  std::string place;  // as in a.jsonl:12
  std::string text;

  auto operator<=>(const Remark&) const = default;
};

// What the inputs, or some of them, turned out to hold. Its size is bounded, and the order of merging makes
// no difference.
struct Findings {
  static constexpr std::size_t kMostListed = 1000;

  std::map<std::string, Index> files;   // by container
  std::map<std::string, Index> shapes;  // records, by shape
  std::map<std::string, Index> notes;   // records, by what a user should hear of them
  records::ColumnUse columns;
  Remark first_example;  // with its learned spans marked; no text if there is none

  Index bad_records = 0;
  std::vector<Remark> first_bad_records;
  Index empty_documents = 0;
  Index blank_rows = 0;  // of CSV and TSV, where they may be records with empty cells
  Index documents = 0;
  Index tokens = 0;
  Index response_tokens = 0;
  std::map<Index, Index> examples_by_length;

  void merge(const Findings& other);
  // The least length that this share of the examples stays within.
  Index length_at(double share) const;
};

// Collective. Returns all ranks' findings, merged, to rank 0.
Findings reduce(Findings mine, const comm::Communicator& ranks);

}  // namespace lockstep::prepare
