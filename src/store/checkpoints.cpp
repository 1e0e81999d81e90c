#include "store/checkpoints.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <system_error>

#include "core/error.hpp"
#include "core/file.hpp"
#include "core/quantity.hpp"
#include "store/checkpoint_reader.hpp"
#include "store/disk_space.hpp"
#include "store/run_files.hpp"

namespace lockstep::store {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kAwaitedCheckpoints = "the checkpoints";

// Returns whether `named` is the run's own newest checkpoint.
bool check_named(const fs::path& named, const fs::path& run, const std::vector<Index>& steps) {
  if (!fs::is_regular_file(named)) {
    throw SettingError("run.resume_from",
                       fmt::format("{}; name a checkpoint file, or remove the key to resume from run.dir",
                                   fs::exists(named) ? "is not a file" : "does not exist"));
  }
  const auto own = std::ranges::find_if(steps, [&](Index step) {
    std::error_code unreadable;
    return fs::equivalent(named, checkpoint_path(run, step), unreadable);
  });
  if (own != steps.end() && *own != steps.back()) {
    throw SettingError(
        "run.resume_from",
        fmt::format("would overwrite this run, which has reached step {}; set a new run.dir to "
                    "branch from step {}, or remove the key to go on",
                    steps.back(), *own));
  }
  return own != steps.end();
}

// Outside checkpoints/, so that the run's progress is still known when that folder is gone.
std::string latest_line(Index step) { return checkpoint_path("", step).string() + '\n'; }

bool is_milestone(const Retention& retention, Index step) {
  return retention.keep_every && step % *retention.keep_every == 0;
}

// The tensors of `state` that a checkpoint with this header has for this many ranks.
ShardedState held(ShardedState state, const CheckpointHeader& header, int ranks) {
  if (header.error_ranks != ranks) std::erase_if(state, [](const auto& tensor) { return tensor.is_error; });
  return state;
}

// They may hold what was read from a newer checkpoint before it proved damaged.
void clear_errors(const ShardedState& state) {
  const std::vector<float> zeros(kBufferElements);
  for (const ShardedTensor& tensor : state) {
    if (!tensor.is_error) continue;
    for (Index first = tensor.owned.begin; first < tensor.owned.end; first += kBufferElements)
      tensor.write(first, std::span(zeros).first(std::min(kBufferElements, tensor.owned.end - first)));
  }
}

}  // namespace

Checkpoints::Checkpoints(const comm::Communicator& ranks, const RunDirectory& directory, Retention retention,
                         const Log& log)
    : ranks_(ranks), run_(directory.path()), retention_(retention), log_(log) {
  ranks_.on_root(kAwaitedCheckpoints, [&] {
    for (const Index step : checkpoint_steps(run_, kPartialSuffix)) {
      fs::remove(checkpoint_path(run_, step).concat(kPartialSuffix));
    }
  });
}

std::optional<CheckpointHeader> Checkpoints::newest_header(const std::string& named) {
  std::optional<Start> start = use_newest(named, [](const CheckpointReader&) {});
  if (!start) return std::nullopt;
  return std::move(start->header);
}

std::optional<CheckpointHeader> Checkpoints::restore(const ShardedState& state, const std::string& named) {
  std::optional<Start> start = use_newest(named, [&](const CheckpointReader& reader) {
    clear_errors(state);
    reader.load(held(state, reader.header(), ranks_.size()));
  });
  ranks_.on_root(kAwaitedCheckpoints, [&] {
    if (start && start->is_own) {
      const std::string line = latest_line(start->header.step);
      if (!fs::exists(run_ / kLatestFile) || read_file(run_ / kLatestFile) != line) {
        replace_file(run_ / kLatestFile, line);
      }
      if (!named.empty())
        log_.line("The run has a checkpoint of its own, which comes before run.resume_from");
    } else if (fs::exists(run_ / kMetricsFile)) {
      log_.line("An earlier attempt in {} ended before its first checkpoint; starting again", run_.string());
    }
  });
  if (!start) return std::nullopt;
  log_.line("Resuming after step {} from {}", start->header.step, start->path.string());
  return std::move(start->header);
}

