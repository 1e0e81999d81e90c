#pragma once

#include <filesystem>
#include <optional>

#include "core/file.hpp"
#include "core/index.hpp"

namespace lockstep::store {

// nullopt where the file system does not say.
std::optional<Index> free_bytes(const std::filesystem::path& directory);

// What `ulimit -f` allows.
Index largest_file_bytes();

// Claims the file's first `bytes`, so that a full disk or quota shows now. Throws std::system_error.
void reserve(const File& file, Index bytes);

}  // namespace lockstep::store
