#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "check/checks.hpp"
#include "comm/transport.hpp"
#include "core/quantity.hpp"
#include "core/random.hpp"
#include "core/stopwatch.hpp"
#include "ops/gpu.hpp"
#include "ops/stream.hpp"

namespace lockstep::check {
namespace {

using Word = std::uint64_t;

Word word_of(int from, int to, Index number) { return RandomKey(from).at(to).at(number).bits(); }

struct Exchange {
  double seconds;
  Index wrong_sender;  // -1 if all arrived whole
};

// Every rank sends every other `words` words of its own, as for a gradient.
Exchange exchange(const comm::Communicator& ranks, Index words) {
  std::vector<Word> outbox(words * ranks.size());
  std::vector<Word> inbox(outbox.size());
  for (Index i = 0; i < std::ssize(outbox); ++i) outbox[i] = word_of(ranks.rank(), i / words, i % words);
  const auto part_of = [words](std::vector<Word>& box, int peer) {
    return std::as_writable_bytes(std::span(box).subspan(peer * words, words));
  };
  Exchange result{.wrong_sender = -1};
  // The first one also makes the connections.
  for (int repeat = 0; repeat < 2; ++repeat) {
    ranks.barrier("the start of an exchange");
    const Stopwatch watch;
    comm::Pending pending;
    for (int distance = 1; distance < ranks.size(); ++distance) {
      const int peer = (ranks.rank() + distance) % ranks.size();
      ranks.receive(part_of(inbox, peer), peer, /*tag=*/0, pending);
      ranks.send(part_of(outbox, peer), peer, /*tag=*/0, pending);
    }
    pending.wait("test messages");
    result.seconds = watch.seconds();
  }
  for (Index i = 0; i < std::ssize(inbox); ++i) {
    const int from = static_cast<int>(i / words);
    if (from != ranks.rank() && inbox[i] != word_of(from, ranks.rank(), i % words))
      result.wrong_sender = from;
  }
  return result;
}

bool small_collectives_work(const comm::Communicator& ranks) {
  const int last = ranks.size() - 1;
  const std::vector<Word> gathered = ranks.all_gather(word_of(ranks.rank(), 0, 0), "a test gather");
  bool right =
      ranks.broadcast(std::to_string(ranks.rank()), last, "a test broadcast") == std::to_string(last);
  right &= ranks.max(ranks.rank(), "a test reduction") == last;
  for (int rank = 0; rank <= last; ++rank) right &= gathered[rank] == word_of(rank, 0, 0);
  return !ranks.any(!right, "the others' verdicts");
}

}  // namespace

Findings messages(const comm::Communicator& ranks) {
  if (ranks.size() == 1)
    return {.facts = {"one rank sends none; start it with the launcher and the ranks of a real job"}};
  constexpr std::string_view kRemedy =
      "run with the MPI library that the program was built with, and if that is so, tell the site";
  Findings findings;
  if (!small_collectives_work(ranks))
    findings.faults.push_back(fmt::format("a collective gave a wrong result; {}", kRemedy));

  constexpr Index kWordsPerRank = Index{4} << 20;
  for (const Index words : {Index{1}, ceil_div(kWordsPerRank, ranks.size())}) {
    const std::vector<Exchange> all = ranks.all_gather(exchange(ranks, words), "the others' exchanges");
    const double seconds = std::ranges::max(all, {}, &Exchange::seconds).seconds;
    const Index sent = (ranks.size() - 1) * words * Index{sizeof(Word)};
    findings.facts.push_back(
        words == 1 ? fmt::format("a word from every rank to every other: {:.0f} us", 1e6 * seconds)
                   : fmt::format("{} from each rank: {}/s a rank", format_bytes(sent),
                                 format_bytes(sent / seconds)));
    const auto wrong =
        std::ranges::find_if(all, [](const Exchange& theirs) { return theirs.wrong_sender >= 0; });
    if (wrong != all.end()) {
      findings.faults.push_back(fmt::format("a message from rank {} to rank {} arrived changed; {}",
                                            wrong->wrong_sender, wrong - all.begin(), kRemedy));
    }
  }
  return findings;
}

Findings gpu_messages(const comm::Communicator& ranks, const plan::Machine& machine) {
  // No number of ranks divides it evenly.
  const Index count = (machine.target() == ops::Target::gpu ? 1 << 24 : 1 << 15) + 3;
  const comm::Topology apart(ranks.size(), 1);
  comm::Transport transport(ranks, apart, {}, machine.kernels());
  const Vector<float> values =
      vector_of<float>(transport.allocate("check::values", count * Index{sizeof(float)}));
  const Memory scratch =
      transport.allocate("check::scratch", comm::scratch_bytes(apart, ranks.rank(), count, Precision::fp32));
  comm::Collectives& collectives = transport.collectives(ranks);

  // Element i is (i mod 251) + rank, so every sum is exact.
  std::vector<float> host(count);
  double seconds = 0;
  const auto gives = [&](const auto& operands, Index factor, Index term) {
    for (Index i = 0; i < count; ++i) host[i] = static_cast<float>(i % 251 + ranks.rank());
    ops::copy_to_device(host.data(), values);
    ranks.barrier("the start of a test");
    const Stopwatch watch;
    collectives.wait(collectives.start(operands), "test messages");
    ops::wait_for_kernels();
    seconds = watch.seconds();
    ops::copy_to_host(values, host.data());
    bool right = true;
    for (Index i = 0; i < count; ++i) right &= host[i] == static_cast<float>(factor * (i % 251) + term);
    return !ranks.any(!right, "the others' verdicts");
  };
  const int last = ranks.size() - 1;
  bool right = gives(comm::Broadcast{row_of(values), last}, 1, last);
  // The first one also makes the connections.
  for (int repeat = 0; repeat < 2; ++repeat)
    right &= gives(comm::Allreduce{row_of(values), scratch}, ranks.size(), Index{last} * ranks.size() / 2);

  Findings findings{.facts = {fmt::format("a sum of {} over {} took {:.2f} ms", format_bytes(4 * count),
                                          counted(ranks.size(), "rank"), 1e3 * seconds)}};
  if (!right)
    findings.faults.emplace_back("messages between GPUs arrive damaged; try LOCKSTEP_GPU_MESSAGES=staged");
  return findings;
}

}  // namespace lockstep::check
