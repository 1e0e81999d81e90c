#include "infer/weights.hpp"

#include <atomic>

namespace lockstep::infer {
namespace {

// Each tensor begins on a cache line.
Index bytes_of(const model::Parameter& parameter, Precision precision) {
  return round_up(parameter.size() * bytes_per_element(precision), 64);
}

struct Piece {
  model::ParameterId parameter;
  Range rows;
};

}  // namespace

Index Weights::bytes(const model::ParameterList& parameters, Precision precision) {
  Index total = 0;
  for (model::ParameterId id = 0; id < parameters.count(); ++id) total += bytes_of(parameters[id], precision);
  return total;
}

Weights::Weights(const model::ParameterList& parameters, Precision precision, const ReadElements& read)
    : allocation_("infer::weights", bytes(parameters, precision)) {
  constexpr Index kPieceBytes = Index{4} << 20;
  std::vector<Piece> pieces;
  std::byte* next = allocation_.memory().data;
  for (model::ParameterId id = 0; id < parameters.count(); ++id) {
    const Index rows = parameters[id].rows();
    const Index cols = parameters[id].cols();
    tensors_.push_back(dense_tensor(next, precision, rows, cols));
    next += bytes_of(parameters[id], precision);
    const Index length = ceil_div(kPieceBytes, cols * bytes_per_element(precision));
    for (Index piece = 0; piece < ceil_div(rows, length); ++piece) {
      pieces.push_back({id, piece_of(rows, length, piece)});
    }
  }

  std::atomic<Index> taken = 0;
  ops::run_on_host_threads("infer::load", ops::thread_count(), [&](Index /*thread*/) {
    std::vector<std::byte> staged;
    for (Index number = taken++; number < std::ssize(pieces); number = taken++) {
      const auto [id, rows] = pieces[number];
      const Tensor to = tensors_[id].slice_rows(rows);
      const Index size = to.rows * to.cols * bytes_per_element(precision);
      if (std::ssize(staged) < size) staged.resize(size);
      read(parameters[id], {rows.begin * to.cols, rows.end * to.cols}, staged.data());
      ops::copy_bytes_to_device(staged.data(), to.data, size);
    }
  });
}

}  // namespace lockstep::infer
