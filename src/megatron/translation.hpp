#pragma once

#include <string>
#include <vector>

#include "plan/job.hpp"

// From the command line of Megatron-DeepSpeed's pretrain_gpt.py to the keys of a parameter file.
namespace lockstep::megatron {

struct Translation {
  // As Parameters takes them: --section.key=value, and for each, what the user wrote.
  std::vector<std::string> overrides;
  std::vector<std::string> citations;
  std::vector<std::string> notes;  // on what has no effect here, and on upstream's traps
  bool prefers_gpus = false;
};

// Reads the JSON, the tokenizer and the directories that `words` name, and changes nothing. So that all ranks
// agree on what is there, one of them should call it. Throws one InputError for all that is wrong.
Translation translate(const std::vector<std::string>& words, int ranks);

// What surprises people in the schedule that the flags gave.
std::vector<std::string> notes_on_schedule(const Job& job);

// A message that speaks of keys, with the flags that set them in their place.
std::string with_flag_names(std::string message);

}  // namespace lockstep::megatron
