#include <fmt/ranges.h>

#include <algorithm>

#include "input/sections.hpp"
#include "input/text.hpp"
#include "input/values.hpp"

namespace lockstep::input {
namespace {

// Their order means nothing, so it does not count as a change. A list may be pasted from Python.
Field module_names(std::vector<std::string>& target) {
  return {"names, separated by commas", [&target](std::string_view text) {
            const Words names = split_words(text, ",[]\"'");
            if (names.empty()) throw BadValue("names nothing; use all, or names such as q,v");
            target.assign(names.begin(), names.end());
            std::ranges::sort(target);
            return fmt::to_string(fmt::join(target, ","));
          }};
}

}  // namespace

std::vector<Key> lora_keys(Targets& targets) {
  using enum OnResume;
  model::LoraSettings& lora = targets.job.model.lora;
  const Scope adapted{"runs with LoRA", [&] { return lora.rank > 0; }, "lora.rank"};

  // clang-format off
  return {
    {"lora.rank", count(lora.rank, 0, 1024), is("0"), fixed,
     "Freezes the model, and trains adapters of this rank beside its blocks' matrices; 0: none."},
    {"lora.alpha", real(lora.alpha, 1e-6, 1e6), follows("lora.rank", [&] { return lora.rank; }), guarded,
     "An adapter's output is multiplied by this over lora.rank.", {}, adapted},
    {"lora.targets", module_names(lora.targets), is("all"), fixed,
     "The matrices that get one, by the ends of their names here or in transformers: q,v or q_proj,v_proj.",
     {}, adapted},
    {"lora.dropout", real(lora.dropout, 0, 0.999), is("0"), guarded,
     "Dropout rate on an adapter's input.", {}, adapted},
  };
  // clang-format on
}

}  // namespace lockstep::input
