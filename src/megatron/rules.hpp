#pragma once

#include <map>
#include <string>

#include "megatron/draft.hpp"
#include "megatron/given.hpp"

// What the tables cannot say: options that mean something only together, upstream's defaults, and its traps.
// The rules run in this order, after each row that names a key has set it. A rule that throws InputError does
// not stop the later ones, which therefore give up if a key that they need is missing.
namespace lockstep::megatron {

struct Rules {
  const Given& given;
  Draft& draft;
  Problems& problems;
  int ranks;
  // The input.ini of the run that this job continues, by key. Empty for a new run.
  std::map<std::string, std::string, std::less<>> resumed;
  bool names_directory = false;  // as --save or run.dir

  bool with_deepspeed() const { return given.find("--deepspeed --deepspeed_config") != nullptr; }
  Index tensor_ranks() const;
  Index data_ranks() const;

  // Whether the key has been set. If none of `flags` was even written, that is a problem.
  bool require(std::string_view key, std::string_view flags);

  void translate_directories();
  void translate_model();
  void translate_experts();
  void translate_batch();
  void translate_length();
  void translate_saving();
  void translate_precision();
  void translate_optimizer();
  void translate_schedule();
  void translate_layout();
  void translate_messages();
  void translate_offload();
  void translate_logs();
  void translate_data();
  void translate_tokenizer();  // late, as it reads the most
  void refuse_ambiguities();
};

}  // namespace lockstep::megatron
