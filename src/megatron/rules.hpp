#pragma once

#include <map>
#include <string>

#include "megatron/draft.hpp"
#include "megatron/given.hpp"

// What the tables cannot say: options that mean something only together, upstream's defaults, and its traps.
// The rules run in this order, after each row that names a key has set it. A rule that throws InputError does
// not stop the later ones, which therefore give up if a key that they need is missing.
namespace lockstep::megatron {

struct Work {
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
};

// Whether the key has been set. If none of `flags` was even written, that is a problem.
bool require(Work& work, std::string_view key, std::string_view flags);

void translate_directories(Work& work);
void translate_model(Work& work);
void translate_batch(Work& work);
void translate_length(Work& work);
void translate_saving(Work& work);
void translate_precision(Work& work);
void translate_optimizer(Work& work);
void translate_schedule(Work& work);
void translate_layout(Work& work);
void translate_messages(Work& work);
void translate_offload(Work& work);
void translate_logs(Work& work);
void translate_data(Work& work);
void translate_tokenizer(Work& work);  // late, as it reads the most
void refuse_ambiguities(Work& work);

}  // namespace lockstep::megatron
