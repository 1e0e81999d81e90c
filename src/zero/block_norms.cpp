#include "zero/block_norms.hpp"

#include <bit>
#include <cmath>

namespace lockstep::zero {

BlockNorms::BlockNorms(const char* label, const comm::Communicator& ranks, const Sharding& sharding,
                       Tier tier, Placement placement)
    : ranks_(ranks),
      parameters_(sharding.layout().parameters()),
      tier_(tier),
      numbers_(sharding.number_blocks(placement)),
      squares_(label, tier == Tier::device ? 2 * numbers_.count * kFloatBytes : 0),
      my_squares_(2 * numbers_.count),
      squared_norms_(parameters_.count()),
      checksums_(parameters_.count()) {}

std::span<const double> BlockNorms::all_reduce(std::string_view awaited, std::span<ExactSum> totals,
                                               std::span<ops::Survey> surveys, bool has_written) {
  if (tier_ == Tier::device) ops::copy_to_host(squares(), my_squares_.data());
  records_.assign(parameters_.count(), {});
  for (ParameterId id = 0; id < parameters_.count(); ++id) {
    if (!surveys.empty()) records_[id].survey = surveys[id];
    if (!has_written || parameters_[id].is_copy) continue;
    const Range blocks = numbers_.tensors[id].blocks;
    for (Index block = blocks.begin; block < blocks.end; ++block) {
      const auto bits = [&](Index at) -> std::uint64_t {
        return std::bit_cast<std::uint32_t>(my_squares_[at]);
      };
      records_[id].sum += my_squares_[block];
      records_[id].checksum += mix64(bits(block) << 32 | bits(numbers_.count + block));
    }
  }
  for (const ExactSum& total : totals) records_.push_back({total});

  ranks_.all_reduce(std::span(records_), awaited);
  for (ParameterId id = 0; id < parameters_.count(); ++id) {
    const auto& [sum, survey, checksum] = records_[id];
    checksums_[id] = checksum;
    squared_norms_[id] = std::isinf(survey.largest) ? NAN : sum.value();
    if (!surveys.empty()) surveys[id] = survey;
  }
  for (std::size_t index = 0; index < totals.size(); ++index)
    totals[index] = records_[parameters_.count() + index].sum;
  return squared_norms_;
}

}  // namespace lockstep::zero
