#include "interchange/destination.hpp"

#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <system_error>

#include "core/error.hpp"
#include "core/file.hpp"
#include "core/quantity.hpp"
#include "interchange/directory.hpp"
#include "interchange/gguf/format.hpp"

namespace lockstep::interchange {
namespace {

namespace fs = std::filesystem;

bool belongs_to_a_model(const fs::directory_entry& entry) {
  constexpr std::array<std::string_view, 12> kNames = {kConfigFile,
                                                       kAdapterFile,
                                                       kAdapterWeightsFile,
                                                       kGenerationFile,
                                                       kShardIndexFile,
                                                       "tokenizer.json",
                                                       "vocab.json",
                                                       "merges.txt",
                                                       "added_tokens.json",
                                                       "chat_template.jinja",
                                                       "special_tokens_map.json",
                                                       "tokenizer_config.json"};
  const std::string name = entry.path().filename();
  return entry.is_regular_file() && (std::ranges::count(kNames, name) > 0 ||
                                     (name.starts_with("model") && name.ends_with(".safetensors")));
}

// The first of PATH.partial, PATH.partial-2, ... that nobody has: another export may be at work.
fs::path create_beside(const fs::path& path, std::string_view suffix) {
  fs::path beside = path.string().append(suffix);
  for (int copy = 2; fs::exists(beside) || !fs::create_directory(beside); ++copy)
    beside = fmt::format("{}{}-{}", path.string(), suffix, copy);
  return beside;
}

}  // namespace

Destination::Destination(const fs::path& path, bool overwrite, Kind kind)
    : given_(path), overwrite_(overwrite), kind_(kind) {
  try {
    path_ = fs::weakly_canonical(fs::absolute(path));
    if (!path_.has_filename()) path_ = path_.parent_path();
    check_replaceable();
    fs::create_directories(path_.parent_path());
    const auto deferred = defer_interruption();
    draft_ = create_beside(path_, ".partial");
    unfinished_.emplace(draft_);
  } catch (const fs::filesystem_error& error) {
    throw InputError(
        fmt::format("cannot write {}: {}; choose another --output", given_.string(), error.code().message()));
  }
}

Destination::~Destination() {
  std::error_code ignored;
  if (!draft_.empty()) fs::remove_all(draft_, ignored);
}

void Destination::check_replaceable() const {
  const auto refuse = [&](std::string_view problem) {
    throw InputError(fmt::format("{} {}; choose another --output", given_.string(), problem));
  };
  if (kind_ == Kind::gguf_file && (fs::is_directory(path_) || !given_.has_filename()))
    refuse("is a directory, and a GGUF model is one file");
  if (!fs::exists(path_)) return;
  if (kind_ == Kind::gguf_file) {
    if (!fs::is_regular_file(path_) || !gguf::kMagic.starts_with(read_file(path_, gguf::kMagic.size())))
      refuse("is no GGUF file, and would be lost");
  } else {
    if (!fs::is_directory(path_)) refuse("is a file");
    if (fs::equivalent(path_, ".")) refuse("is the working directory, and would be replaced");
    for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
      if (!belongs_to_a_model(entry))
        refuse(fmt::format("holds {}, which would be lost", entry.path().filename().string()));
    }
  }
  if (!overwrite_ && !fs::is_empty(path_)) {
    throw InputError(
        fmt::format("{} holds a model; choose another --output, or pass --overwrite", given_.string()));
  }
}

void Destination::expect_room(Index bytes) const {
  if (const auto free = free_bytes(draft_); free && *free < bytes) {
    throw InputError(
        fmt::format("{} has {} free, and the model takes {}; free some, or choose another --output",
                    given_.string(), format_bytes(*free), format_bytes(bytes)));
  }
}

void Destination::publish() {
  File(draft_, O_RDONLY | O_DIRECTORY).sync();
  check_replaceable();
  // Network file systems cannot exchange two names. After a crash between the renames, both models exist.
  const auto deferred = defer_interruption();
  fs::path old;
  if (fs::is_directory(path_) && !fs::is_empty(path_)) {
    old = create_beside(path_, ".old");
    fs::rename(path_, old);
  }
  rename_durably(draft(), path_);
  std::error_code ignored;
  if (kind_ == Kind::gguf_file) fs::remove(draft_, ignored);
  draft_.clear();
  unfinished_.reset();
  if (!old.empty()) fs::remove_all(old, ignored);
}

}  // namespace lockstep::interchange
