#include <algorithm>
#include <cstdlib>

#include "core/quantity.hpp"
#include "input/layout_limits.hpp"
#include "megatron/rules.hpp"

namespace lockstep::megatron {
namespace {

// A block may name a path that it does not use.
const Item* nvme_path_of(const Given& given, const std::string& block) {
  const std::string prefix = "zero_optimization." + block;
  return given.text(prefix + ".device") == "nvme" ? given.find(prefix + ".nvme_path") : nullptr;
}

void translate_tiers(const Given& given, Draft& draft) {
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

// DeepSpeed counts elements, and accepts any number of them.
void Rules::translate_messages() {
  const auto pass_on_bucket = [&](std::string_view name, std::string_view key) {
    if (const Item* size = given.find(name))
      draft.set(key, std::clamp(size->count(), input::kLeastBucket, input::kMostBucket), *size);
  };
  pass_on_bucket("zero_optimization.reduce_bucket_size", "zero.reduce_bucket");
  pass_on_bucket("zero_optimization.allgather_bucket_size", "zero.gather_bucket");
  if (const Item* overlap = given.find("zero_optimization.overlap_comm"))
    draft.set("zero.reduce_depth", overlap->is_on() ? 1 : 0, *overlap);
  if (const Item* ahead = given.find("zero_optimization.*prefetch_bucket_size")) {
    const Index hidden = draft.job().model.hidden;
    const Index layers = hidden > 0 ? ahead->count() / (12 * hidden * hidden) : 1;
    draft.set("zero.prefetch_depth", ahead->count() > 0 ? std::clamp<Index>(layers, 1, input::kMostDepth) : 0,
              *ahead);
  }
}

void Rules::translate_layout() {
  if (given.find("--zero-stage") != nullptr && given.find("zero_optimization.stage") == nullptr)
    draft.note("--zero-stage chooses the stage; upstream takes it from the JSON alone");
  draft.otherwise("zero.stage", given.is_on("--use-distributed-optimizer") ? 1 : 0);

  if (given.text("--recompute-granularity") == "full")
    draft.set("train.recompute", "full", *given.find("--recompute-granularity"));
  if (given.is_on("--checkpoint-activations") &&
      given.find("--deepspeed-activation-checkpointing --recompute-method") == nullptr)
    draft.note(
        "--checkpoint-activations recomputes each layer, without the second flag that upstream now needs");

  if (const Item* minutes = given.find("--distributed-timeout-minutes"))
    draft.set("run.hang_timeout", fmt::format("{}m", minutes->count()), *minutes);
  const char* const world_size = std::getenv("WORLD_SIZE");
  if (std::string_view(world_size != nullptr ? world_size : "1") != std::to_string(ranks)) {
    draft.note("the job has MPI's {}; upstream would believe WORLD_SIZE, which {}", counted(ranks, "rank"),
               world_size != nullptr ? "differs" : "is not set");
  }
}

// DeepSpeed accepts any sizes.
void Rules::translate_offload() {
  translate_tiers(given, draft);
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
