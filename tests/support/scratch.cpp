#include "support/scratch.hpp"

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <system_error>

namespace lockstep::testing {

Scratch::Scratch() {
  std::string pattern = std::filesystem::temp_directory_path() / "lockstep-test-XXXXXX";
  if (::mkdtemp(pattern.data()) == nullptr) throw std::system_error(errno, std::generic_category(), pattern);
  path_ = pattern;
}

Scratch::~Scratch() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string Scratch::write(std::string_view name, std::string_view content) const {
  const std::filesystem::path file = path_ / name;
  std::filesystem::create_directories(file.parent_path());
  std::ofstream(file, std::ios::binary) << content;
  return file;
}

}  // namespace lockstep::testing
