#include "store/run_files.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <string>

#include "core/error.hpp"
#include "core/file.hpp"

namespace lockstep::store {
namespace {

constexpr std::string_view kPrefix = "step-";

std::string checkpoint_name(Index step) { return fmt::format("{}{:08}.h5", kPrefix, step); }

}  // namespace

std::filesystem::path checkpoint_path(const std::filesystem::path& run, Index step) {
  return run / kCheckpointsFolder / checkpoint_name(step);
}

std::vector<Index> checkpoint_steps(const std::filesystem::path& run, std::string_view suffix) {
  std::vector<Index> steps;
  if (!std::filesystem::exists(run / kCheckpointsFolder)) return steps;
  for (const auto& entry : std::filesystem::directory_iterator(run / kCheckpointsFolder)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(kPrefix)) continue;
    Index step = -1;
    std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), step);
    if (step >= 0 && name == checkpoint_name(step).append(suffix)) steps.push_back(step);
  }
  std::ranges::sort(steps);
  return steps;
}

std::vector<Index> checkpoint_steps(const comm::Communicator& ranks, const std::filesystem::path& run) {
  constexpr std::string_view kAwaited = "the list of checkpoints";
  std::vector<Index> steps;
  ranks.on_root(kAwaited, [&] { steps = checkpoint_steps(run); });
  steps.resize(ranks.max(std::ssize(steps), kAwaited));
  ranks.broadcast(std::as_writable_bytes(std::span(steps)), 0, kAwaited);
  return steps;
}

bool is_run(const std::filesystem::path& path) {
  return std::filesystem::is_directory(path / kCheckpointsFolder) ||
         std::filesystem::exists(path / kStatusFile);
}

std::filesystem::path checkpoint_meant_by(const std::filesystem::path& file) {
  constexpr std::string_view kHdf5Signature = "\x89HDF\r\n\x1a\n";
  constexpr std::size_t kLongestLine = 256;
  if (file.extension() == ".h5") return file;
  if (file.filename() == kBestLink && std::filesystem::is_symlink(file))
    return file.parent_path() / std::filesystem::read_symlink(file);
  const std::string start = read_file(file, kLongestLine);
  if (start.starts_with(kHdf5Signature)) return file;
  if (file.filename() == kLatestFile && start.starts_with(kCheckpointsFolder))
    return file.parent_path() / start.substr(0, start.find('\n'));
  throw InputError(fmt::format("{} is not a checkpoint; give a run directory, or a file in its {}/",
                               file.string(), kCheckpointsFolder));
}

bool has_had_checkpoints(const std::filesystem::path& run) {
  return std::filesystem::exists(run / kLatestFile) || !checkpoint_steps(run, kDamagedSuffix).empty();
}

}  // namespace lockstep::store
