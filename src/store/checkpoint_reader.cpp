#include "store/checkpoint_reader.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <string_view>

#include "core/error.hpp"
#include "store/read_at.hpp"

namespace lockstep::store {
namespace {

constexpr std::string_view kAwaitedRead = "a checkpoint to be read";

// Communicator::agree, where Damage stays Damage. Any other error on any rank comes first, so that a file is
// never blamed for a failing file system.
template <class Work>
void agree_on_damage(const comm::Communicator& ranks, Work work) {
  std::exception_ptr damage;
  ranks.agree(kAwaitedRead, [&] {
    try {
      work();
    } catch (const Damage&) {
      damage = std::current_exception();
    }
  });
  try {
    ranks.agree(kAwaitedRead, [&] {
      if (damage) std::rethrow_exception(damage);
    });
  } catch (const std::runtime_error& shared) {
    throw Damage(shared.what());
  }
}

std::shared_ptr<const File> open_on_all(const comm::Communicator& ranks, const std::filesystem::path& path) {
  std::shared_ptr<const File> file;
  ranks.agree(kAwaitedRead, [&] { file = std::make_shared<File>(path, O_RDONLY); });
  return file;
}

void read_run(const StoredMatrix& stored, Index first, std::span<float> to) {
  if (stored.precision == Precision::fp32)
    return read_at(*stored.file, stored.offset + first * Index{sizeof(float)}, std::as_writable_bytes(to));
  const StoredMatrix one_row{stored.file, stored.offset, stored.precision, 1, stored.rows * stored.cols};
  read_block(one_row, 0, first, row_of({to.data(), std::ssize(to)}));
}

Checksum load_part(const StoredMatrix& stored, const ShardedTensor& tensor, std::span<float> buffer) {
  Checksum sum = 0;
  for (Index first = tensor.owned.begin; first < tensor.owned.end; first += std::ssize(buffer)) {
    const std::span<float> piece = buffer.first(std::min(std::ssize(buffer), tensor.owned.end - first));
    tensor.held.for_each_run({first, first + std::ssize(piece)}, [&](Range run, Index in_file) {
      const std::span<float> values = piece.subspan(run.begin - first, run.size());
      read_run(stored, in_file, values);
      if (!tensor.is_copy) sum += checksum(in_file, values);
    });
    tensor.write(first, piece);
  }
  return sum;
}

}  // namespace

CheckpointReader::CheckpointReader(const comm::Communicator& ranks, const std::filesystem::path& path,
                                   FileKind kind)
    : ranks_(ranks), file_(open_on_all(ranks, path)) {
  // Each rank on its own: HDF5's collective metadata reads can hang when they meet damage.
  agree_on_damage(ranks_, [&] { contents_ = read_contents(*file_, kind); });
}

StoredMatrix CheckpointReader::matrix_of(const StoredTensor& tensor) const {
  const std::span shape(tensor.shape);
  if (shape.empty()) return {file_, tensor.offset, tensor.precision, 1, 1};
  return {file_, tensor.offset, tensor.precision, shape.front(), element_count(shape.subspan(1))};
}

std::vector<const StoredTensor*> CheckpointReader::find(const ShardedState& state) const {
  std::map<std::string_view, const StoredTensor*> by_path;
  for (const StoredTensor& stored : tensors()) by_path[stored.path] = &stored;

  std::vector<const StoredTensor*> found;
  for (const ShardedTensor& tensor : state) {
    const StoredTensor* stored = by_path[tensor.path];
    if (stored == nullptr || stored->shape != tensor.shape) {
      throw InputError(fmt::format("{} has no tensor /{} of shape [{}]; use the model that it was saved from",
                                   file_->path().string(), tensor.path, fmt::join(tensor.shape, ", ")));
    }
    found.push_back(stored);
  }
  return found;
}

void CheckpointReader::load(const ShardedState& state) const {
  std::vector<const StoredTensor*> stored;
  std::vector<Checksum> parts(state.size());
  agree_on_damage(ranks_, [&] {
    stored = find(state);
    std::vector<float> buffer(kBufferElements);
    for (std::size_t t = 0; t < state.size(); ++t)
      parts[t] = load_part(matrix_of(*stored[t]), state[t], buffer);
  });

  const std::vector<Checksum> sums = combine(ranks_, parts);
  agree_on_damage(ranks_, [&] {
    for (std::size_t t = 0; t < state.size(); ++t) {
      if (sums[t] != stored[t]->checksum) throw Damage("/" + state[t].path + " does not match its checksum");
    }
  });
}

void CheckpointReader::verify() const {
  ShardedState discarded;
  for (const StoredTensor& stored : tensors()) {
    discarded.push_back({.path = stored.path,
                         .shape = stored.shape,
                         .owned = share_of(element_count(stored.shape), ranks_.size(), ranks_.rank()),
                         .write = [](Index /*first*/, std::span<const float> /*from*/) {}});
  }
  load(discarded);
}

}  // namespace lockstep::store
