// The cross-entropy of an image's label, and whether that label is the likeliest.
#include "model/objective.hpp"

namespace lockstep::model::objectives {
namespace {

Objective::FieldSizes image_fields(const Settings& settings) {
  return {0, 1, 0, 0, settings.convnet.image.size()};
}

void classify(const Pass& pass, const Logits& logits) {
  const MicroBatch& batch = pass.batch;
  pass.kernels.mark_hits(logits.values, batch[Field::targets], batch.metric(1));
  pass.kernels.cross_entropy(logits.values, logits.parts, batch[Field::targets], batch.loss_gradient,
                             logits.losses);
}

}  // namespace

const Objective& classification() {
  static const Objective kClassification{
      "sample", {"loss", "accuracy"}, image_fields, [](Index, int) { return Index{0}; }, classify};
  return kClassification;
}

}  // namespace lockstep::model::objectives
