#include "interchange/adapters.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/error.hpp"
#include "model/family.hpp"

namespace lockstep::interchange {
namespace {

std::vector<float> read_floats(const store::StoredMatrix& matrix, Range rows, Range cols) {
  std::vector<float> values(rows.size() * cols.size());
  store::read_block(
      matrix, rows.begin, cols.begin,
      dense_tensor(reinterpret_cast<std::byte*>(values.data()), Precision::fp32, rows.size(), cols.size()));
  return values;
}

}  // namespace

const StoredAdapters::Delta* StoredAdapters::find(const std::string& parameter, Range rows) const {
  const auto found = deltas.find(parameter);
  if (found == deltas.end()) return nullptr;
  const auto delta = std::ranges::find_if(found->second, [&](const Delta& each) {
    return each.rows.begin <= rows.begin && rows.begin < each.rows.end;
  });
  return delta == found->second.end() ? nullptr : &*delta;
}

void StoredAdapters::add_to(const std::string& parameter, Index first_row, Index first_col,
                            Matrix<float> block) const {
  std::vector<float> sums(block.cols);
  for (const Delta& delta : deltas.at(parameter)) {
    const Range rows{std::max(delta.rows.begin, first_row), std::min(delta.rows.end, first_row + block.rows)};
    if (rows.empty()) continue;
    const Index rank = settings.rank;
    const std::vector<float> a = read_floats(delta.a, {0, rank}, {first_col, first_col + block.cols});
    const std::vector<float> b =
        read_floats(delta.b, {rows.begin - delta.rows.begin, rows.end - delta.rows.begin}, {0, rank});
    for (Index row = 0; row < rows.size(); ++row) {
      std::ranges::fill(sums, 0);
      for (Index k = 0; k < rank; ++k)
        std::transform(sums.begin(), sums.end(), &a[k * block.cols], sums.begin(),
                       [factor = b[row * rank + k]](float sum, float term) { return sum + factor * term; });
      float* const weights = block.row(rows.begin - first_row + row);
      std::transform(sums.begin(), sums.end(), weights, weights,
                     [scale = settings.scale()](float sum, float weight) { return weight + scale * sum; });
    }
  }
}

StoredAdapters separate_adapters(const model::Settings& run, const std::string& base,
                                 StoredWeights& weights) {
  StoredAdapters adapters{.settings = run.lora, .base = base};
  const model::Model model = model::make_model(run);
  const auto rows_of = [&](model::ParameterId id, Index first, Index count) {
    return weights.at(model.parameters[id].name).front().slice_rows({first, first + count});
  };
  for (const model::AdaptedRows& module : model.adapters) {
    adapters.deltas[model.parameters[module.matrix].name].push_back(
        {module.rows, rows_of(module.a, module.a_row, run.lora.rank),
         rows_of(module.b, module.b_row, module.rows.size())});
  }
  for (const model::Parameter& parameter : model.parameters) {
    if (model::is_adapter(parameter)) weights.erase(parameter.name);
  }
  return adapters;
}

void join_adapters(const StoredAdapters& adapters, const model::Settings& run, StoredWeights& weights) {
  const model::LoraSettings& saved = adapters.settings;
  const model::Model model = model::make_model(run);
  bool is_same = saved.rank == run.lora.rank && saved.scale() == run.lora.scale();
  std::size_t used = 0;
  for (const model::AdaptedRows& module : model.adapters) {
    const std::string& matrix = model.parameters[module.matrix].name;
    std::vector<store::StoredMatrix>& a = weights[model.parameters[module.a].name];
    for (Range rest = module.rows; is_same && !rest.empty(); ++used) {
      const StoredAdapters::Delta* const delta = adapters.find(matrix, rest);
      is_same = delta != nullptr;
      if (!is_same) break;
      if (std::ssize(a) * saved.rank == module.a_row) a.push_back(delta->a);
      weights[model.parameters[module.b].name].push_back(delta->b);
      rest.begin = delta->rows.end;
    }
  }
  for (const auto& each : adapters.deltas) used -= each.second.size();
  if (is_same && used == 0) return;
  throw SettingError("model.from", fmt::format("has other adapters than the run's; to go on training them, "
                                               "set lora.rank = {}, lora.alpha = {} and lora.targets = {}. "
                                               "For new ones, merge those with `lockstep export` first",
                                               saved.rank, saved.alpha, fmt::join(saved.targets, ",")));
}

}  // namespace lockstep::interchange
