#include "model/tensor_parts.hpp"

#include <algorithm>

#include "core/quantisation.hpp"
#include "model/family.hpp"
#include "model/layers/tensor_parallel.hpp"

namespace lockstep::model {
namespace {

// Of a quantised matrix, a part must be whole blocks.
bool suits_weights(const Settings& settings, Index width, Index grain) {
  return !settings.frozen_weights || width % kQuantisedBlock != 0 || grain % kQuantisedBlock == 0;
}

bool divides_heads(const Settings& settings, Index heads, Index width, int parts) {
  return heads % parts == 0 && suits_weights(settings, width, width / parts);
}

// A gradient's blocks end where the parts of a row do, so an odd width would make a large matrix's tiny.
bool divides_mlp(const Settings& settings, Index width, int parts) {
  return width >= parts && (width < 512 || width % 32 == 0) &&
         suits_weights(settings, width, grain_of_shares(width, parts));
}

bool divides(const Settings& settings, int parts) {
  const DeltaSettings& delta = settings.delta;
  const Index sparse = settings.sparse_layers();
  return settings.vocabulary >= parts &&
         divides_heads(settings, settings.kv_heads, settings.query_width(), parts) &&
         (!delta.is_used() ||
          divides_heads(settings, delta.key_heads, delta.value_heads * delta.value_size, parts)) &&
         (sparse == settings.layers || divides_mlp(settings, settings.ffn_hidden, parts)) &&
         (sparse == 0 || divides_mlp(settings, settings.experts.hidden, parts));
}

}  // namespace

int tensor_parts(const Settings& settings) {
  int parts = settings.family->data == DataKind::tokens ? 8 : 1;
  while (parts > 1 && !divides(settings, parts)) parts /= 2;
  return parts;
}

}  // namespace lockstep::model
