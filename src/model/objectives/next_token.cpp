// The cross-entropy of each next token. Ranks that share the vocabulary exchange three numbers for each
// token and part, and no logits.
#include "model/objective.hpp"

namespace lockstep::model::objectives {
namespace {

Objective::FieldSizes text_fields(const Settings& settings) {
  using enum Field;
  Objective::FieldSizes sizes{};
  for (const Field field :
       {inputs, targets, positions, first_visible, visible_until, token_of_target, target_of_token})
    sizes[static_cast<int>(field)] = settings.sequence;
  if (settings.rotates_by_length()) sizes[static_cast<int>(lengths)] = settings.sequence;
  return sizes;
}

Index summary_bytes(Index tokens, int parts) { return parts * tokens * Index{sizeof(ops::LogitSummary)}; }

void cross_entropy(const Pass& pass, const Logits& logits) {
  const ops::TokenIds targets = pass.batch[Field::targets].slice(logits.targets);
  const TensorParallel& parallel = logits.parallel;
  if (parallel.size() == 1 && logits.cap == 0 && logits.z_loss == 0)
    return pass.kernels.cross_entropy(logits.values, logits.parts, targets, pass.batch.loss_gradient,
                                      logits.losses);

  constexpr Index kFloats = sizeof(ops::LogitSummary) / sizeof(float);
  const Index count = targets.size;
  const Matrix<ops::LogitSummary> all{vector_of<ops::LogitSummary>(logits.scratch).data, parallel.parts(),
                                      count, count};
  const Index own = logits.parts.count;
  const auto part = [&](Index number) {
    const Range cols = ops::part_of_sum(logits.values.cols, own, number, logits.parts.grain);
    return ops::LogitPart{
        logits.values.slice_cols(cols), logits.first_class + cols.begin, targets, logits.cap, logits.z_loss,
        parallel.rank() * own + number};
  };
  for (Index number = 0; number < own; ++number)
    pass.kernels.summarise_logits(part(number), {all.row(part(number).number), count});
  parallel.gather_rows(pass, dense_tensor(logits.scratch.data, Precision::fp32, all.rows, count * kFloats));
  for (Index number = 0; number < own; ++number)
    pass.kernels.finish_cross_entropy(part(number), all, pass.batch.loss_gradient, logits.losses);
}

}  // namespace

const Objective& next_token() {
  static const Objective kNextToken{"token", {"loss"}, text_fields, summary_bytes, cross_entropy};
  return kNextToken;
}

}  // namespace lockstep::model::objectives
