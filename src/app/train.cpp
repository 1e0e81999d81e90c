#include "app/train.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include "app/auto_layout.hpp"
#include "comm/world.hpp"
#include "core/error.hpp"
#include "forecast/search.hpp"
#include "plan/training_phases.hpp"
#include "train/image_data.hpp"
#include "train/run.hpp"
#include "train/text_data.hpp"

namespace lockstep::app {
namespace {

constexpr std::string_view kTrainUsage =
    R"(Usage: [mpiexec -n RANKS] lockstep train INPUT [--section.key=value ...] [--gpu]

Trains the model that the parameter file INPUT describes, or resumes the run in run.dir. Any key can be
overridden on the command line. With --gpu each rank uses a GPU, and it is an error if there is none.
)";

TrainingInput read_command_line(const Invocation& invocation) {
  std::vector<std::string> words = invocation.arguments;
  // INPUT is the first word that is neither an override nor the value of one.
  auto word = words.begin();
  while (word != words.end() && word->starts_with("--")) {
    const bool takes_next = word->find('=') == std::string::npos && word + 1 != words.end();
    word += takes_next ? 2 : 1;
  }
  if (word == words.end())
    throw InputError("no parameter file given; try `lockstep train inputs/tiny.ini`, or --help");
  const std::string path = *word;
  words.erase(word);
  return read_input(invocation, path, words);
}

// Opens the data, and settles the keys that follow from it.
train::DataSources open_data(const Invocation& invocation, TrainingInput& input) {
  const comm::Communicator& ranks = invocation.ranks;
  const Job& job = input.parameters.job();
  if (job.model.family->data == model::DataKind::images)
    return train::DataSources(plan::phase_count(job), std::make_shared<const train::ImageSource>(ranks, job));
  std::optional<data::Corpus> corpus;
  ranks.agree("the others to open the data", [&] { corpus = train::open_corpus(job); });
  interchange::fit_to_data(input.origin, *corpus, input.parameters, invocation.log);
  return train::text_sources(ranks, job, *corpus, invocation.log);
}

}  // namespace

void train(const Invocation& invocation) {
  const auto given = [&](std::string_view flag) {
    return std::ranges::count(invocation.arguments, flag) > 0;
  };
  if (given("--help") || given("-h")) return invocation.log.line("{}\n{}", kTrainUsage, input::key_help());

  run_training(invocation, read_command_line(invocation));
}

TrainingInput read_input(const Invocation& invocation, const std::string& path,
                         const std::vector<std::string>& overrides) {
  const comm::Communicator& ranks = invocation.ranks;
  std::string text;
  ranks.on_root("the parameter file", [&] { text = input::read_parameter_file(path); });
  return settle_input(invocation, ranks.broadcast(text, 0, "the parameter file"), path, overrides);
}

TrainingInput settle_input(const Invocation& invocation, std::string_view text, const std::string& name,
                           const std::vector<std::string>& overrides,
                           const std::vector<std::string>& citations) {
  interchange::Origin origin;
  const auto find_shape = [&](const Job& job) {
    origin = interchange::find_origin(invocation.ranks, job);
    for (const std::string& warning : origin.shape.warnings) invocation.log.warning("{}", warning);
    return origin.shape;
  };
  input::Parameters parameters(text, name, overrides, find_shape, citations);
  return {std::move(parameters), std::move(origin)};
}

void run_training(const Invocation& invocation, TrainingInput input, const TrainingWork& work) {
  const comm::Communicator& ranks = invocation.ranks;
  input::Parameters& parameters = input.parameters;
  try {
    comm::set_hang_timeout(parameters.job().run.hang_timeout);
    interchange::continue_adapters(input.origin, parameters.job());
    const train::DataSources sources = open_data(invocation, input);
    const plan::Machine machine(ranks, invocation.target, parameters.job().run.instruction_set,
                                parameters.job().train.precision, parameters.job().zero.reproducible);
    settle_layout(invocation, machine, parameters, input.keeps_bits_of);
    const auto with_steps = [&](Index steps) {
      input::Parameters settled = parameters;
      settled.settle_steps(steps);
      return settled;
    };
    train::Request request{.job = parameters.job(),
                           .with_steps =
                               [&](Index steps) {
                                 const input::Parameters settled = with_steps(steps);
                                 return train::Input{settled.job(), settled.effective_text()};
                               },
                           .check_resume =
                               [&](Index steps, const train::Past& past) {
                                 return with_steps(steps).check_resume(past, invocation.target);
                               },
                           .job_of =
                               [](const std::string& saved, Index steps) {
                                 input::Parameters earlier(saved, "the checkpoint's input", {});
                                 earlier.settle_steps(steps);
                                 return earlier.job();
                               }};
    const forecast::Cluster cluster{ranks.size(), machine.node().size(), ops::thread_count(),
                                    invocation.target};
    request.what_would_fit = [&](const Job& job, Index bytes) {
      return forecast::what_would_fit(job, cluster, bytes);
    };
    interchange::pass_on(input.origin, *sources.front(), request);
    work(ranks, machine, sources, request, invocation.log);
  } catch (const SettingError& error) {
    throw parameters.locate(error);
  }
}

}  // namespace lockstep::app
