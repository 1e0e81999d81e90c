#include "infer/weights.hpp"

#include <atomic>

namespace lockstep::infer {
namespace {

// Each tensor begins on a cache line.
Index room_for(const model::Parameter& parameter, Precision precision) {
  return round_up(matrix_bytes(parameter.quantised.value_or(precision), parameter.rows(), parameter.cols()),
                  64);
}

struct Piece {
  model::ParameterId parameter;
  Range elements;
};

}  // namespace

Index Weights::bytes(const model::ParameterList& parameters, Precision precision) {
  Index total = 0;
  for (const model::Parameter& parameter : parameters) total += room_for(parameter, precision);
  return total;
}

Weights::Weights(const model::ParameterList& parameters, Precision precision, const model::ReadWeights& read)
    : allocation_("infer::weights", bytes(parameters, precision)) {
  constexpr Index kPieceBytes = Index{4} << 20;
  std::vector<Piece> pieces;
  std::byte* next = allocation_.memory().data;
  for (model::ParameterId id = 0; id < parameters.count(); ++id) {
    const model::Parameter& parameter = parameters[id];
    const Precision type = parameter.quantised.value_or(precision);
    tensors_.push_back(dense_tensor(next, type, parameter.rows(), parameter.cols()));
    next += room_for(parameter, precision);
    const Index elements = model::elements_in_memory(parameter);
    const Index length =
        round_up(kPieceBytes, matrix_bytes(type, kPanelRows, parameter.cols())) / bytes_per_element(type);
    for (Index piece = 0; piece < ceil_div(elements, length); ++piece)
      pieces.push_back({id, piece_of(elements, length, piece)});
  }

  std::atomic<Index> taken = 0;
  ops::run_on_host_threads("infer::load", ops::thread_count(), [&](Index /*thread*/) {
    std::vector<std::byte> staged;
    for (Index number = taken++; number < std::ssize(pieces); number = taken++) {
      const auto [id, elements] = pieces[number];
      const Tensor& to = tensors_[id];
      const Index each = bytes_per_element(to.precision);
      if (std::ssize(staged) < elements.size() * each) staged.resize(elements.size() * each);
      model::load_weights(read, parameters[id], elements, to.precision, staged.data());
      ops::copy_bytes_to_device(staged.data(), to.data + elements.begin * each, elements.size() * each);
    }
  });
}

}  // namespace lockstep::infer
