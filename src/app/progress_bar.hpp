#pragma once

#include "core/stopwatch.hpp"
#include "prepare/prepare.hpp"

namespace lockstep::app {

// On stderr. A terminal gets one line that is redrawn and finally erased. A batch log gets whole lines, at
// intervals that grow from seconds to five minutes.
class ProgressBar {
 public:
  ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void show(const prepare::Progress& progress);

 private:
  Stopwatch stopwatch_;
  bool terminal_;
  bool drawn_ = false;
  double due_;
};

}  // namespace lockstep::app
