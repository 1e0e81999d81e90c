#include "ops/device.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <map>
#include <string_view>
#include <vector>

#include "ops/stream.hpp"
#include "portable/runtime.hpp"

namespace lockstep::ops {
namespace {

class Profile {
 public:
  ~Profile() {
    if (times_.empty()) return;
    std::vector<std::pair<std::string_view, Times>> rows(times_.begin(), times_.end());
    std::ranges::sort(rows, {}, [](const auto& row) { return -row.second.seconds(); });
    fmt::print(stderr, "{:<40}{:>8}{:>12}{:>12}\n", "region", "calls", "us a call", "ms in all");
    for (const auto& [name, times] : rows) {
      fmt::print(stderr, "{:<40}{:8}{:12.1f}{:12.2f}\n", name, times.calls,
                 1e6 * times.seconds() / times.calls, 1e3 * times.seconds());
    }
  }

  void add(std::string_view name, double seconds) {
    Times& times = times_[name];
    times = {times.calls + 1, times.sum + seconds, std::max(times.longest, seconds)};
  }

  const bool wanted = std::getenv("LOCKSTEP_PROFILE") != nullptr;

 private:
  struct Times {
    Index calls = 0;
    double sum = 0;
    double longest = 0;

    // The longest call is the one that loaded the kernel, so it counts as an average one.
    double seconds() const { return calls > 1 ? (sum - longest) / (calls - 1) * calls : sum; }
  };

  std::map<std::string_view, Times> times_;
};

Profile profile;

}  // namespace

Region::Region(const char* name) : name_(name) {
  portable::runtime::begin_range(name);
  if (!profile.wanted) return;
  wait_for_kernels();
  watch_ = {};
}

Region::~Region() {
  portable::runtime::end_range();
  if (!profile.wanted || std::uncaught_exceptions() > 0) return;
  try {
    wait_for_kernels();
    profile.add(name_, watch_.seconds());
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the device's next call fails too
  }
}

}  // namespace lockstep::ops
