#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "model/layers/basic.hpp"
#include "ops/routing.hpp"

namespace lockstep::model {

// Which rows of the sorted operands each expert has. It lies on the host, and lists no expert without any.
struct ExpertRows {
  struct Group {
    Index expert;
    Range rows;
  };

  std::array<Group, ops::kMostExperts> groups;
  Index count = 0;
  Index first = 0;  // row

  Range all() const { return {first, count == 0 ? first : groups[count - 1].rows.end}; }
  void add(Index expert, Index rows) {
    const Index end = all().end;
    if (rows > 0) groups[count++] = {expert, {end, end + rows}};
  }
};

// One linear layer of each expert. Their passes are Linear's, each on its own rows and all in one grouped
// product.
class GroupedLinear {
 public:
  void add(const Linear& linear) { linears_.push_back(linear); }
  bool empty() const { return linears_.empty(); }

  void forward(const Pass& pass, const ExpertRows& rows, ConstTensor x, Tensor y,
               const ops::Epilogue& epilogue = {}) const;
  // As Linear's, for one or two of these.
  struct Reader {
    const GroupedLinear* layers;
    ConstTensor d_y;
  };
  static void backward_input(const Pass& pass, const ExpertRows& rows, std::span<const Reader> readers,
                             Tensor d_x, const ops::Epilogue& epilogue = {});
  void backward_weights(const Pass& pass, const ExpertRows& rows, ConstTensor x, ConstTensor d_y) const;

 private:
  // Adapters take turns in one scratch memory, so their experts go one by one.
  bool has_adapters() const { return std::ranges::any_of(linears_, &Linear::has_adapter); }

  std::vector<Linear> linears_;
};

}  // namespace lockstep::model
