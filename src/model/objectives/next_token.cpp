// The cross-entropy of each next token. Ranks that share the vocabulary exchange three numbers for each
// token, and no logits.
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

Index summary_bytes(Index tokens, int ranks) { return ranks * tokens * Index{sizeof(ops::LogitSummary)}; }

void cross_entropy(const Pass& pass, const Logits& logits) {
  const ops::TokenIds targets = pass.batch[Field::targets].slice(logits.targets);
  const TensorParallel& parallel = logits.parallel;
  if (parallel.size() == 1 && logits.cap == 0 && logits.z_loss == 0)
    return pass.kernels.cross_entropy(logits.values, targets, pass.batch.loss_gradient, logits.losses);

  constexpr Index kFloats = sizeof(ops::LogitSummary) / sizeof(float);
  const Index count = targets.size;
  const ops::LogitPart part{logits.values, logits.first_class, targets, logits.cap, logits.z_loss};
  const Matrix<ops::LogitSummary> all{vector_of<ops::LogitSummary>(logits.scratch).data, parallel.size(),
                                      count, count};
  pass.kernels.summarise_logits(part, {all.row(parallel.rank()), count});
  parallel.gather_rows(pass, dense_tensor(logits.scratch.data, Precision::fp32, all.rows, count * kFloats));
  pass.kernels.finish_cross_entropy(part, all, pass.batch.loss_gradient, logits.losses);
}

}  // namespace

const Objective& next_token() {
  static const Objective kNextToken{"token", {"loss"}, text_fields, summary_bytes, cross_entropy};
  return kNextToken;
}

}  // namespace lockstep::model::objectives
