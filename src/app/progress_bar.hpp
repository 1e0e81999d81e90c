#pragma once

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <string>

#include "core/quantity.hpp"
#include "core/stopwatch.hpp"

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

  // [########............]  41%  AMOUNTS, 18 s left
  // `work` is what this process set out to do, counted from the beginning of the whole, and is empty if that
  // is unknown. `amounts` gets the seconds so far.
  template <class Amounts>
  void show(Range work, Index done, const Amounts& amounts) {
    const double seconds = stopwatch_.seconds();
    if (seconds < due_) return;
    due_ = seconds + (terminal_ ? kRedrawSeconds : std::min(seconds, kLongestSilence));
    const std::string line = describe(work, done, amounts(seconds), seconds);
    std::fputs((terminal_ ? kEraseLine + line : line + '\n').c_str(), stderr);
    drawn_ = true;
  }

 private:
  static constexpr double kRedrawSeconds = 0.1;
  static constexpr double kFirstLineSeconds = 2;
  static constexpr double kLongestSilence = 300;
  static constexpr int kWidth = 20;
  static constexpr const char* kEraseLine = "\r\x1b[K";

  static std::string describe(Range work, Index done, const std::string& amounts, double seconds) {
    if (work.empty() || done == work.begin) return amounts;
    done = std::min(done, work.end);
    return fmt::format("[{:.<{}}] {:3}%  {}, {} left", std::string(kWidth * done / work.end, '#'), kWidth,
                       100 * done / work.end, amounts,
                       format_duration(seconds * static_cast<double>(work.end - done) /
                                       static_cast<double>(done - work.begin)));
  }

  Stopwatch stopwatch_;
  bool terminal_ = ::isatty(STDERR_FILENO) == 1;
  bool drawn_ = false;
  double due_ = terminal_ ? 0 : kFirstLineSeconds;
};

}  // namespace lockstep::app
