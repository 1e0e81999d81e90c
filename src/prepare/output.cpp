#include "prepare/output.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <filesystem>
#include <string_view>

#include "core/error.hpp"
#include "data/tokens/dataset.hpp"

namespace lockstep::prepare {
namespace {

namespace fs = std::filesystem;

// A mask that the manifest does not know of is the user's own work.
bool has_own_mask(const std::string& prefix) try {
  return data::read_manifest(prefix + ".json").value_or(data::Manifest{}).loss_mask;
} catch (const InputError&) {
  return false;
}

}  // namespace

void check_output(const Settings& settings, const std::vector<std::string>& inputs) {
  const std::string& prefix = settings.prefix;
  if (const fs::path name = fs::path(prefix).filename(); name.empty() || name == "." || name == "..") {
    throw InputError(fmt::format("--output `{}` names no file; give a prefix, such as {}", prefix,
                                 (fs::path(prefix) / "corpus").string()));
  }
  if (const std::string meant = data::prefix_of(prefix); meant != prefix) {
    throw InputError(fmt::format("--output {} is a prefix, to which .bin, .idx and others are added; give {}",
                                 prefix, meant));
  }
  const bool ours = data::is_manifest(prefix + ".json");
  std::vector<std::string> foreign;
  for (const std::string_view extension : data::kDatasetExtensions) {
    const std::string path = prefix + std::string(extension);
    std::error_code ignored;
    const fs::file_status status = fs::symlink_status(path, ignored);
    if (!fs::exists(status)) continue;
    if (!fs::is_regular_file(status) && !fs::is_symlink(status)) {
      throw InputError(fmt::format(
          "--output {} needs the name {}, which is not a file; choose another prefix", prefix, path));
    }
    for (const std::string& input : inputs) {
      if (!fs::equivalent(input, path, ignored)) continue;
      throw InputError(
          fmt::format("--output {} would overwrite the input {}; choose another prefix", prefix, input));
    }
    if (!ours || (extension == ".mask" && !has_own_mask(prefix))) foreign.push_back(path);
  }
  if (foreign.empty() || settings.overwrite) return;
  throw InputError(
      fmt::format("--output {} would replace or delete {}, which `lockstep prepare` did not write; choose "
                  "another prefix, or pass --overwrite",
                  prefix, fmt::join(foreign, ", ")));
}

}  // namespace lockstep::prepare
