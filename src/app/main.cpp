#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <exception>
#include <initializer_list>
#include <string>
#include <string_view>
#include <system_error>
#include <thread>
#include <vector>

#include "app/commands.hpp"
#include "app/target.hpp"
#include "batch/launcher.hpp"
#include "batch/signals.hpp"
#include "comm/world.hpp"
#include "core/error.hpp"
#include "core/interruption.hpp"
#include "input/text.hpp"
#include "plan/node.hpp"

namespace lockstep::app {
namespace {

// What a command is run for.
enum class Product { text, files, run };

struct Command {
  std::string_view name;
  std::string_view summary;
  void (*run)(const Invocation&);
  Product product;
  bool takes_gpu = false;
};

const std::initializer_list<Command> kCommands = {
    {"prepare", "turn text, chats or tables into a dataset", prepare, Product::files},
    {"train", "train a model, or resume its run", train, Product::run, /*takes_gpu=*/true},
    {"pretrain_gpt", "the same, from Megatron-DeepSpeed's flags and JSON", pretrain_gpt, Product::run,
     /*takes_gpu=*/true},
    {"branch", "start a run from another's checkpoint, such as a cooldown", branch, Product::run,
     /*takes_gpu=*/true},
    {"replay", "compute a run's steps again, and name the first that differs", replay, Product::text,
     /*takes_gpu=*/true},
    {"plan", "predict a job's memory, traffic and time, and find the layouts that fit", plan, Product::text},
    {"eval", "measure a model's loss on a dataset, or its score on a task", eval, Product::text,
     /*takes_gpu=*/true},
    {"generate", "continue a text, or a file of prompts", generate, Product::text, /*takes_gpu=*/true},
    {"export", "write a model as a Hugging Face directory", export_model, Product::files},
    {"inspect", "describe and verify a run, a checkpoint, a model or a dataset", inspect, Product::text},
    {"check", "test a cluster: ranks, messages, files and training", check, Product::text,
     /*takes_gpu=*/true},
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

void run(const comm::Communicator& ranks, const std::vector<std::string>& words, ops::Target target) {
  const Log log(ranks.is_root());
  if (words.empty()) throw InputError("no command given; `lockstep --help` lists them");
  const std::string& name = words.front();
  if (name == "help" && words.size() > 1) return command_named(words[1]).run({ranks, log, {"--help"}});
  if (name == "--help" || name == "-h" || name == "help") return print_usage(log);
  if (name == "--version") return print_version(log);
  command_named(name).run({ranks, log, {words.begin() + 1, words.end()}, target});
}

Product product_of(const Command* command, const std::vector<std::string>& words) {
  if (command == nullptr || only_prints(words)) return Product::text;
  const auto is_output = [](const std::string& word) {
    return word == "--output" || word.starts_with("--output=");
  };
  return command->run == generate && std::ranges::any_of(words, is_output) ? Product::run : command->product;
}

// Or else the next file to be opened would take the number, and get the log. Writing to these fails.
void fill_closed_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (::fcntl(stream, F_GETFD) < 0) ::open("/dev/null", O_RDONLY);
  }
}

// Returns the exit status.
int report(const comm::World& world, const std::exception& error) {
  // As after `| head`, which needs no message.
  const auto* const system_error = dynamic_cast<const std::system_error*>(&error);
  if (system_error != nullptr && system_error->code() == std::errc::broken_pipe && world.ranks().size() == 1)
    return 128 + SIGPIPE;
  // An interruption that has taken the command's files away has its own message.
  defer_interruption().unlock();
  const int status = dynamic_cast<const InputError*>(&error) != nullptr ? 2 : 1;
  world.report_failure(error.what(), status);
  return status;
}

int start(std::vector<std::string> words, char** argv) {
  batch::hold_stop_signals();
  fill_closed_streams();
  const Command* const command = find_command(words.empty() ? "" : words.front());
  const Product product = product_of(command, words);
  const bool takes_gpu = command != nullptr && command->takes_gpu;

  // With OMP_PROC_BIND this thread already has a single core. The GPU program, and the threads of MPI and of
  // the driver, would inherit that.
  const Processors first_place = affinity_of();
  bind_this_thread(plan::usable_processors());
  const TargetChoice choice = takes_gpu ? choose_target(words, argv) : TargetChoice{};
  batch::answer_stop_signals(product == Product::run ? batch::OnSignal::pause : batch::OnSignal::end);
  const comm::World world;
  const comm::Communicator& ranks = world.ranks();
  if (!ranks.is_root()) batch::let_first_rank_end_first();
  if (ranks.is_root() && product == Product::run) batch::keep_launcher_pipes_open();
  bind_this_thread(first_place);

  if (const auto mismatch = batch::find_launcher_mismatch(ranks)) {
    if (mismatch->first_copy) comm::print_error(mismatch->message);
    // A launcher kills all copies when one fails, so the others leave the first time to print.
    if (!mismatch->first_copy) std::this_thread::sleep_for(std::chrono::seconds(2));
    return 2;
  }
  try {
    if (takes_gpu) agree_on_target(ranks, choice);
    run(ranks, words, choice.target);
    if (product == Product::text && Log::write_error != 0)
      throw std::system_error(Log::write_error, std::generic_category(), "cannot write the output");
    return 0;
  } catch (const std::exception& error) {
    return report(world, error);
  }
}

}  // namespace
}  // namespace lockstep::app

int main(int argc, char** argv) {
  const int status = lockstep::app::start({argv + 1, argv + argc}, argv);
  // Too late for a signal to change the outcome.
  lockstep::defer_interruption().release();
  return status;
}
