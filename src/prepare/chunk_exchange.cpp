#include "prepare/chunk_exchange.hpp"

#include <algorithm>
#include <numeric>
#include <span>
#include <string>
#include <type_traits>
#include <utility>

namespace lockstep::prepare {
namespace {

constexpr int kTag = 0;
constexpr int kChunksPerThread = 8;
// Rank 0 holds a round's text and ids, and cannot read fast enough for more threads than this.
constexpr std::size_t kMostChunks = 256;
// From this many threads on, reading and writing take all the time of two.
constexpr int kManyThreads = 8;

// Items as the bytes of their parts, each vector and string after its length.
template <class Item>
class Packed {
 public:
  void put(Item& item) {
    item.each_part([&](const auto&... parts) { (put_part(parts), ...); });
  }

  bool empty() const { return taken_ == bytes_.size(); }

  Item take() {
    Item item;
    item.each_part([&](auto&... parts) { (take_part(parts), ...); });
    return item;
  }

  void send(const comm::Communicator& ranks, int to, comm::Pending& pending) {
    size_ = bytes_.size();
    ranks.send(std::as_bytes(std::span(&size_, 1)), to, kTag, pending);
    ranks.send(std::as_bytes(std::span(bytes_)), to, kTag, pending);
  }

  // Waits only for the size.
  void receive(const comm::Communicator& ranks, int from, comm::Pending& pending) {
    comm::Pending size;
    ranks.receive(std::as_writable_bytes(std::span(&size_, 1)), from, kTag, size);
    size.wait("text or its ids");
    bytes_.resize(size_);
    ranks.receive(std::as_writable_bytes(std::span(bytes_)), from, kTag, pending);
  }

 private:
  template <class Part>
  void put_part(const Part& part) {
    if constexpr (std::is_trivially_copyable_v<Part>) {
      bytes_.append(reinterpret_cast<const char*>(&part), sizeof(part));
    } else {
      put_part(part.size());
      bytes_.append(reinterpret_cast<const char*>(part.data()), std::span(part).size_bytes());
    }
  }

  template <class Part>
  void take_part(Part& part) {
    if constexpr (std::is_trivially_copyable_v<Part>) {
      taken_ += bytes_.copy(reinterpret_cast<char*>(&part), sizeof(part), taken_);
    } else {
      std::size_t size = 0;
      take_part(size);
      part.resize(size);
      taken_ += bytes_.copy(reinterpret_cast<char*>(part.data()), std::span(part).size_bytes(), taken_);
    }
  }

  std::string bytes_;
  std::size_t size_ = 0;
  std::size_t taken_ = 0;
};

}  // namespace

ChunkExchange::ChunkExchange(const comm::Communicator& ranks, int threads) : ranks_(ranks) {
  std::vector<int> workers = ranks.all_gather(threads, "the others' thread counts");
  if (std::accumulate(workers.begin(), workers.end(), 0) >= kManyThreads)
    workers[0] = std::max(workers[0] - 2, 0);
  // Rank by rank within each turn, so that a short round is spread too.
  for (int turn = 0; turn < kChunksPerThread * std::ranges::max(workers); ++turn) {
    for (int rank = 0; rank < ranks.size() && owners_.size() < kMostChunks; ++rank) {
      if (turn < kChunksPerThread * workers[rank]) owners_.push_back(rank);
    }
  }
}

std::vector<Chunk> ChunkExchange::scatter(std::vector<Chunk> all) {
  std::vector<Packed<Chunk>> packed(ranks_.is_root() ? ranks_.size() : 1);
  std::vector<Chunk> mine;
  comm::Pending pending;
  scattered_ = all.size();
  for (std::size_t chunk = 0; chunk < all.size(); ++chunk) {
    if (owners_[chunk] == 0) {
      mine.push_back(std::move(all[chunk]));
    } else {
      packed[owners_[chunk]].put(all[chunk]);
    }
  }
  for (int rank = 1; rank < std::ssize(packed); ++rank) packed[rank].send(ranks_, rank, pending);
  if (!ranks_.is_root()) packed[0].receive(ranks_, 0, pending);
  pending.wait("text to encode");
  while (!packed[0].empty()) mine.push_back(packed[0].take());
  return mine;
}

std::vector<EncodedChunk> ChunkExchange::gather(std::vector<EncodedChunk> mine) const {
  std::vector<Packed<EncodedChunk>> packed(ranks_.is_root() ? ranks_.size() : 1);
  comm::Pending pending;
  if (!ranks_.is_root()) {
    for (EncodedChunk& chunk : mine) packed[0].put(chunk);
    packed[0].send(ranks_, 0, pending);
  }
  for (int rank = 1; rank < std::ssize(packed); ++rank) packed[rank].receive(ranks_, rank, pending);
  pending.wait("encoded text");

  std::vector<EncodedChunk> all;
  auto own = mine.begin();
  for (const int owner : std::span(owners_).first(scattered_)) {
    all.push_back(owner == 0 ? std::move(*own++) : packed[owner].take());
  }
  return all;
}

}  // namespace lockstep::prepare
