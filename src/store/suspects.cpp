#include "store/suspects.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <fstream>
#include <iterator>
#include <system_error>

#include "core/file.hpp"
#include "store/run_directory.hpp"
#include "store/run_files.hpp"

namespace lockstep::store {

namespace fs = std::filesystem;

std::vector<std::string> read_faulty_nodes(const fs::path& run) {
  std::ifstream file(run / kFaultyNodesFile);
  return {std::istream_iterator<std::string>(file), std::istream_iterator<std::string>()};
}

void add_faulty_nodes(const fs::path& run, const std::vector<std::string>& nodes) {
  std::vector<std::string> all = read_faulty_nodes(run);
  all.insert(all.end(), nodes.begin(), nodes.end());
  replace_file(run / kFaultyNodesFile, fmt::format("{}\n", fmt::join(all, "\n")));
}

fs::path move_to_suspects(const fs::path& run, Index trusted) {
  fs::path folder;
  for (int number = 1; folder.empty() || !fs::create_directory(folder); ++number)
    folder = run / fmt::format("{}{}", kSuspectPrefix, number);
  fs::create_directory(folder / kCheckpointsFolder);
  // Damaged ones go too, or a run that starts again would take them for a past that it has lost.
  for (const std::string_view suffix : {std::string_view(), kDamagedSuffix}) {
    for (const Index step : checkpoint_steps(run, suffix)) {
      if (step > trusted)
        rename_durably(checkpoint_path(run, step).concat(suffix),
                       checkpoint_path(folder, step).concat(suffix));
    }
  }
  File(run / kCheckpointsFolder, O_RDONLY | O_DIRECTORY).sync();

  if (trusted > 0) link_or_copy(checkpoint_path(run, trusted), checkpoint_path(folder, trusted));
  for (const auto& entry : fs::directory_iterator(run / kCheckpointsFolder)) {
    const fs::path& file = entry.path();
    if (file.filename().string().starts_with("base-"))
      link_or_copy(file, folder / kCheckpointsFolder / file.filename());
  }
  for (const std::string_view name : {kInputFile, kMetricsFile, kFingerprintsFile, kReferenceFile}) {
    if (fs::exists(run / name)) fs::copy_file(run / name, folder / name);
  }
  return folder;
}

void delete_overtaken_suspects(const fs::path& run, Index saved_step) try {
  for (const auto& entry : fs::directory_iterator(run)) {
    const fs::path& folder = entry.path();
    if (!folder.filename().string().starts_with(kSuspectPrefix)) continue;
    const std::vector<Index> steps = checkpoint_steps(folder);
    if (!steps.empty() && steps.back() <= saved_step) fs::remove_all(folder / kCheckpointsFolder);
  }
} catch (const std::system_error&) {
  return;  // The next save tries again.
}

}  // namespace lockstep::store
