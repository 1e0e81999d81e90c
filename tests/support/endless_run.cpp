#include "support/endless_run.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <stdexcept>
#include <thread>

#include "core/file.hpp"
#include "core/stopwatch.hpp"

namespace lockstep::testing {
namespace {

constexpr const char* kEndlessInput = R"([model]
layers = 1
hidden = 24
heads = 2
sequence = 16
dropout = 0.1
[data]
path = corpus
split = 8,2,0
[train]
steps = 1e9
global_batch = 3
eval_every = {}
eval_batches = 1
[optimizer]
lr = 3e-3
decay_steps = 5000
min_lr = 1e-4
[run]
log_every = 1e9
save_every = 0
)";

}  // namespace

void await(const std::string& what, const std::function<bool()>& happened, double patience) {
  for (const Stopwatch waited; !happened(); std::this_thread::sleep_for(std::chrono::milliseconds(5))) {
    if (waited.seconds() > patience) throw std::runtime_error("gave up waiting for " + what);
  }
}

EndlessRun::EndlessRun() { scratch().write("tiny.ini", fmt::format(kEndlessInput, kEvalEvery)); }

std::vector<std::string> EndlessRun::command(const std::vector<std::string>& overrides,
                                             const std::string& prelude) const {
  std::filesystem::remove_all(scratch() / "ids");
  std::filesystem::create_directory(scratch() / "ids");
  const std::string script = fmt::format(R"(rank=${{OMPI_COMM_WORLD_RANK:-${{PMI_RANK:-$SLURM_PROCID}}}}
      echo $$ >ids/new-$rank && mv ids/new-$rank ids/$rank
      {}
      exec "$@")",
                                         prelude);
  std::vector<std::string> words = {"sh",    "-c",       script,         "sh", LOCKSTEP_PROGRAM,
                                    "train", "tiny.ini", "--run.dir=run"};
  words.insert(words.end(), overrides.begin(), overrides.end());
  return words;
}

Process EndlessRun::launch(int ranks, const std::vector<std::string>& overrides,
                           const std::string& prelude) const {
  return {command(overrides, prelude), {.ranks = ranks, .directory = scratch().path()}};
}

pid_t EndlessRun::process_of(int rank) const {
  const std::string file = scratch() / fmt::format("ids/{}", rank);
  await(file, [&] { return std::filesystem::exists(file); });
  return std::stoi(read_file(file));
}

Index EndlessRun::steps() const {
  const std::string file = scratch() / "run/metrics.csv";
  return std::filesystem::exists(file) ? std::max<Index>(std::ranges::count(read_file(file), '\n') - 1, 0)
                                       : 0;
}

void EndlessRun::await_step_after(Index steps) const {
  await(fmt::format("step {}", steps + 1), [&] { return this->steps() > steps; });
}

std::string EndlessRun::difference_from_unbroken() const {
  const Outcome outcome = train("unbroken", {fmt::format("--run.stop_after={}", steps())});
  return outcome.status == 0 ? difference("run", "unbroken") : outcome.err;
}

}  // namespace lockstep::testing
