#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/index.hpp"

namespace lockstep::infer {

// Some samples of one prompt. Row r of the output is sample r % samples of prompt r / samples.
struct Task {
  Range rows;
  std::string record;
};

// Rank 0's side of a job: hands the rows out to the teams as they ask, and puts the results back in order.
class WorkQueue {
 public:
  struct Sizes {
    Range rows;     // that are left to do
    Index samples;  // for each prompt
    Index teams;
    Index batch;  // of a team
  };

  // `read` gives the next prompt's record, and `write` gets the next row.
  WorkQueue(const Sizes& sizes, std::function<std::string()> read,
            std::function<void(std::string_view)> write)
      : sizes_(sizes), read_(std::move(read)), write_(std::move(write)) {}

  // For a team that holds `unfinished` rows, and has finished `recent` ones since it last asked.
  std::vector<Task> take(Index unfinished, Index recent);
  void finish(Index row, std::string line);

  // Rows, counted from the output's first.
  Index finished() const { return written_ + std::ssize(waiting_); }
  bool is_done() const { return written_ == sizes_.rows.end; }

 private:
  Sizes sizes_;
  std::function<std::string()> read_;
  std::function<void(std::string_view)> write_;
  std::string record_;
  Index taken_ = sizes_.rows.begin;
  Index written_ = sizes_.rows.begin;
  std::map<Index, std::string> waiting_;  // for the rows before them
  Index waiting_bytes_ = 0;
};

}  // namespace lockstep::infer
