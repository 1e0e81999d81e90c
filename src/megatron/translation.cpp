#include "megatron/translation.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <system_error>

#include "core/error.hpp"
#include "core/file.hpp"
#include "input/text.hpp"
#include "megatron/hjson.hpp"
#include "megatron/rules.hpp"
#include "optim/settings.hpp"
#include "plan/batch_sizes.hpp"

namespace lockstep::megatron {
namespace {

void read_json(Given& given, Draft& draft, Problems& problems) {
  const Item* file = given.find("--deepspeed_config");
  if (file == nullptr) {
    if (given.is_on("--deepspeed") && !given.has_written("--deepspeed_config"))
      problems.add("--deepspeed needs --deepspeed_config FILE; add it");
    return;
  }
  const std::string path = file->path();
  std::string bytes;
  try {
    bytes = read_file(path, kMostJsonBytes + 1);
  } catch (const std::system_error& error) {
    file->refuse(
        fmt::format("cannot be read: {}; give the path of DeepSpeed's JSON", error.code().message()));
  }
  for (const std::string& note : given.add_json(bytes, path, problems)) draft.note("{}", note);
}

// The value for the key that the item's row sets.
std::string value_for_key(const Item& item) {
  const std::string_view words = item.row->treatment.words;
  if (words.find('=') != input::kNone) {
    for (const std::string_view pair : input::split_words(words)) {
      const std::size_t sign = pair.find('=');
      if (input::folded(pair.substr(0, sign)) == input::folded(item.text()))
        return std::string(pair.substr(sign + 1));
    }
    item.refuse(fmt::format("is not supported; use {}", item.row->treatment.text));
  }
  if (!words.empty()) return std::string(words);
  if (item.values.size() == 1) return item.values.front();
  std::string list;
  for (const char letter : fmt::to_string(fmt::join(item.values, "\n")))
    list += letter == '\n' ? " " : letter == ' ' ? "\\ " : std::string(1, letter);
  return list;
}

bool is_harmless(const Item& item) {
  const std::vector<std::string_view> harmless = input::split_words(item.row->treatment.words);
  const bool is_truth = harmless.size() == 1 && (harmless.front() == "true" || harmless.front() == "false");
  if (is_truth) return item.is_on() == (harmless.front() == "true");
  return !item.values.empty() && std::ranges::all_of(item.values, [&](const std::string& value) {
    return std::ranges::count(harmless, input::folded(value), input::folded) > 0;
  });
}

void apply_rows(const Given& given, Draft& draft, Problems& problems) {
  using enum Treatment::Kind;
  std::vector<std::pair<std::string_view, std::vector<std::string>>> idle_names;  // by reason
  for (const Item& item : given.items()) {
    const Treatment& treatment = item.row->treatment;
    if (treatment.kind == refused && !is_harmless(item))
      problems.add(fmt::format("{} is not supported: {}", item.citation, treatment.text));
    if (!treatment.key.empty())
      problems.collect([&] { draft.set(treatment.key, value_for_key(item), item); });
    if (treatment.kind != idle) continue;
    auto group = std::ranges::find(idle_names, treatment.text, [](const auto& each) { return each.first; });
    if (group == idle_names.end()) group = idle_names.insert(group, {treatment.text, {}});
    group->second.push_back(input::excerpt(item.name));
  }
  for (const auto& [reason, names] : idle_names)
    draft.note("{} {} no effect here: {}", fmt::join(names, ", "), names.size() == 1 ? "has" : "have",
               reason);
}

void apply_rule(void (Rules::*rule)(), Rules& rules) {
  try {
    (rules.*rule)();
  } catch (const SettingError& error) {
    const Assignment* blamed = rules.draft.find(error.key());
    rules.problems.add(blamed != nullptr ? fmt::format("{} {}", blamed->citation, error.problem())
                                         : error.what());
  } catch (const InputError& error) {
    rules.problems.add(error.what());
  }
}

}  // namespace

bool Rules::require(std::string_view key, std::string_view flags) {
  if (draft.has(key)) return true;
  if (problems.all().empty() || !given.has_written(flags)) {
    problems.add(fmt::format("{} must be given; `lockstep pretrain_gpt --help` lists the flags",
                             fmt::join(input::split_words(flags), " or ")));
  }
  return false;
}

Translation translate(const std::vector<std::string>& words, int ranks) {
  Problems problems;
  Given given(words, problems);
  Draft draft(given.overrides(), problems);
  const bool has_all = problems.collect([&] { read_json(given, draft, problems); });
  apply_rows(given, draft, problems);
  if (!has_all) problems.throw_if_any();  // the rules would ask for what the JSON may hold
  Rules rules{given, draft, problems, ranks};
  for (const auto rule : {&Rules::translate_directories, &Rules::translate_model, &Rules::translate_experts,
                          &Rules::translate_batch, &Rules::translate_length, &Rules::translate_saving,
                          &Rules::translate_precision, &Rules::translate_optimizer,
                          &Rules::translate_schedule, &Rules::translate_layout, &Rules::translate_messages,
                          &Rules::translate_offload, &Rules::translate_logs, &Rules::translate_data,
                          &Rules::translate_tokenizer, &Rules::refuse_ambiguities})
    apply_rule(rule, rules);
  problems.throw_if_any();
  // The rules have needed a new run's steps, but a resumed one may have had other batches.
  if (const Item* samples = given.find("--train-samples");
      samples != nullptr && !draft.is_overridden("train.steps")) {
    draft.replace("train.steps", "", samples->citation);
    draft.set("train.samples", samples->count(), *samples);
  }

  Translation translation{.notes = draft.notes(),
                          .prefers_gpus = given.text("--distributed-backend", "nccl") == "nccl"};
  for (const auto& [key, value, citation] : draft.assignments()) {
    translation.overrides.push_back(fmt::format("--{}={}", key, value));
    translation.citations.push_back(citation);
  }
  return translation;
}

std::vector<std::string> notes_on_schedule(const Job& job) {
  const optim::Settings& optimizer = job.optimizer;
  std::vector<std::string> notes;
  if (optimizer.lr > 0 && optim::learning_rate(optimizer, {}) == 0)
    notes.emplace_back("the first update has a learning rate of 0, as upstream's: it moves only the moments");
  const optim::Progress end{job.train.steps, plan::BatchSizes(job.train).samples_in(job.train.steps)};
  const bool decay_goes_on = optimizer.decay_samples
                                 ? end.samples + job.train.global_batch <= *optimizer.decay_samples
                                 : end.updates < optimizer.decay_steps;
  if (decay_goes_on && optimizer.schedule != optim::Decay::constant) {
    notes.push_back(fmt::format("the run ends before its schedule, at a learning rate of {:.4g}, not at {}",
                                optim::learning_rate(optimizer, end), optimizer.min_lr));
  }
  return notes;
}

std::string with_flag_names(std::string message) {
  for (const Option& option : options_of(flag_table())) {
    const Treatment& treatment = option.row->treatment;
    if (treatment.key.empty() || !treatment.words.empty()) continue;
    const std::string key = fmt::format(" {}", treatment.key);
    for (std::size_t at = message.find(key); at != input::kNone; at = message.find(key, at + 1)) {
      const auto next = static_cast<unsigned char>(message[at + key.size()]);
      if (std::isalnum(next) == 0 && next != '_') message.replace(at + 1, key.size() - 1, option.name);
    }
  }
  return message;
}

}  // namespace lockstep::megatron
