#include "data/samples.hpp"

#include "data/tokens/dataset.hpp"
#include "data/tokens/packing.hpp"
#include "data/tokens/reader.hpp"

namespace lockstep::data {

std::shared_ptr<const std::byte> unshared_index(Index bytes, const std::function<void(std::byte*)>& build) {
  const std::shared_ptr<std::byte[]> memory = std::make_unique_for_overwrite<std::byte[]>(bytes);
  build(memory.get());
  return {memory, memory.get()};
}

std::unique_ptr<Samples> in_file_order(std::shared_ptr<const Dataset> dataset, Index sequence,
                                       Index vocabulary, bool cuts_long_examples) {
  const Reader reader{.dataset = std::move(dataset),
                      .sequence = sequence,
                      .vocabulary = vocabulary,
                      .cuts_long_examples = cuts_long_examples};
  if (!reader.dataset->has_mask())
    return std::make_unique<Windows>(reader, Range{0, reader.dataset->tokens()});
  return std::make_unique<PackedExamples>(reader, Range{0, reader.dataset->index().entries()},
                                          unshared_index);
}

}  // namespace lockstep::data
