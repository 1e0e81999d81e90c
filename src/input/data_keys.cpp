#include "input/sections.hpp"

namespace lockstep::input {

std::vector<Key> data_keys(Targets& targets) {
  using enum OnResume;
  data::Settings& data = targets.job.data;

  // clang-format off
  return {
    {"data.path", dataset_path(data.path), required(), free,
     "The dataset's prefix: its files are PREFIX.bin and PREFIX.idx."},
    {"data.split", split(data.split), is("949,50,1"), guarded,
     "Shares of the data for training, validation and test; missing ones are 0."},
    {"data.order", choice(data.order, {"stream"}, {"megatron"}), is("stream"), guarded,
     "The order of samples: stream visits the windows in a fresh permutation each epoch."},
    {"data.tokenizer", path(data.tokenizer), unset(), free,
     "The tokenizer of a dataset without PREFIX.json; model.vocabulary alone will do too."},
  };
  // clang-format on
}

}  // namespace lockstep::input
