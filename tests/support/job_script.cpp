#include "support/job_script.hpp"

#include <filesystem>
#include <stdexcept>

#include "core/file.hpp"

namespace lockstep::testing {

std::string edited_job_script(std::string_view name, Edits edits) {
  const std::filesystem::path jobs = std::filesystem::path(LOCKSTEP_SOURCE_DIR) / "jobs";
  edits.emplace_back("jobs=", shell_word(jobs.string()));
  std::string script = read_file(jobs / name);
  for (const auto& [beginning, rest] : edits) {
    const std::size_t line = script.find('\n' + beginning, script.find("# ---- Edit from here"));
    if (line >= script.find("\n# ---- to here")) throw std::invalid_argument("no marked line: " + beginning);
    const std::size_t from = line + 1 + beginning.size();
    script.replace(from, script.find('\n', from) - from, rest);
  }
  return script;
}

std::string shell_word(std::string_view text) {
  std::string word = "'";
  for (const char letter : text) word += letter == '\'' ? std::string(R"('\'')") : std::string(1, letter);
  return word + "'";
}

}  // namespace lockstep::testing
