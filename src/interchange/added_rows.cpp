#include "interchange/added_rows.hpp"

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "interchange/tensor_names.hpp"

namespace lockstep::interchange {
namespace {

// A rank that needs it adds all the rows itself, in their order, so that no bit depends on the layout.
std::vector<float> mean_row(const SavedModel& source, const std::string& name, Index cols) {
  constexpr Index kBandRows = 256;
  const Index rows = source.settings().vocabulary;
  std::vector<float> band(kBandRows * cols);
  std::vector<double> sums(cols);
  for (Index first = 0; first < rows; first += kBandRows) {
    const Index count = std::min(kBandRows, rows - first);
    source.read_block(name, first, 0,
                      dense_tensor(reinterpret_cast<std::byte*>(band.data()), Precision::fp32, count, cols));
    for (Index row = 0; row < count; ++row) {
      for (Index col = 0; col < cols; ++col) sums[col] += band[row * cols + col];
    }
  }
  std::vector<float> mean(cols);
  std::ranges::transform(sums, mean.begin(), [&](double sum) { return static_cast<float>(sum / rows); });
  return mean;
}

}  // namespace

bool has_row_for_each_id(const model::Parameter& parameter) {
  return parameter.name == kTokenTable || parameter.name == "output.weight";
}

zero::ReadWeights with_added_rows(const SavedModel& source) {
  return [&source, means = std::map<std::string, std::vector<float>>()](
             const model::Parameter& parameter, Range elements, Precision precision, std::byte* to) mutable {
    if (!has_row_for_each_id(parameter)) return source.read_held(parameter, elements, precision, to);
    const Index rows = source.settings().vocabulary;
    const Index cols = parameter.shape.back();
    parameter.held.for_each_run(elements, [&](Range run, Index first) {
      std::byte* const place = to + (run.begin - elements.begin) * bytes_per_element(precision);
      const Index stored = std::clamp<Index>(rows * cols - first, 0, run.size());
      source.read(parameter.name, {first, first + stored}, precision, place);
      if (stored == run.size()) return;
      std::vector<float>& mean = means[parameter.name];
      if (mean.empty()) mean = mean_row(source, parameter.name, cols);
      with_storage_type(precision, [&]<class Element>(Element /*zero*/) {
        for (Index at = stored; at < run.size(); ++at)
          reinterpret_cast<Element*>(place)[at] = static_cast<Element>(mean[(first + at) % cols]);
      });
    });
  };
}

}  // namespace lockstep::interchange
