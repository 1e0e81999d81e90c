#include "engine/expert_loads.hpp"

#include <algorithm>
#include <cmath>

namespace lockstep::engine {
namespace {

// Losses are added as integers, in these steps for each token.
constexpr double kLossGrid = 0x1p16;

// One that is not finite belongs to a step that is skipped.
std::uint64_t on_grid(double loss) { return loss >= 0 && loss < 0x1p32 ? std::llround(loss * kLossGrid) : 0; }

}  // namespace

ExpertLoads::ExpertLoads(const comm::Axes& axes, const model::Settings& model, Index rounds)
    : axes_(axes),
      load_{model.experts.count},
      rows_(model.experts.count > 0 ? model.layers : 0),
      records_("engine::expert_loads", rounds * plan::load_bytes(model)),
      on_host_(rounds * rows_ * load_.size()),
      sums_(model.sparse_layers() * (load_.experts + 3)) {
  for (Index layer = 0; layer < rows_; ++layer) {
    if (model.has_experts_in(layer))
      layers_.push_back({.layer = layer, .counts = std::vector<Index>(load_.experts)});
  }
}

Matrix<float> ExpertLoads::of_round(Index round) const {
  if (rows_ == 0) return {};
  return {vector_of<float>(records_.memory()).data + round * rows_ * load_.size(), rows_, load_.size(),
          load_.size()};
}

// The rows of other stages' layers stay zeros.
const std::vector<LayerLoad>& ExpertLoads::add_up(Index rounds) {
  if (layers_.empty()) return layers_;
  const Index experts = load_.experts;
  const Matrix<std::uint64_t> sums{sums_.data(), std::ssize(layers_), experts + 3, experts + 3};
  std::ranges::fill(sums_, 0);
  ops::copy_to_host(vector_of<float>(records_.memory()), on_host_.data());
  for (Index round = 0; round < rounds && axes_.tensor().is_root(); ++round) {
    for (Index row = 0; row < sums.rows; ++row) {
      const float* const record = &on_host_[(round * rows_ + layers_[row].layer) * load_.size()];
      const double tokens = record[load_.tokens()];
      double balance = 0;
      for (Index e = 0; e < experts && tokens > 0; ++e) {
        sums(row, e) += std::llround(record[ops::Load::count(e)]);
        balance += static_cast<double>(experts) * record[ops::Load::count(e)] * record[load_.probability(e)] /
                   tokens;
      }
      sums(row, experts) += on_grid(balance);
      sums(row, experts + 1) += on_grid(record[load_.z_loss()]);
      sums(row, experts + 2) += std::llround(tokens);
    }
  }
  axes_.all().add_up(sums_, "the experts' loads");
  for (Index row = 0; row < sums.rows; ++row) {
    const double steps = kLossGrid * std::max(static_cast<double>(sums(row, experts + 2)), 1.0);
    layers_[row].balance_loss = static_cast<double>(sums(row, experts)) / steps;
    layers_[row].z_loss = static_cast<double>(sums(row, experts + 1)) / steps;
    std::copy_n(sums.row(row), experts, layers_[row].counts.begin());
  }
  return layers_;
}

}  // namespace lockstep::engine
