#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <cstdio>
#include <string>
#include <utility>

namespace lockstep {

// A job's messages. Every rank may call it, and one prints. Lines are flushed, so a batch log is current.
class Log {
 public:
  explicit Log(bool prints) : prints_(prints) {}

  template <class... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) const {
    print(stdout, fmt::format(format, std::forward<Args>(args)...));
  }

  template <class... Args>
  void warning(fmt::format_string<Args...> format, Args&&... args) const {
    print(stderr, "lockstep: warning: " + fmt::format(format, std::forward<Args>(args)...));
  }

  // The errno of the last line that could not be written, or 0. That is no reason to end a run.
  static inline int write_error = 0;  // of all logs, as they have one stdout

 private:
  void print(std::FILE* stream, const std::string& text) const {
    if (!prints_) return;
    const bool written = std::fputs((text + '\n').c_str(), stream) != EOF && std::fflush(stream) == 0;
    if (!written && stream == stdout) write_error = errno;
  }

  bool prints_;
};

}  // namespace lockstep
