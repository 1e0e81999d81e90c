#include "comm/collectives.hpp"

#include "ops/device.hpp"

namespace lockstep::comm {

void allreduce_together(Collectives& collectives, std::span<const Tensor> tensors, const Allreduce& together,
                        std::string_view awaited) {
  const auto for_each_place = [&](const auto& visit) {
    std::byte* place = together.values.data;
    for (const Tensor& tensor : tensors) {
      const Memory bytes = bytes_of(tensor);
      visit(bytes, Memory{place, bytes.size});
      place += bytes.size;
    }
  };
  for_each_place([](Memory tensor, Memory place) { ops::copy(tensor, place); });
  collectives.wait(collectives.start(together), awaited);
  for_each_place([](Memory tensor, Memory place) { ops::copy(place, tensor); });
}

}  // namespace lockstep::comm
