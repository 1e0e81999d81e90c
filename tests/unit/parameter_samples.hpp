#pragma once

#include <regex>
#include <string>
#include <utility>
#include <vector>

#include "input/parameters.hpp"

// What the tests of the parameter file share.
namespace lockstep::input {

using Arguments = std::vector<std::string>;
using Table = std::vector<std::pair<std::string, std::string>>;

// Eleven lines, with only the required keys.
inline const std::string kMinimal = R"([model]
layers = 2
hidden = 12
heads = 3
sequence = 16
[data]
path = corpus
[train]
steps = 1000
[optimizer]
lr = 1e-3
)";

// Every key, at a value that no other key of its type has, and off its default where it can be.
inline const std::string kComplete = R"([model]
family = gpt   # the only one
layers = 2
hidden = 12
heads = 3
ffn_hidden = 20
sequence = 16
vocabulary = 300
dropout = 0.1
attention_dropout = 0.2
init_std = 0.03
norm_epsilon = 1e-6

[data]
path = "my data/#1; new"
split = 90,9.5,0.5
order = stream
tokenizer = gpt2/

[train]
steps = 200000
global_batch = 24
micro_batch = 4
precision = fp32
recompute = full
seed = 9223372036854775807
reproducible = true
eval_every = 50
eval_batches = 5

[optimizer]
type = adamw
lr = 1.5e-4
min_lr = 1e-5
schedule = inverse-square-root
warmup_steps = 3200
decay_steps = 320000
beta1 = 0.8
beta2 = 0.95
epsilon = 1e-9
weight_decay = 0.05
clip = 0.7

[zero]
stage = 1
offload = none

[parallel]
tensor = 1
pipeline = 1

[run]
dir = runs/größe-😀
log_every = 7
save_every = 500
keep = 6
keep_every = 50000
walltime = 11:55:00
stop_after = 600
hang_timeout = 90s
instruction_set = avx2
resume_from = old/step-00000100.h5
allow_changes = optimizer.lr, train.seed
)";

inline Parameters load(const std::string& text, const Arguments& overrides = {}) {
  return {text, "in/a.ini", overrides};
}

inline Job job_with(const std::string& line) { return load(kMinimal + line).job(); }

template <class Function>
std::string error_from(Function function) {
  try {
    function();
  } catch (const InputError& error) {
    return error.what();
  }
  return "no error";
}

inline std::string error_of(const std::string& text, const Arguments& overrides = {}) {
  return error_from([&] { load(text, overrides); });
}

inline std::string replaced(const std::string& text, const char* pattern, const char* replacement) {
  return std::regex_replace(text, std::regex(pattern), replacement);
}

}  // namespace lockstep::input
