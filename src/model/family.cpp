#include "model/family.hpp"

#include <fmt/core.h>

#include "core/error.hpp"

namespace lockstep::model {

Model make_model(const Settings& settings, const Layout& layout) {
  if (layout.tensor_ranks.ranks() > 1) {
    const auto [key, most] = make_model(settings, {.only_decodes = layout.only_decodes}).tensor_limit;
    if (layout.tensor_ranks.ranks() > most) {
      throw SettingError(
          "parallel.tensor",
          fmt::format("is more than {0} = {1}, and each rank needs at least one of those; use at "
                      "most {1}, and parallel.pipeline or zero.stage = 3 to save more memory",
                      key, most));
    }
  }
  Model model;
  const BatchShape batch{layout.micro_batch, settings.sequence, layout.precision};
  Builder builder{
      model, settings, layout, batch, {layout.tensor_ranks, layout.only_decodes, batch, settings.hidden}};
  settings.family->build(builder);
  for (const auto& unit : model.units) model.flops_per_token += unit->flops_per_token();
  if (!builder.parallel.is_first()) model.parameters.mark_copies(Axis::tensor);
  return model;
}

}  // namespace lockstep::model
