#pragma once

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <string>

#include "core/quantity.hpp"
#include "core/stopwatch.hpp"
#include "prepare/prepare.hpp"

namespace lockstep::app {

// On stderr. A terminal gets one line that is redrawn and finally erased. A batch log gets whole lines, at
// intervals that grow from seconds to five minutes.
class ProgressBar {
 public:
  ProgressBar() = default;
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() {
    if (terminal_ && drawn_) std::fputs(kEraseLine, stderr);
  }

  void show(const prepare::Progress& progress) {
    const double seconds = stopwatch_.seconds();
    if (seconds < due_) return;
    due_ = seconds + (terminal_ ? kRedrawSeconds : std::min(seconds, kLongestSilence));
    const std::string line = describe(progress, seconds);
    std::fputs((terminal_ ? kEraseLine + line : line + '\n').c_str(), stderr);
    drawn_ = true;
  }

 private:
  static constexpr double kRedrawSeconds = 0.1;
  static constexpr double kFirstLineSeconds = 2;
  static constexpr double kLongestSilence = 300;
  static constexpr int kWidth = 20;
  static constexpr const char* kEraseLine = "\r\x1b[K";

  // [########............]  41%  1.20 GiB, 310 M tokens, 95.1 MiB/s, 18 s left
  static std::string describe(const prepare::Progress& progress, double seconds) {
    const auto bytes = static_cast<double>(progress.bytes);
    std::string amounts = fmt::format("{}, {} tokens, {}/s", format_bytes(progress.bytes),
                                      format_count(static_cast<double>(progress.tokens)),
                                      format_bytes(static_cast<Index>(bytes / seconds)));
    if (progress.total_bytes.value_or(0) == 0 || progress.bytes == 0) return amounts;
    const double share = std::min(1.0, bytes / static_cast<double>(progress.total_bytes.value_or(1)));
    return fmt::format("[{:.<{}}] {:3}%  {}, {} left", std::string(static_cast<int>(share * kWidth), '#'),
                       kWidth, static_cast<int>(100 * share), amounts,
                       format_duration(seconds / share - seconds));
  }

  Stopwatch stopwatch_;
  bool terminal_ = ::isatty(STDERR_FILENO) == 1;
  bool drawn_ = false;
  double due_ = terminal_ ? 0 : kFirstLineSeconds;
};

}  // namespace lockstep::app
