#include "core/error.hpp"
#include "input/automatic.hpp"
#include "input/layout_limits.hpp"
#include "input/sections.hpp"
#include "ops/routing.hpp"
#include "optim/optimizer.hpp"

namespace lockstep::input {
namespace {

// Its own rule chooses where it is unset.
Field shard_ranks(std::optional<Index>& target) {
  const Field given = or_auto(count(target, 1, 1 << 30), "1");
  return {given.accepts, [&target, given](std::string_view text) {
            std::string value = given.assign(text);
            if (!is_auto(value)) return value;
            target.reset();
            return std::string("auto");
          }};
}

}  // namespace

std::vector<Key> layout_keys(Targets& targets) {
  using enum OnResume;
  zero::Settings& zero = targets.job.zero;
  zero::Offload& offload = zero.offload;
  const Words tiers = {"none", "cpu", "nvme"};
  Parallel& parallel = targets.job.parallel;
  constexpr Index kMostParts = 4096;
  constexpr std::string_view kNeedsDisk = "only you know the nodes' disks and hosts";
  const auto plainest_stage = [&optimizer = targets.job.optimizer]() -> std::string_view {
    return optimizer.type == optim::Rule::one_bit_adam ? "0" : "2";
  };

  // clang-format off
  return {
    {"zero.stage", or_auto(count(zero.stage, 0, 3), plainest_stage), is("2"), free,
     "What the ranks shard. 0: only the gradient sums; 1 and 2: the optimizer's state too; 3: also the weights."},
    {"zero.shard_ranks", shard_ranks(zero.shard_ranks), unset(), free,
     "The data-parallel ranks that hold one copy of the gradient sums, and at stage 3 of the weights. Unset or auto: the fewest that fit, from one node up."},
    {"zero.prefetch_depth", count(zero.prefetch_depth, 0, kMostDepth), is("1"), free,
     "At stage 3, how many layers ahead weights are fetched."},
    {"zero.reduce_depth", count(zero.reduce_depth, 0, kMostDepth), is("1"), free,
     "During how many further layers of the backward pass a gradient may travel."},
    {"zero.reduce_bucket", count(zero.buckets.reduce, kLeastBucket, kMostBucket), is("262144"), free,
     "The most elements of a gradient in one message between nodes."},
    {"zero.gather_bucket", count(zero.buckets.gather, kLeastBucket, kMostBucket), is("262144"), free,
     "The most weights in one message between nodes."},
    {"zero.offload", never_auto(choice(offload.optimizer, tiers), kNeedsDisk), is("none"), free,
     "Where master weights and moments are kept: in the device's memory, in a GPU's host, or in files."},
    {"zero.offload_weights", never_auto(choice(offload.weights, tiers), kNeedsDisk),
     follows("zero.offload, if that is nvme", [&] { return offload.optimizer == zero::Tier::disk ? "nvme" : "none"; }), free,
     "At stage 3, where weights and gradient sums are kept."},
    {"zero.offload_path", path(offload.path), unset(), free,
     "For nvme: a directory that every node has, on a fast local disk."},
    {"zero.offload_buffers", count(offload.buffers, 1, kMostDepth), is("4"), free,
     "The pieces of offloaded state that are being read, updated or written at a time."},
    {"zero.offload_piece", count(offload.piece, 4096, 1 << 28), is("1048576"), free,
     "The parameters in such a piece."},
    {"zero.io_engine", choice(offload.io.engine, {"auto", "io_uring", "threads"}), is("auto"), free,
     "How requests reach the disk. auto takes threads where io_uring is switched off."},
    {"zero.io_direct", flag(offload.io.direct), is("true"), free,
     "Whether they bypass the page cache, where the file system allows it."},
    {"zero.io_block", count(offload.io.block_bytes, aio::kPage, kMostIoBlock), is("4194304"), free,
     "The bytes that the disk is asked for at once."},
    {"zero.io_depth", count(offload.io.depth, 1, aio::Settings::kMostDepth), is("16"), free,
     "How many blocks of a request are in flight together; also the number of those threads."},

    {"parallel.tensor", or_auto(count(parallel.tensor, 1, kMostParts), "1"), is("1"), noted,
     "Ranks that share each layer's heads and matrices. With auto, each job takes the fastest layout that fits and keeps the bits."},
    {"parallel.pipeline", or_auto(count(parallel.pipeline, 1, kMostParts), "1"), is("1"), noted,
     "Stages that the layers are dealt to. The ranks left over, after tensor and pipeline, are data-parallel."},
    {"parallel.expert", or_auto(count(parallel.expert, 1, ops::kMostExperts), "1"), is("1"), free,
     "Data-parallel ranks that each have some of a layer's experts, and send each other their tokens. They are also a shard group."},
  };
  // clang-format on
}

void check_zero(const Job& job) {
  const zero::Offload& offload = job.zero.offload;
  if (!offload.path.empty()) return;
  constexpr const char* kRemedy = "needs zero.offload_path; set that to a directory on a fast local disk";
  if (offload.optimizer == zero::Tier::disk) throw SettingError("zero.offload", kRemedy);
  if (offload.weights == zero::Tier::disk && job.zero.stage == 3)
    throw SettingError("zero.offload_weights", kRemedy);
}

void check_parallel(const Job& job) {
  const Index experts = job.model.experts.count;
  if (job.parallel.expert > std::max<Index>(experts, 1)) {
    throw SettingError("parallel.expert",
                       experts == 0
                           ? std::string("needs a model with experts; remove it")
                           : fmt::format("is more than model.experts = {0}; use at most {0}", experts));
  }
  if (job.parallel.expert > 1 && job.zero.shard_ranks.value_or(job.parallel.expert) != job.parallel.expert) {
    throw SettingError(
        "zero.shard_ranks",
        fmt::format("differs from parallel.expert = {}, whose ranks are the shard group; remove it",
                    job.parallel.expert));
  }
  if (!job.optimizer.freeze_step) return;
  for (const auto& [key, size] : {std::pair{"parallel.tensor", job.parallel.tensor},
                                  std::pair{"parallel.pipeline", job.parallel.pipeline},
                                  std::pair{"parallel.expert", job.parallel.expert}}) {
    if (size > 1)
      throw SettingError(key,
                         "splits the model, which 1-bit Adam needs whole on every rank; use 1, or adamw");
  }
}

}  // namespace lockstep::input
