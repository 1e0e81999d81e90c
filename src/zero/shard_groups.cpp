#include "zero/shard_groups.hpp"

namespace lockstep::zero {

ShardGroups::ShardGroups(const comm::Communicator& ranks, comm::Transport& transport,
                         const Sharding& sharding)
    : mesh_(sharding.mesh()) {
  for (const Level level : {Level::replicas, Level::group, Level::node}) {
    const bool is_node = level == Level::node;
    if (is_node ? !mesh_.nodes().shares_memory() : mesh_.size(level) == 1) continue;
    // Ranks are peers if they differ at this level alone.
    const int node = mesh_.nodes().node_of(ranks.rank());
    const int first_node = node - mesh_.rank(level) * (is_node                 ? 0
                                                       : level == Level::group ? 1
                                                                               : mesh_.size(Level::group));
    const int rail = is_node ? 0 : mesh_.rank(Level::node);
    const comm::Communicator peers = ranks.split(rail * mesh_.nodes().nodes() + first_node);
    if (is_node ? peers.size() == 1 : !mesh_.is_owner()) continue;
    levels_[static_cast<int>(level)] = &transport.collectives(peers, sharding.settings().buckets, !is_node);
    inboxes_[static_cast<int>(level)] = transport.allocate("zero::inbox", sharding.inbox_bytes(level));
  }
}

comm::Request ShardGroups::start_sum(Level level, const Shards& shards, const Piece& values,
                                     ops::Summand type) const {
  if (at(level) == nullptr || !shards.spans(level)) return {};
  return at(level)->start(comm::ExactReduceScatter{values.row(shards.range(whole_at(level))), type,
                                                   shards.partition(level),
                                                   inboxes_[static_cast<int>(level)]});
}

Gather::Gather(const ShardGroups& groups, const Shards& shards, Placement from, const Piece& mine,
               Placement to, const Piece& whole)
    : groups_(&groups),
      shards_(&shards),
      mine_(mine),
      whole_(whole),
      levels_{static_cast<int>(from), static_cast<int>(to)} {
  if (shards.range(Placement::replicated).empty()) levels_ = {};  // another stage's
  if (next_level() < levels_.end) {
    start_next_level("");
  } else if (const Range own = shards.range(from); !own.empty() && mine.at(own).data != whole.at(own).data) {
    ops::copy(mine.at(own), whole.at(own));
  }
}

// A rank on no rail keeps pace with its neighbours, since they must start the node's collectives in one
// order.
int Gather::next_level() const {
  int level = static_cast<int>(levels_.begin);
  while (level < levels_.end && !shards_->spans(static_cast<Level>(level))) ++level;
  return level;
}

void Gather::start_next_level(std::string_view awaited) {
  if (running_ != nullptr) running_->wait(request_, awaited);
  const auto level = static_cast<Level>(next_level());
  levels_.begin = static_cast<int>(level) + 1;
  running_ = groups_->at(level);
  if (running_ != nullptr) {
    request_ = running_->start(comm::AllGather{mine_.row(shards_->range(part_at(level))),
                                               whole_.row(shards_->range(whole_at(level))),
                                               shards_->partition(level)});
  }
  mine_ = whole_;
}

void Gather::advance(std::string_view awaited) {
  if (next_level() < levels_.end && static_cast<Level>(next_level()) != Level::node)
    start_next_level(awaited);
}

void Gather::wait_to_read(std::string_view awaited) {
  while (next_level() < levels_.end) start_next_level(awaited);
  if (running_ != nullptr) running_->wait_to_read(request_, awaited);
}

void Gather::wait(std::string_view awaited) {
  wait_to_read(awaited);
  if (running_ != nullptr) running_->wait(request_, awaited);
}

}  // namespace lockstep::zero
