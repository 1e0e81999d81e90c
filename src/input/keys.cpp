#include "input/keys.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <iterator>
#include <stdexcept>

#include "core/divisors.hpp"
#include "core/error.hpp"
#include "input/sections.hpp"

namespace lockstep::input {

std::string divisors(Index number, Index most) {
  return fmt::format("{}", fmt::join(divisors_up_to(number, most), ", "));
}

Field layer_pattern(model::LayerPattern& target, const Index& layers) {
  const Field list = counts(target, {1, kMostLayers}, 0, 1);
  return {"ones and zeros, which repeat over the layers", [list, &target, &layers](std::string_view text) {
            list.assign(text);
            model::LayerPattern all(std::max<Index>(layers, 1));
            for (Index layer = 0; layer < std::ssize(all); ++layer)
              all[layer] = model::holds_for(target, layer) ? 1 : 0;
            auto period = all.begin() + 1;
            while (!std::equal(period, all.end(), all.begin())) ++period;
            return list.assign(fmt::to_string(fmt::join(all.begin(), period, ",")));
          }};
}

std::vector<Key> declare_keys(Targets& targets) {
  std::vector<Key> keys;
  for (const auto section : {model_keys, transformer_keys, position_keys, expert_keys, delta_keys,
                             convnet_keys, own_keys, lora_keys, data_keys, text_keys, image_keys, train_keys,
                             balance_keys, phase_keys, optimizer_keys, layout_keys, run_keys})
    std::ranges::move(section(targets), std::back_inserter(keys));
  for (Key& key : keys) {
    if (key.section() != "model" || key.name == "model.family" || !key.absent.value) continue;
    key.absent.of_family = [&model = targets.job.model, name = key.name] {
      const auto own = model.family->defaults.find(name);
      return own == model.family->defaults.end() ? "" : own->second;
    };
  }
  for (const model::Family& family : model::all_families()) {
    for (const auto& given : family.defaults) {
      if (std::ranges::any_of(
              keys, [&](const Key& key) { return key.name == given.first && key.absent.of_family; }))
        continue;
      throw std::logic_error(
          fmt::format("the family {} has a default for {}, which is no [model] key with a default",
                      family.name, given.first));
    }
  }
  return keys;
}

void check_combination(const Job& job) {
  job.model.family->data == model::DataKind::images ? check_convnet(job) : check_transformer(job);
  if (job.model.frozen_weights && !job.starts_from_weights())
    throw SettingError("model.frozen_weights", "needs weights to quantise; give model.from, or remove it");
  check_data(job);
  check_train(job);
  check_phases(job);
  check_optimizer(job);
  check_zero(job);
  check_parallel(job);
}

}  // namespace lockstep::input
