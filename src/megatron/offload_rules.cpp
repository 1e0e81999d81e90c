#include <algorithm>

#include "input/layout_limits.hpp"
#include "megatron/rules.hpp"

namespace lockstep::megatron {
namespace {

// A block may name a path that it does not use.
const Item* nvme_path_of(const Given& given, const std::string& block) {
  const std::string prefix = "zero_optimization." + block;
  return given.text(prefix + ".device") == "nvme" ? given.find(prefix + ".nvme_path") : nullptr;
}

void translate_homes(const Given& given, Draft& draft) {
  for (const auto& [names, key] :
       {std::pair{"zero_optimization.cpu_offload", "zero.offload"},
        std::pair{"zero_optimization.cpu_offload_param*", "zero.offload_weights"}}) {
    if (const Item* old_form = given.find(names); old_form != nullptr && old_form->is_on())
      draft.set(key, "cpu", *old_form);
  }
  if (given.text("zero_optimization.offload_optimizer.device") == "nvme")
    draft.otherwise("zero.offload_weights", "none");

  const Item* const for_optimizer = nvme_path_of(given, "offload_optimizer");
  const Item* const for_weights = nvme_path_of(given, "offload_param");
  draft.pass_on(for_optimizer != nullptr ? for_optimizer : for_weights, "zero.offload_path");
  if (for_optimizer != nullptr && for_weights != nullptr && for_optimizer->text() != for_weights->text())
    draft.note("{} is not used; a rank has one file, in {}", for_weights->citation, for_optimizer->text());
}

}  // namespace

// DeepSpeed accepts any sizes.
void translate_offload(Work& work) {
  const Given& given = work.given;
  Draft& draft = work.draft;
  translate_homes(given, draft);
  if (const Item* buffers = given.find("zero_optimization.offload_optimizer.buffer_count"))
    draft.set("zero.offload_buffers", std::clamp<Index>(buffers->count(), 1, input::kMostDepth), *buffers);
  if (const Item* block = given.find("aio.block_size"))
    draft.set("zero.io_block", std::clamp(block->count(), aio::kPage, input::kMostIoBlock), *block);

  // Each of its threads has a queue of that depth.
  constexpr Index kUpstreamDepth = 8;
  const auto bounded = [](Index depth) { return std::clamp<Index>(depth, 1, aio::Settings::kMostDepth); };
  const Item* const depth = given.find("aio.queue_depth");
  const Item* const threads = given.find("aio.intra_op_parallelism aio.thread_count");
  if (depth == nullptr && threads == nullptr) return;
  draft.set("zero.io_depth",
            bounded((depth != nullptr ? bounded(depth->count()) : kUpstreamDepth) *
                    (threads != nullptr ? bounded(threads->count()) : 1)),
            depth != nullptr ? *depth : *threads);
}

}  // namespace lockstep::megatron
