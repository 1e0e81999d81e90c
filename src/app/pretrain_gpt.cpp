#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <sstream>
#include <utility>

#include "app/target.hpp"
#include "app/train.hpp"
#include "core/error.hpp"
#include "megatron/options.hpp"
#include "megatron/translation.hpp"

namespace lockstep::app {
namespace {

constexpr std::string_view kPretrainUsage =
    R"(Usage: [mpiexec -n RANKS] lockstep pretrain_gpt FLAGS... [--section.key=value ...] [--print-input] [--gpu]

Runs a job of Megatron-DeepSpeed's pretrain_gpt.py, or resumes it from --save. Its flags and DeepSpeed's JSON
become the keys of `lockstep train`, which can be given too, and then stand. --print-input prints them as a
parameter file, and does not train. A * below matches anything. The nccl backend, the default, takes GPUs
if there are any; with --gpu it is an error if there are none.
)";

void broadcast(const comm::Communicator& ranks, std::vector<std::string>& words) {
  std::string joined;
  for (const std::string& word : words) joined += word + '\0';
  std::istringstream received(ranks.broadcast(joined, 0, "the job's settings"));
  words.clear();
  for (std::string word; std::getline(received, word, '\0');) words.push_back(word);
}

// Only the root has the notes.
megatron::Translation translate_on_root(const Invocation& invocation) {
  const comm::Communicator& ranks = invocation.ranks;
  megatron::Translation translation;
  ranks.on_root("the job's flags to be read",
                [&] { translation = megatron::translate(invocation.arguments, ranks.size()); });
  broadcast(ranks, translation.overrides);
  broadcast(ranks, translation.citations);
  translation.prefers_gpus = ranks.any(translation.prefers_gpus, "the job's settings");
  return translation;
}

// torchrun and deepspeed start processes that MPI does not connect. Each would train alone.
void refuse_python_launchers(const comm::Communicator& ranks) {
  const char* const world_size = std::getenv("WORLD_SIZE");
  if (ranks.size() > 1 || world_size == nullptr || std::getenv("LOCAL_RANK") == nullptr) return;
  if (std::string_view(world_size) == "1") return;
  throw InputError(
      fmt::format("this is one of {0} processes of PyTorch's launcher, and MPI sees it alone; use mpiexec -n "
                  "{0}, or srun",
                  world_size));
}

// If there were a GPU, main would have handed over.
void note_missing_gpu(const Log& log) {
  log.line("note     the nccl backend asks for GPUs, but THE JOB RUNS ON THE CPU, with AdamW as on a GPU: {}",
           find_gpu_problem().value_or("the GPU program did not start"));
}

}  // namespace

void pretrain_gpt(const Invocation& invocation) {
  const Log& log = invocation.log;
  const auto given = [&](std::string_view flag) {
    return std::ranges::count(invocation.arguments, flag) > 0;
  };
  if (given("--help") || given("-h")) return log.line("{}\n{}", kPretrainUsage, megatron::option_help());
  refuse_python_launchers(invocation.ranks);

  const megatron::Translation translation = translate_on_root(invocation);
  try {
    TrainingInput settled =
        settle_input(invocation, "", "pretrain_gpt", translation.overrides, translation.citations);
    const bool only_prints = given("--print-input");
    for (const auto& notes : {translation.notes, megatron::notes_on_schedule(settled.parameters.job())}) {
      for (const std::string& note : notes) log.line("{}{}", only_prints ? "# " : "note     ", note);
    }
    if (only_prints) return log.line("\n{}", settled.parameters.effective_text());
    if (translation.prefers_gpus && invocation.target == ops::Target::cpu) note_missing_gpu(log);
    run_training(invocation, std::move(settled));
  } catch (const InputError& error) {
    throw InputError(megatron::with_flag_names(error.what()));
  }
}

}  // namespace lockstep::app
