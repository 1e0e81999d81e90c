#include "app/eval_rows.hpp"

#include <fmt/core.h>

#include <filesystem>
#include <sstream>
#include <string_view>
#include <utility>

#include "core/error.hpp"

namespace lockstep::app {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kAwaitedRows = "the scores to be written";

}  // namespace

RowFile::RowFile(const comm::Communicator& ranks, std::string path, bool overwrite,
                 const std::vector<std::string>& inputs)
    : ranks_(ranks), path_(std::move(path)), overwrite_(overwrite) {
  if (path_.empty()) return;
  ranks_.on_root(kAwaitedRows, [&] {
    std::error_code unknown;
    for (const std::string& input : inputs) {
      if (fs::equivalent(input, path_, unknown))
        throw InputError(fmt::format("{} is being read; write the scores to another file", path_));
    }
    check_replaceable();
    try {
      // A link goes on naming the file.
      draft_.emplace(fs::exists(path_, unknown) ? fs::canonical(path_).string() : path_);
    } catch (const InputError& error) {
      const std::string_view problem = error.what();
      throw InputError(fmt::format("{}; choose another file", problem.substr(0, problem.rfind(';'))));
    }
  });
}

void RowFile::check_replaceable() const {
  std::error_code unknown;
  const bool exists = fs::exists(path_, unknown);
  if (path_.ends_with('/') || (exists && !fs::is_regular_file(path_)))
    throw InputError(fmt::format("{} is not a regular file; name one for the scores", path_));
  if (exists && !overwrite_ && !fs::is_empty(path_))
    throw InputError(fmt::format("{} exists; choose another file, or pass --overwrite", path_));
}

void RowFile::write(const std::function<void(std::ostream&)>& rows) {
  if (path_.empty()) return;
  ranks_.on_root(kAwaitedRows, [&] {
    std::ostringstream text;
    rows(text);
    const std::string bytes = text.str();
    draft_.value().append(std::as_bytes(std::span(bytes)));
    draft_.value().flush();
  });
}

void RowFile::publish() {
  if (path_.empty()) return;
  ranks_.on_root(kAwaitedRows, [&] {
    draft_.value().flush().sync();
    check_replaceable();
    draft_.value().publish();
  });
}

}  // namespace lockstep::app
