// Direct preference optimization (Rafailov et al., 2023), as TRL computes it. A reply's log-probability is
// minus the sum of its tokens' cross-entropies, so the gradient is theirs, with one weight for each reply.
#include <numbers>

#include "model/objective.hpp"

namespace lockstep::model::objectives {
namespace {

// A reply takes at least one position.
Objective::FieldSizes pair_fields(const Settings& settings) {
  Objective::FieldSizes sizes = next_token().fields(settings);
  sizes[static_cast<int>(Field::pairs)] = settings.sequence / 2;
  sizes[static_cast<int>(Field::reply_ends)] = sizes[static_cast<int>(Field::reference)] = settings.sequence;
  return sizes;
}

}  // namespace

Objective dpo(float beta) {
  Objective objective = next_token();
  objective.metrics = {"loss", "margin", "accuracy", "chosen_logp", "rejected_logp"};
  objective.fields = pair_fields;
  objective.weigh = [beta](const Pass& pass, Vector<const float> losses, Vector<float> weights) {
    const ops::TokenIds reference = pass.batch[Field::reference];
    pass.kernels.compare_replies({pass.batch[Field::reply_ends],
                                  {reinterpret_cast<const float*>(reference.data), reference.size},
                                  beta,
                                  losses,
                                  weights,
                                  pass.batch.metrics});
  };
  objective.allows_dropout = false;  // the reference has none
  objective.logs_each_step = true;
  objective.harmless_loss = std::numbers::ln2;  // the reference's own
  return objective;
}

}  // namespace lockstep::model::objectives
