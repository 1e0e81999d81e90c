#include "interchange/average.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "interchange/config.hpp"
#include "store/run_files.hpp"

namespace lockstep::interchange {
namespace {

constexpr std::string_view kAwaitedAverage = "the models to be compared";

std::optional<std::string> find_difference(const SavedModel& one, const SavedModel& other) {
  if (auto key = find_differing_key(one.shape, other.shape)) return key;
  if (!std::ranges::equal(std::views::keys(one.weights), std::views::keys(other.weights)))
    return "their tensors";
  if (!one.tokenizer || !other.tokenizer) return std::nullopt;
  if (text::find_mismatch(*one.tokenizer, *other.tokenizer)) return "their tokenizers";
  return std::nullopt;
}

}  // namespace

SavedModel open_average(const comm::Communicator& ranks, std::span<const std::filesystem::path> paths) {
  SavedModel mean = open_model(ranks, paths.back());
  for (const std::filesystem::path& path : paths.first(paths.size() - 1)) {
    const SavedModel& other = mean.averaged_with.emplace_back(open_model(ranks, path));
    ranks.agree(kAwaitedAverage, [&] {
      if (const auto difference = find_difference(other, mean)) {
        throw InputError(fmt::format("{} and {} differ in {}; average only versions of one model",
                                     other.path.string(), mean.path.string(), *difference));
      }
    });
  }
  return mean;
}

std::vector<std::filesystem::path> last_checkpoints(const comm::Communicator& ranks,
                                                    const std::filesystem::path& run, Index count) {
  ranks.agree(kAwaitedAverage, [&] {
    if (!store::is_run(run))
      throw InputError(fmt::format("--last needs a run directory, and {} is none", run.string()));
  });
  const std::vector<Index> steps = store::checkpoint_steps(ranks, run);
  if (std::ssize(steps) < count) {
    throw InputError(fmt::format(
        "--last {} is more than the {} in {}; ask for fewer, or keep more with run.keep or run.keep_every",
        count, counted(std::ssize(steps), "checkpoint"), run.string()));
  }
  std::vector<std::filesystem::path> paths;
  for (const Index step : std::span(steps).last(count)) paths.push_back(store::checkpoint_path(run, step));
  paths.back() = run;
  return paths;
}

}  // namespace lockstep::interchange
