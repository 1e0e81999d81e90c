#include <fmt/core.h>

#include <cerrno>
#include <cstdlib>
#include <optional>
#include <system_error>

#include "check/checks.hpp"
#include "core/host.hpp"
#include "core/interruption.hpp"
#include "core/quantity.hpp"
#include "core/random.hpp"
#include "core/stopwatch.hpp"
#include "store/checkpoints.hpp"

namespace lockstep::check {
namespace {

namespace fs = std::filesystem;

constexpr Index kFloatsPerRank = Index{4} << 20;

float value_at(Index element) { return static_cast<float>(mix64(element) >> 40); }

// One tensor, of which this rank has part number `part`.
store::ShardedState test_state(const comm::Communicator& ranks, int part) {
  const Index size = kFloatsPerRank * ranks.size();
  return {{.path = "weights/test",
           .shape = {size},
           .owned = share_of(size, ranks.size(), part),
           .read =
               [](Index first, std::span<float> to) {
                 for (float& value : to) value = value_at(first++);
               },
           // Loading verifies the checksum.
           .write = [](Index /*first*/, std::span<const float> /*from*/) {}}};
}

std::string make_folder(const fs::path& directory) {
  fs::create_directories(directory);
  std::string pattern = directory / "lockstep-check-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr)
    throw std::system_error(errno, std::generic_category(), "cannot write in " + directory.string());
  return pattern;
}

std::string write_and_read(const comm::Communicator& ranks, const fs::path& folder) {
  ranks.agree("the others to find the folder", [&] {
    if (!fs::exists(folder))
      throw std::runtime_error(fmt::format("{} does not see the folder that rank 0 made", host_name()));
  });
  const store::RunDirectory run(ranks, folder);
  const store::ShardedState mine = test_state(ranks, ranks.rank());
  store::Checkpoints checkpoints(ranks, run, Log(false));
  const Stopwatch writing;
  checkpoints.begin_save({.step = 1}, mine);
  checkpoints.finish({});
  const double write_seconds = writing.seconds();

  // From the far side of the job, so that no node reads its own cache.
  const Stopwatch reading;
  checkpoints.restore(test_state(ranks, (ranks.rank() + (ranks.size() + 1) / 2) % ranks.size()), "");
  const Index bytes = kFloatsPerRank * ranks.size() * Index{sizeof(float)};
  return fmt::format("a checkpoint of {}: written and synced at {}/s, read and verified at {}/s",
                     format_bytes(bytes), format_bytes(bytes / write_seconds),
                     format_bytes(bytes / reading.seconds()));
}

}  // namespace

Findings files(const comm::Communicator& ranks, const fs::path& directory) {
  Findings findings{.facts = {fs::absolute(directory).lexically_normal()}};
  std::string folder;
  std::optional<RemoveIfInterrupted> unfinished;
  try {
    ranks.on_root("a folder to be made", [&] {
      const auto deferred = defer_interruption();
      folder = make_folder(directory);
      unfinished.emplace(folder);
    });
    folder = ranks.broadcast(folder, 0, "the folder's name");
    findings.facts.push_back(write_and_read(ranks, folder));
  } catch (const std::exception& error) {
    findings.faults.push_back(fmt::format(
        "{}; give --dir, and later run.dir, a directory with free space that every node can write",
        error.what()));
  }
  std::error_code ignored;
  if (ranks.is_root() && !folder.empty()) fs::remove_all(folder, ignored);
  return findings;
}

}  // namespace lockstep::check
