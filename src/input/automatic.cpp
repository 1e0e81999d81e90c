#include "input/automatic.hpp"

#include <fmt/core.h>

#include <utility>

#include "input/text.hpp"
#include "input/values.hpp"
#include "model/tensor_parts.hpp"

namespace lockstep::input {
namespace {

constexpr std::string_view kAuto = "auto";

}  // namespace

bool is_auto(std::string_view value) {
  const std::string word = folded(trim(value));
  return word == kAuto || (word.starts_with("auto(") && word.ends_with(')'));
}

bool leaves_choice(std::string_view key, std::string_view value) {
  return (key.starts_with("parallel.") || key == "zero.stage" || key == "train.recompute") && is_auto(value);
}

Field or_auto(const Field& field, std::function<std::string_view()> plainest) {
  return {field.accepts + ", or auto",
          [assign = field.assign, plainest = std::move(plainest)](std::string_view text) -> std::string {
            if (!is_auto(text)) {
              try {
                return assign(text);
              } catch (const BadValue& problem) {
                throw BadValue(fmt::format("{}, or auto", problem.what()));
              }
            }
            const std::string_view chosen = trim(text).substr(kAuto.size());
            if (!chosen.empty()) return fmt::format("auto({})", assign(chosen.substr(1, chosen.size() - 2)));
            assign(plainest());
            return std::string(kAuto);
          }};
}

Field or_auto(const Field& field, std::string_view plainest) {
  return or_auto(field, [plainest] { return plainest; });
}

Field never_auto(Field field, std::string_view reason) {
  field.assign = [assign = field.assign, accepts = field.accepts, reason](std::string_view text) {
    if (is_auto(text)) throw BadValue(fmt::format("cannot be chosen, since {}; use {}", reason, accepts));
    return assign(text);
  };
  return field;
}

bool changes_rounding(std::string_view key, const Job& job, const Parallel& other, ops::Target target) {
  const bool on_cpus = target == ops::Target::cpu;
  if (key == "parallel.pipeline")
    return !on_cpus && job.model.tied && (job.parallel.pipeline > 1) != (other.pipeline > 1);
  if (key != "parallel.tensor" || job.parallel.tensor == other.tensor) return false;
  const int parts = on_cpus ? model::tensor_parts(job.model) : 1;
  return parts % job.parallel.tensor != 0 || parts % other.tensor != 0;
}

}  // namespace lockstep::input
