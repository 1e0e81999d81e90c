#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <exception>
#include <initializer_list>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "app/commands.hpp"
#include "app/target.hpp"
#include "batch/launcher.hpp"
#include "batch/signals.hpp"
#include "comm/world.hpp"
#include "core/error.hpp"
#include "input/text.hpp"

namespace lockstep::app {
namespace {

struct Command {
  std::string_view name;
  std::string_view summary;
  void (*run)(const Invocation&);
  bool takes_gpu = false;
  bool catches_signals = false;
};

const std::initializer_list<Command> kCommands = {
    {"prepare", "turn text or JSON Lines into a dataset", prepare},
    {"train", "train a model, or resume its run", train, /*takes_gpu=*/true, /*catches_signals=*/true},
    {"pretrain_gpt", "the same, from Megatron-DeepSpeed's flags and JSON", pretrain_gpt, /*takes_gpu=*/true,
     /*catches_signals=*/true},
    {"plan", "predict a job's memory, traffic and time, and find the layouts that fit", plan},
    {"eval", "measure a model's loss on a dataset", eval, /*takes_gpu=*/true},
    {"generate", "continue a text, or a file of prompts", generate, /*takes_gpu=*/true},
    {"export", "write a model as a Hugging Face directory", export_model},
    {"inspect", "describe and verify a run, a checkpoint, a model or a dataset", inspect},
    {"check", "test a cluster: ranks, messages, files and training", check, /*takes_gpu=*/true},
};

const Command* find_command(std::string_view name) {
  const auto* command = std::ranges::find(kCommands, name, &Command::name);
  return command == kCommands.end() ? nullptr : command;
}

const Command& command_named(std::string_view name) {
  if (const Command* command = find_command(name)) return *command;
  std::vector<std::string_view> names;
  for (const Command& command : kCommands) names.push_back(command.name);
  const auto meant = input::nearest(name, names);
  throw InputError(
      fmt::format("`{}` is not a command; {}", input::excerpt(name),
                  meant ? fmt::format("did you mean {}?", *meant) : "`lockstep --help` lists them"));
}

void print_usage(const Log& log) {
  log.line("Lockstep trains transformer models on HPC clusters.\n");
  log.line("Usage: [mpiexec -n RANKS] lockstep COMMAND [ARGUMENTS]\n");
  for (const Command& command : kCommands) log.line("  {:<14}{}", command.name, command.summary);
  log.line("\n`lockstep COMMAND --help` describes a command, and `lockstep --version` this build.");
}

void run(const comm::Communicator& ranks, const std::vector<std::string>& words) {
  const Log log(ranks.is_root());
  if (words.empty()) throw InputError("no command given; `lockstep --help` lists them");
  const std::string& name = words.front();
  if (name == "help" && words.size() > 1) return command_named(words[1]).run({ranks, log, {"--help"}});
  if (name == "--help" || name == "-h" || name == "help") return print_usage(log);
  if (name == "--version") return print_version(log);
  command_named(name).run({ranks, log, {words.begin() + 1, words.end()}});
}

}  // namespace
}  // namespace lockstep::app

int main(int argc, char** argv) {
  const auto* command = lockstep::app::find_command(argc > 1 ? argv[1] : "");
  if (command != nullptr && command->catches_signals) lockstep::batch::hold_stop_signals();
  std::vector<std::string> words(argv + 1, argv + argc);
  const bool takes_gpu = command != nullptr && command->takes_gpu;
  const auto target_error = takes_gpu ? lockstep::app::choose_target(words, argv) : std::nullopt;
  const lockstep::comm::World world;
  if (const auto mismatch = lockstep::batch::find_launcher_mismatch(world.ranks())) {
    if (mismatch->first_copy) lockstep::comm::print_error(mismatch->message);
    // A launcher kills all copies when one fails, so the others leave the first time to print.
    if (!mismatch->first_copy) std::this_thread::sleep_for(std::chrono::seconds(2));
    return 2;
  }
  try {
    if (takes_gpu) lockstep::app::agree_on_target(world.ranks(), target_error);
    lockstep::app::run(world.ranks(), words);
    return 0;
  } catch (const std::exception& error) {
    const int status = dynamic_cast<const lockstep::InputError*>(&error) != nullptr ? 2 : 1;
    world.report_failure(error.what(), status);
    return status;
  }
}
