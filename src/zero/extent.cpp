#include "zero/extent.hpp"

#include <algorithm>

#include "aio/scratch_file.hpp"
#include "ops/device.hpp"

namespace lockstep::zero {

void Extent::read(std::byte* to) const {
  if (bytes.empty()) return;
  if (home == Home::disk) return file->read(bytes.begin, {to, to + bytes.size()});
  if (home == Home::device) return ops::copy_bytes_to_host(memory().data, to, bytes.size());
  std::copy_n(memory().data, bytes.size(), to);
}

void Extent::write(const std::byte* from) const {
  if (bytes.empty()) return;
  if (home == Home::disk) return file->write(bytes.begin, {from, from + bytes.size()});
  if (home == Home::device) return ops::copy_bytes_to_device(from, memory().data, bytes.size());
  std::copy_n(from, bytes.size(), memory().data);
}

}  // namespace lockstep::zero
