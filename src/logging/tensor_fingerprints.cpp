#include "logging/tensor_fingerprints.hpp"

#include <fcntl.h>

#include <fstream>

#include "store/run_files.hpp"

namespace lockstep::logging {
namespace {

constexpr Index kFingerprintBytes = sizeof(std::uint64_t);

Index offset_of_step(Index step, Index tensors) {
  return (step - 1) * (kFingerprintBytes + tensors * Index{sizeof(std::uint16_t)});
}

}  // namespace

TensorFingerprints::TensorFingerprints(const std::filesystem::path& run)
    : file_(run / store::kFingerprintsFile, O_WRONLY | O_CREAT) {}

void TensorFingerprints::add(const StepReport& report) {
  const Index offset = offset_of_step(report.row.step, std::ssize(report.tensor_fingerprints));
  file_.write_at(offset + kFingerprintBytes, std::as_bytes(report.tensor_fingerprints));
  file_.write_at(offset, std::as_bytes(std::span(&report.row.fingerprint, 1)));
}

std::optional<std::vector<std::uint16_t>> TensorFingerprints::read(const std::filesystem::path& run,
                                                                   Index step, std::uint64_t fingerprint,
                                                                   Index tensors) {
  std::ifstream file(run / store::kFingerprintsFile, std::ios::binary);
  std::uint64_t stored = 0;
  std::vector<std::uint16_t> of_tensors(tensors);
  file.seekg(offset_of_step(step, tensors));
  file.read(reinterpret_cast<char*>(&stored), kFingerprintBytes);
  file.read(reinterpret_cast<char*>(of_tensors.data()), std::ssize(std::as_bytes(std::span(of_tensors))));
  if (!file || stored != fingerprint) return std::nullopt;
  return of_tensors;
}

}  // namespace lockstep::logging
