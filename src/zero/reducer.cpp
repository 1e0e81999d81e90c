#include "zero/reducer.hpp"

#include "zero/one_bit_adam.hpp"
#include "zero/ordered_sum.hpp"

namespace lockstep::zero {

const ReducerKind& reducer_for(const optim::Settings& optimizer) {
  return optimizer.type == optim::Rule::one_bit_adam ? kOneBitAdam : kOrderedSum;
}

}  // namespace lockstep::zero
