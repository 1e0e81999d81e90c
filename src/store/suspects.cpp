#include "store/suspects.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <sstream>
#include <system_error>

#include "core/error.hpp"
#include "core/file.hpp"
#include "store/run_directory.hpp"
#include "store/run_files.hpp"
#include "text/encoding.hpp"

namespace lockstep::store {

namespace fs = std::filesystem;

// The job scripts read it likewise.
std::vector<std::string> read_faulty_nodes(const fs::path& run) {
  const fs::path path = run / kFaultyNodesFile;
  if (!fs::exists(path)) return {};
  std::istringstream lines(text::to_text(read_file(path, /*most_bytes=*/1 << 24), path.string()));
  std::vector<std::string> nodes;
  Index number = 0;
  for (std::string line; ++number, std::getline(lines, line);) {
    std::ranges::replace(line, ',', ' ');
    std::istringstream names(line.substr(0, line.find('#')));
    for (std::string name; names >> name; nodes.push_back(name)) {
      if (std::ranges::all_of(
              name, [](unsigned char c) { return std::isalnum(c) != 0 || c == '.' || c == '-' || c == '_'; }))
        continue;
      throw InputError(
          fmt::format("{}:{}: `{}` is not the name of one node; write a line for each, without ranges",
                      path.string(), number, name.substr(0, 80)));
    }
  }
  return nodes;
}

void add_faulty_nodes(const fs::path& run, const std::vector<std::string>& nodes) {
  if (nodes.empty()) return;
  const fs::path path = run / kFaultyNodesFile;
  std::string lines = fs::exists(path) ? text::to_text(read_file(path), path.string()) : "";
  if (!lines.empty() && !lines.ends_with('\n')) lines += '\n';
  replace_file(path, fmt::format("{}{}\n", lines, fmt::join(nodes, "\n")));
}

bool holds_suspects(const fs::path& folder) {
  const fs::path whole = fs::weakly_canonical(folder / "");
  const fs::path named = whole.has_filename() ? whole : whole.parent_path();
  return named.filename().string().starts_with(kSuspectPrefix) && is_run(named.parent_path());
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
