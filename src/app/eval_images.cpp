#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "app/eval.hpp"
#include "core/error.hpp"
#include "core/quantity.hpp"
#include "core/stopwatch.hpp"
#include "data/images/images.hpp"
#include "train/image_data.hpp"

namespace lockstep::app {
namespace {

// A micro-batch has about this many pixels in a channel.
constexpr Index kMicroBatchPixels = 16'384;

constexpr Index kAccuracy = 1;  // among the metrics of classification

Index correct(const engine::Loss& loss) { return static_cast<Index>(loss.sums[kAccuracy]); }

struct Scores {
  std::vector<engine::Loss> by_class;
  std::vector<std::string> names;  // of the classes that have one
  engine::Loss total;
  Precision precision;
};

data::Images test_images(const comm::Communicator& ranks, const comm::Communicator& node,
                         const EvalOptions& given, const std::string& folder,
                         const model::ConvnetSettings& model) {
  try {
    return train::load_images(ranks, node, folder, data::ImageSplit::test, model);
  } catch (const SettingError& error) {
    const std::string value =
        error.key() == "model.image" ? model.image.text() : fmt::to_string(model.classes);
    throw InputError(fmt::format("{}: {} = {} {}", given.model, error.key(), value, error.problem()));
  }
}

void print_json(const Log& log, const Scores& scores) {
  using Json = nlohmann::ordered_json;
  Json classes = Json::array();
  for (const engine::Loss& loss : scores.by_class) {
    const std::size_t label = classes.size();
    classes.push_back({{"label", label},
                       {"name", label < scores.names.size() ? Json(scores.names[label]) : Json()},
                       {"images", loss.targets},
                       {"correct", correct(loss)},
                       {"accuracy", loss.targets > 0 ? Json(loss.mean(kAccuracy)) : Json()}});
  }
  const Json json = {{"loss", scores.total.mean()},
                     {"accuracy", scores.total.mean(kAccuracy)},
                     {"images", scores.total.targets},
                     {"correct", correct(scores.total)},
                     {"classes", classes},
                     {"precision", name_of(scores.precision)}};
  log.line("{}", json.dump(-1, ' ', false, Json::error_handler_t::replace));
}

void print_table(const Log& log, const Scores& scores, double seconds) {
  log.line("loss        {:.6f}", scores.total.mean());
  log.line("accuracy    {:.4f}", scores.total.mean(kAccuracy));
  log.line("\nclass   images  correct  accuracy");
  for (std::size_t label = 0; label < scores.by_class.size(); ++label) {
    const engine::Loss& loss = scores.by_class[label];
    log.line("{:5}{:9}{:9}{:>10}{}", label, loss.targets, correct(loss),
             loss.targets > 0 ? fmt::format("{:.4f}", loss.mean(kAccuracy)) : "-",
             label < scores.names.size() ? "  " + scores.names[label] : "");
  }
  log.line("\nover {}, in {}, in {}", counted(scores.total.targets, "test image"), name_of(scores.precision),
           format_duration(seconds));
}

}  // namespace

void eval_images(const Invocation& invocation, const EvalOptions& given,
                 const interchange::SavedModel& model) {
  for (const auto& [option, is_given] : {std::pair{"sequence", given.sequence.has_value()},
                                         {"windows", given.windows.has_value()},
                                         {"long-examples", given.long_examples.has_value()},
                                         {"task", !given.tasks.paths.empty()},
                                         {"per-document", !given.per_document.empty()}}) {
    if (is_given)
      throw InputError(
          fmt::format("--{} is for text, and {} classifies images; leave it out", option, given.model));
  }
  const comm::Communicator& ranks = invocation.ranks;
  const model::ConvnetSettings& sizes = model.settings().convnet;
  train::Evaluation evaluation = evaluation_of(given, model);
  const plan::Machine machine(ranks, invocation.target, "auto", evaluation.precision);
  const data::Images images = test_images(ranks, machine.node(), given,
                                          given.data.empty() ? model.data.path.text : given.data, sizes);

  evaluation.micro_batch = std::clamp<Index>(kMicroBatchPixels / sizes.image.area(), 1, 64);
  const engine::ReadSample read = train::as_function(data::images_by_class(images, model.data.images));
  std::vector<Index> class_sizes = images.class_sizes();
  class_sizes.resize(sizes.classes);

  const Stopwatch stopwatch;
  train::Evaluator evaluator(ranks, machine, evaluation);
  Scores scores{.names = images.files().class_names(), .precision = evaluation.precision};
  for (Index first = 0; const Index size : class_sizes) {
    scores.total += scores.by_class.emplace_back(evaluator.engine().evaluate(read, {first, first + size}));
    first += size;
  }
  check_finite(scores.total.sums[0], evaluation.precision);
  given.json ? print_json(invocation.log, scores) : print_table(invocation.log, scores, stopwatch.seconds());
}

}  // namespace lockstep::app
