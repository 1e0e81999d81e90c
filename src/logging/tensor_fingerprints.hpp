#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "logging/observer.hpp"

namespace lockstep::logging {

// fingerprints.bin: for each step its fingerprint, and then those of its tensors. Each step has a fixed
// place, so a restart writes over what it repeats.
class TensorFingerprints : public Observer {
 public:
  explicit TensorFingerprints(const std::filesystem::path& run);

  void add(const StepReport& report) override;
  void sync() override { file_.sync(); }

  // Nothing unless the file has the step, and with that fingerprint.
  static std::optional<std::vector<std::uint16_t>> read(const std::filesystem::path& run, Index step,
                                                        std::uint64_t fingerprint, Index tensors);

 private:
  File file_;
};

}  // namespace lockstep::logging
