#pragma once

#include <fmt/core.h>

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

 private:
  // A log that cannot be written is no reason to end a run.
  void print(std::FILE* stream, const std::string& text) const {
    if (!prints_) return;
    std::fputs((text + '\n').c_str(), stream);
    std::fflush(stream);
  }

  bool prints_;
};

}  // namespace lockstep
