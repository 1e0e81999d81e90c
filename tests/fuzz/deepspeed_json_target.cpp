// Links: src/megatron/given.cpp src/megatron/hjson.cpp src/megatron/options.cpp
// Links: src/megatron/*_table.cpp src/input/text.cpp src/input/values.cpp src/core/*.cpp
// Links: src/text/encoding.cpp -licuuc
#include "fuzz/target.hpp"
#include "input/text.hpp"
#include "megatron/given.hpp"

namespace lockstep::testing {
namespace {

std::vector<std::string> seeds() {
  return {
      R"({"train_batch_size": 8, "fp16": {"enabled": "auto", "loss_scale": 0}, "_mine": [[1], {"a": null}],
"optimizer": {"type": "AdamW", "params": {"betas": [0.9, 0.95]}}, "tensorboard": {"job_name": "\ud83d\ude00\n"}})",
      R"(# Hjson
zero_optimization: {stage: 3, reduce_bucket_size: 5e8, /* twice */ stage: 2,
  offload_param: {
    device: nvme
  }, offload_param: {nvme_path: '/scratch'}
}
csv_monitor: {job_name: '''
  long''',}
)"};
}

void read(std::string_view bytes) {
  megatron::Problems problems;
  megatron::Given given({}, problems);
  for (const std::string& note : given.add_json(bytes, "fuzz.json", problems))
    require(input::is_printable(note), "a note is one line of text");
  for (const std::string& problem : problems.all())
    require(problem.starts_with("fuzz.json:") && input::is_printable(problem),
            "a problem is one line, with its file");
  for (const megatron::Item& item : given.items()) {
    require(!item.values.empty() && item.row != nullptr, "a key has a value and a row");
    require(item.citation.starts_with("fuzz.json:") && input::is_printable(item.citation),
            "a key is cited in one line, with its file");
  }
  problems.throw_if_any();
}

const FuzzTarget kTarget("deepspeed_json", seeds, read);

}  // namespace
}  // namespace lockstep::testing