std::optional<Checkpoints::Start> Checkpoints::use_newest(const std::string& named, const Use& use) {
  const std::vector<Index> steps = checkpoint_steps(ranks_, run_);
  bool newest_is_named = false;
  ranks_.agree(kAwaitedCheckpoints,
               [&] { newest_is_named = !named.empty() && check_named(named, run_, steps); });

  if (!newest_is_named) {
    for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
      const fs::path path = checkpoint_path(run_, *step);
      try {
        const CheckpointReader reader(ranks_, path);
        if (reader.header().step != *step)
          throw Damage(fmt::format("it holds step {}", reader.header().step));
        use(reader);
        return Start{path, reader.header(), true};
      } catch (const Damage& damage) {
        set_aside(path, damage.what());
      }
    }
    ranks_.on_root(kAwaitedCheckpoints, [&] {
      if (!has_had_checkpoints(run_)) return;
      throw SettingError("run.dir",
                         fmt::format("has had checkpoints, but no whole one is left; copy one into {}, "
                                     "or use a new directory to start over",
                                     (run_ / kCheckpointsFolder).string()));
    });
  }
  if (named.empty()) return std::nullopt;
  try {
    const CheckpointReader reader(ranks_, named);
    use(reader);
    return Start{named, reader.header(), newest_is_named};
  } catch (const Damage& damage) {
    throw SettingError("run.resume_from",
                       fmt::format("is damaged: {}; name a whole checkpoint", damage.what()));
  }
}

void Checkpoints::set_aside(const fs::path& path, const std::string& damage) const {
  ranks_.on_root(kAwaitedCheckpoints, [&] {
    const std::string first_choice = path.string().append(kDamagedSuffix);
    std::string aside = first_choice;
    for (int copy = 2; fs::exists(aside); ++copy) aside = fmt::format("{}.{}", first_choice, copy);
    rename_durably(path, aside);
    log_.warning("{} is damaged: {}; set aside as {}", path.string(), damage,
                 fs::path(aside).filename().string());
  });
}

void Checkpoints::check_space(Index state_bytes) {
  ranks_.on_root(kAwaitedCheckpoints, [&] {
    const std::string size = format_bytes(state_bytes);
    if (state_bytes > largest_file_bytes()) {
      throw SettingError("run.dir",
                         fmt::format("cannot take a checkpoint of {}, since files are limited to {}; "
                                     "raise `ulimit -f`",
                                     size, format_bytes(largest_file_bytes())));
    }
    const std::optional<Index> free = free_bytes(run_ / kCheckpointsFolder);
    if (!free) return;
    if (*free < state_bytes) {
      throw SettingError("run.dir", fmt::format("has {} free, and a checkpoint takes {}; free some space, or "
                                                "choose another file system",
                                                format_bytes(*free), size));
    }
    const Index replaceable = std::ranges::count_if(
        checkpoint_steps(run_), [&](Index step) { return !is_milestone(retention_, step); });
    if (*free / std::max<Index>(state_bytes, 1) + replaceable <= retention_.keep) {
      log_.warning(
          "{} has {} free, too little for run.keep = {} checkpoints of {} and the next one; free some "
          "space, or lower run.keep",
          run_.string(), format_bytes(*free), retention_.keep, size);
    }
  });
}

void Checkpoints::begin_save(const CheckpointHeader& header, const ShardedState& state) {
  finish();
  const auto on_durable = [this, step = header.step] {
    delete_superseded(step);
    replace_file(run_ / kLatestFile, latest_line(step));
  };
  advance_save([&] {
    save_.emplace(ranks_, checkpoint_path(run_, header.step), header, held(state, header, ranks_.size()),
                  on_durable);
    return false;
  });
}

void Checkpoints::wait_until_read() {
  if (save_) save_->wait_until_read();
}

void Checkpoints::poll() {
  if (save_) advance_save([&] { return save_->poll(); });
}

void Checkpoints::finish() {
  if (!save_) return;
  advance_save([&] {
    save_->finish();
    return true;
  });
}

// `advance` tells whether the save is complete.
void Checkpoints::advance_save(const std::function<bool()>& advance) {
  try {
    if (!advance()) return;
  } catch (const std::exception& error) {
    save_.reset();
    throw std::runtime_error(fmt::format(
        "saving failed: {}. Earlier checkpoints are intact; with the cause removed, the same command resumes",
        error.what()));
  }
  const double seconds = std::ranges::max(ranks_.all_gather(save_->seconds(), kAwaitedCheckpoints));
  longest_save_seconds_ = std::max(longest_save_seconds_, seconds);
  log_.line("Saved {} in {}", save_->path().string(), format_duration(seconds));
  save_.reset();
}

void Checkpoints::delete_superseded(Index newest) const {
  const std::vector<Index> steps = checkpoint_steps(run_);
  for (Index i = 0; i < std::ssize(steps) - retention_.keep && steps[i] < newest; ++i) {
    if (is_milestone(retention_, steps[i])) continue;
    const fs::path path = checkpoint_path(run_, steps[i]);
    std::error_code error;
    fs::remove(path, error);
    if (error) log_.warning("cannot delete {}: {}", path.string(), error.message());
  }
}

}  // namespace lockstep::store
