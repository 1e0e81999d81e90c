#include "store/checkpoints.hpp"

#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>
#include <system_error>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "store/base.hpp"
#include "store/checkpoint_reader.hpp"
#include "store/run_files.hpp"
#include "store/suspects.hpp"

namespace lockstep::store {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kAwaitedCheckpoints = "the checkpoints";

SettingError names_no_checkpoint(std::string_view fault) {
  return {"run.resume_from",
          fmt::format("{}; name a checkpoint file, or remove the key to resume from run.dir", fault)};
}

// Returns whether `named` is the run's own newest checkpoint.
bool check_named(const fs::path& named, const fs::path& run, const std::vector<Index>& steps) {
  if (!fs::is_regular_file(named)) throw names_no_checkpoint("is not a file");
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

// As `scp -r` makes of a link. The header tells checkpoints apart.
bool is_copy_of(const fs::path& file, const fs::path& checkpoint) {
  constexpr std::size_t kHeaderBytes = 1 << 20;
  return fs::is_regular_file(file) && fs::file_size(file) == fs::file_size(checkpoint) &&
         read_file(file, kHeaderBytes) == read_file(checkpoint, kHeaderBytes);
}

// The tensors of `state` that a checkpoint with this header has for this many ranks.
ShardedState held(ShardedState state, const CheckpointHeader& header, int ranks) {
  if (header.error_ranks != ranks) std::erase_if(state, [](const auto& tensor) { return tensor.is_error; });
  return state;
}

ShardedState without_absent(ShardedState state, const CheckpointReader& reader) {
  std::erase_if(state, [&](const ShardedTensor& tensor) {
    return tensor.is_optional && std::ranges::none_of(reader.tensors(), [&](const StoredTensor& stored) {
             return stored.path == tensor.path && stored.shape == tensor.shape;
           });
  });
  return state;
}

// They may hold what was read from a newer checkpoint before it proved damaged.
void clear_what_may_be_absent(const ShardedState& state) {
  const std::vector<float> zeros(kBufferElements);
  for (const ShardedTensor& tensor : state) {
    if (!tensor.is_error && !tensor.is_optional) continue;
    for (Index first = tensor.owned.begin; first < tensor.owned.end; first += kBufferElements)
      tensor.write(first, std::span(zeros).first(std::min(kBufferElements, tensor.owned.end - first)));
  }
}

}  // namespace

void load_state(const comm::Communicator& ranks, const CheckpointReader& reader, const ShardedState& state) {
  clear_what_may_be_absent(state);
  reader.load(held(without_absent(state, reader), reader.header(), ranks.size()));
}

Checkpoints::Checkpoints(const comm::Communicator& ranks, const RunDirectory& directory, const Log& log)
    : ranks_(ranks), run_(directory.path()), log_(log) {
  ranks_.on_root(kAwaitedCheckpoints, [&] {
    for (const Index step : checkpoint_steps(run_, kPartialSuffix)) {
      fs::remove(checkpoint_path(run_, step).concat(kPartialSuffix));
    }
    remove_unfinished_base(run_);
  });
}

std::optional<Resumed> Checkpoints::newest(const std::string& named) {
  return use_newest(named, [](const CheckpointReader&) {});
}

std::optional<Resumed> Checkpoints::restore(const ShardedState& state, const std::string& named) {
  std::optional<Resumed> start =
      use_newest(named, [&](const CheckpointReader& reader) { load_state(ranks_, reader, state); });
  ranks_.on_root(kAwaitedCheckpoints, [&] {
    if (start && start->is_own) {
      const std::string line = latest_line(start->header.step);
      if (!fs::exists(run_ / kLatestFile) || read_file(run_ / kLatestFile) != line) {
        replace_file(run_ / kLatestFile, line);
      }
      const Index best = start->header.history.directory.retention.best.step;
      link_best(fs::exists(checkpoint_path(run_, best)) ? best : 0);
      if (!named.empty())
        log_.line("The run has a checkpoint of its own, which comes before run.resume_from");
    }
  });
  if (start) log_.line("Resuming after step {} from {}", start->header.step, start->path.string());
  return start;
}

// The newest go first, so a job that is killed here leaves a run that was only at an earlier step.
Resumed Checkpoints::go_back(const ShardedState& state, Index step) {
  const fs::path path = checkpoint_path(run_, step);
  const std::vector<Index> steps = checkpoint_steps(ranks_, run_);
  Resumed resumed{.path = path, .is_own = true};
  try {
    if (std::ranges::count(steps, step) == 0) throw Damage("it has been deleted");
    const CheckpointReader reader(ranks_, path);
    load_state(ranks_, reader, state);
    resumed.header = reader.header();
  } catch (const Damage& damage) {
    throw std::runtime_error(
        fmt::format("cannot go back to {}: {}; restore it, or branch from an earlier checkpoint",
                    path.string(), damage.what()));
  }
  ranks_.on_root(kAwaitedCheckpoints, [&] {
    replace_file(run_ / kLatestFile, latest_line(step));
    const Index best = resumed.header.history.directory.retention.best.step;
    link_best(std::ranges::count(steps, best) > 0 ? best : 0);
    for (auto later = steps.rbegin(); *later > step; ++later) fs::remove(checkpoint_path(run_, *later));
    File(path.parent_path(), O_RDONLY | O_DIRECTORY).sync();
  });
  return resumed;
}

std::string Checkpoints::distrust_after(Index step) {
  release_space();
  std::string sentence;
  ranks_.on_root(kAwaitedCheckpoints, [&] {
    const std::vector<Index> steps = checkpoint_steps(run_);
    const auto later = std::ranges::upper_bound(steps, step);
    const Index trusted = later == steps.begin() ? 0 : *(later - 1);
    sentence = trusted > 0 ? fmt::format("The run goes back to step {}", trusted)
                           : std::string("The run goes back to its start");
    if (later == steps.end()) return;
    trusted > 0 ? replace_file(run_ / kLatestFile, latest_line(trusted))
                : static_cast<void>(fs::remove(run_ / kLatestFile));
    if (retention_.best.step > trusted) link_best(0);
    sentence +=
        fmt::format(", and its later checkpoints are in {}", move_to_suspects(run_, trusted).string());
  });
  return ranks_.broadcast(sentence, 0, kAwaitedCheckpoints);
}

std::optional<Resumed> Checkpoints::use_newest(const std::string& named, const Use& use) {
  const std::vector<Index> steps = checkpoint_steps(ranks_, run_);
  bool is_gone = false, newest_is_named = false;
  ranks_.on_root(kAwaitedCheckpoints, [&] {
    if (named.empty()) return;
    is_gone = !fs::exists(named);
    newest_is_named = !is_gone && check_named(named, run_, steps);
  });
  is_gone = ranks_.any(is_gone, kAwaitedCheckpoints);
  newest_is_named = ranks_.any(newest_is_named, kAwaitedCheckpoints);

  if (!newest_is_named) {
    for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
      const fs::path path = checkpoint_path(run_, *step);
      try {
        const CheckpointReader reader(ranks_, path);
        if (reader.header().step != *step)
          throw Damage(fmt::format("it holds step {}", reader.header().step));
        // The checkpoint that the run began with may have been deleted since. Any other name is a mistake.
        if (is_gone && reader.header().history.directory.parent_checkpoint != named)
          throw names_no_checkpoint("does not exist");
        use(reader);
        return Resumed{path, reader.header(), true, reader.save_seconds()};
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
  if (is_gone) throw names_no_checkpoint("does not exist");
  try {
    const CheckpointReader reader(ranks_, named);
    use(reader);
    return Resumed{named, reader.header(), newest_is_named, reader.save_seconds()};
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

void Checkpoints::claim_space(Index bytes, const Retention& retention) {
  retention_ = retention;
  // The slack is for the run's small files, which are written around a save.
  claimed_bytes_ = bytes + (Index{256} << 10);
  ranks_.on_root(kAwaitedCheckpoints, [&] {
    if (bytes > largest_file_bytes()) {
      throw SettingError("run.dir",
                         fmt::format("cannot take a checkpoint of {}, since files are limited to {}; "
                                     "raise `ulimit -f`",
                                     format_bytes(bytes), format_bytes(largest_file_bytes())));
    }
    if (try_to_claim(claimed_bytes_) || !retention.expendable(checkpoint_steps(run_)).empty()) return;
    throw SettingError(
        "run.dir", fmt::format("has no room, or no quota, for a checkpoint of {}; free some space, or choose "
                               "another file system",
                               format_bytes(bytes)));
  });
}

// False only if the disk or the quota is full. Any other fault is left for the save to report.
bool Checkpoints::try_to_claim(Index bytes) {
  const fs::path path = checkpoint_path(run_, 0).concat(kPartialSuffix);
  bool is_full = false;
  try {
    reserve(claim_.emplace(path, O_WRONLY | O_CREAT), bytes);
  } catch (const std::system_error& error) {
    claim_.reset();
    is_full = error.code().value() == ENOSPC || error.code().value() == EDQUOT ||
              free_bytes(run_).value_or(bytes) < bytes;
  }
  std::error_code ignored;
  fs::remove(path, ignored);
  return !is_full;
}

// The newest work is worth more than a spare checkpoint.
void Checkpoints::make_room(Index bytes, const Retention& retention) {
  if (!claim_) {
    std::vector<Index> steps = retention.expendable(checkpoint_steps(run_));
    // The best so far is among them only if a better one is about to be saved.
    std::ranges::stable_partition(steps, [&](Index step) { return step != retention_.best.step; });
    for (const Index step : steps) {
      if (try_to_claim(bytes)) break;
      log_.warning("{} is full, so the checkpoint of step {} makes room; free some space to keep {}",
                   run_.string(), step, retention.keep);
      delete_checkpoint(step);
    }
  }
  claim_.reset();
}

void Checkpoints::begin_save(const CheckpointHeader& header, const ShardedState& state) {
  const Retention& retention = header.history.directory.retention;
  const auto on_durable = [this, step = header.step, rotates = header.history.loss.skipped_in_a_row == 0] {
    link_best(retention_.best.step);
    if (rotates) {
      for (const Index older : retention_.superseded(checkpoint_steps(run_))) delete_checkpoint(older);
      delete_overtaken_suspects(run_, step);
    }
    replace_file(run_ / kLatestFile, latest_line(step));
  };
  advance_save([&] {
    ShardedState tensors = held(state, header, ranks_.size());
    ranks_.on_root(kAwaitedCheckpoints, [&] { make_room(estimate_bytes(header, tensors), retention); });
    save_.emplace(ranks_, checkpoint_path(run_, header.step), &header, std::move(tensors), on_durable);
    return false;
  });
}

void Checkpoints::wait_until_read() {
  if (save_) save_->wait_until_read();
}

std::optional<double> Checkpoints::poll(const Retention& retention) {
  if (!save_) return std::nullopt;
  follow(retention);
  return advance_save([&] { return save_->poll(); });
}

std::optional<double> Checkpoints::finish(const Retention& retention) {
  if (!save_) return std::nullopt;
  follow(retention);
  return advance_save([&] {
    save_->finish();
    return true;
  });
}

void Checkpoints::follow(const Retention& retention) {
  if (save_ && save_->is_writing()) retention_ = retention;
}

// `advance` tells whether the save is complete.
std::optional<double> Checkpoints::advance_save(const std::function<bool()>& advance) {
  try {
    if (!advance()) return std::nullopt;
  } catch (const std::exception& error) {
    save_.reset();
    throw std::runtime_error(fmt::format(
        "saving failed: {}. Earlier checkpoints are intact; with the cause removed, the same command resumes",
        error.what()));
  }
  const double seconds = std::ranges::max(ranks_.all_gather(save_->seconds(), kAwaitedCheckpoints));
  log_.line("Saved {} in {}", save_->path().string(), format_duration(seconds));
  save_.reset();
  if (ranks_.is_root() && claimed_bytes_ > 0) try_to_claim(claimed_bytes_);
  return seconds;
}

// 0 removes the link. Without one, as on a file system that has none, the checkpoint is kept all the same.
void Checkpoints::link_best(Index step) const try {
  const fs::path link = run_ / kBestLink;
  const fs::path target = checkpoint_path("", step);
  if (fs::is_symlink(link) ? fs::read_symlink(link) == target : step == 0) return;
  if (step == 0) return static_cast<void>(fs::remove(link));
  if (!fs::is_symlink(link) && fs::exists(link) && !is_copy_of(link, run_ / target))
    throw std::system_error(std::make_error_code(std::errc::file_exists));
  const fs::path draft = fs::path(link).concat(kPartialSuffix);
  fs::remove(draft);
  fs::create_symlink(target, draft);
  rename_durably(draft, link);
} catch (const std::system_error& error) {
  log_.warning("cannot make {} a link to the best checkpoint, {}: {}", (run_ / kBestLink).string(),
               checkpoint_path(run_, step).string(), error.code().message());
}

void Checkpoints::delete_checkpoint(Index step) const {
  const fs::path path = checkpoint_path(run_, step);
  std::error_code error;
  fs::remove(path, error);
  if (error) log_.warning("cannot delete {}: {}", path.string(), error.message());
}

}  // namespace lockstep::store
