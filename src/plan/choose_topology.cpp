#include "plan/choose_topology.hpp"

#include <vector>

#include "comm/transport.hpp"
#include "core/host.hpp"
#include "core/quantity.hpp"
#include "ops/gpu.hpp"

namespace lockstep::plan {

comm::Topology choose_topology(const comm::Communicator& ranks, const Job& job, const Log& log) {
  if (!job.run.shared_memory) return {ranks.size(), 1};
  return share_if_room(
      ranks, [&](const comm::Topology& hosts) { return Plan(job, hosts, ranks.rank()).message_memory(); },
      [&](const std::string& note) { log.line("note     {}", note); });
}

comm::Topology share_if_room(const comm::Communicator& ranks,
                             const std::function<comm::MessageMemory(const comm::Topology&)>& memory_on,
                             const std::function<void(const std::string&)>& note) {
  comm::Topology apart(ranks.size(), 1);
  comm::Topology hosts = comm::topology_of(ranks);
  if (ops::target != ops::Target::cpu || !hosts.shares_memory()) return apart;

  struct Need {
    Index own;
    Index room;
  };
  const comm::MessageMemory memory = memory_on(hosts);
  const std::vector<Need> needs = ranks.all_gather(
      Need{comm::Transport::window_bytes(memory), comm::room_for_windows()}, "the others' plans");
  for (int node = 0; node < hosts.nodes(); ++node) {
    const Range members = hosts.members(node);
    Index needed = memory.common;
    for (Index rank = members.begin; rank < members.end; ++rank) needed += needs[rank].own;
    const Index room = needs[members.begin].room;
    if (members.size() == 1 || needed <= room) continue;
    note(
        fmt::format("/dev/shm on {} has room for {} of the {} that its ranks would share, so all messages go "
                    "through MPI, which is slower and gives the same bits",
                    ranks.broadcast(host_name(), static_cast<int>(members.begin), "a host's name"),
                    format_bytes(room), format_bytes(needed)));
    return apart;
  }
  return hosts;
}

}  // namespace lockstep::plan
