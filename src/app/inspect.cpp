#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "app/commands.hpp"
#include "app/options.hpp"
#include "core/error.hpp"
#include "core/file.hpp"
#include "core/quantity.hpp"
#include "data/images/images.hpp"
#include "data/tokens/dataset.hpp"
#include "data/tokens/identify.hpp"
#include "input/parameters.hpp"
#include "interchange/describe.hpp"
#include "interchange/directory.hpp"
#include "store/base.hpp"
#include "store/run_files.hpp"
#include "store/suspects.hpp"

namespace lockstep::app {
namespace {

namespace fs = std::filesystem;

struct Details {
  bool tensors = false;
  bool input = false;
};

void print_header(const Log& log, const store::CheckpointReader& reader) {
  const store::CheckpointHeader& header = reader.header();
  log.line("  format      version {}", reader.format_version());
  log.line("  step        {} ({} applied)", header.step, counted(header.updates, "update"));
  log.line("  data        {} and {} read; fingerprint {}", counted(header.samples, "sample"),
           counted(header.tokens, "token"), header.data_fingerprint);
  for (const data::DatasetPosition& part : header.history.data.blend)
    log.line("              {} of {}, which holds {}", counted(part.samples, "sample"), part.prefix,
             part.epoch);
  const store::DirectoryHistory& directory = header.history.directory;
  if (!directory.parent.empty())
    log.line("  branch      of {}, after step {}", directory.parent, directory.parent_step);
  for (const store::Rollback& back : directory.rollbacks)
    log.line("  rollback    from step {} to {}, skipping {}", back.from, back.to,
             counted(back.skipped_samples, "sample"));
  if (const Index healthy = directory.retention.healthy; !header.lacks_history && healthy != header.step)
    log.line("  health      not sound; {}",
             healthy > 0 ? fmt::format("that of step {} was", healthy) : "nor was any before it");
  if (std::ranges::count(directory.retention.milestones, header.step) > 0)
    log.line("  kept        as a milestone");
  if (const store::Validated& best = directory.retention.best; best.step == header.step)
    log.line("  validation  loss {:.4f}, the best until then", best.loss);
  log.line("  loss scale  {}", header.loss_scale.scale);
  log.line("  kernels     {}", header.kernels);
}

void print_tensors(const Log& log, const store::CheckpointReader& reader, Details details) {
  struct Total {
    Index tensors = 0;
    Index elements = 0;
    Index bytes = 0;
  };
  std::map<std::string, Total> groups;
  for (const store::StoredTensor& tensor : reader.tensors()) {
    Total& group = groups[tensor.path.substr(0, tensor.path.find('/'))];
    ++group.tensors;
    group.elements += store::element_count(tensor.shape);
    group.bytes += store::element_count(tensor.shape) * bytes_per_element(tensor.precision);
  }
  for (const auto& [name, total] : groups) {
    log.line("  {:<11} {}, {} values, {}", name, counted(total.tensors, "tensor"),
             format_count(static_cast<double>(total.elements)), format_bytes(total.bytes));
  }
  if (!details.tensors) return;
  for (const store::StoredTensor& tensor : reader.tensors())
    log.line("  {:016x}  /{} [{}]", tensor.checksum, tensor.path, fmt::join(tensor.shape, ", "));
}

// `whole_bases` are those that need not be read again.
void inspect_checkpoint(const Invocation& invocation, const fs::path& path, Details details,
                        std::set<fs::path>& whole_bases) {
  const Log& log = invocation.log;
  try {
    const store::CheckpointReader reader(invocation.ranks, path);
    log.line("Checkpoint {}", path.string());
    print_header(log, reader);
    print_tensors(log, reader, details);
    if (details.input) log.line("\n{}", reader.header().input);
    reader.verify();
    if (!reader.header().base.empty()) {
      const store::Base base(invocation.ranks, path, reader.header().base);
      log.line("Its frozen tensors are in {}", base.path().string());
      const input::Parameters parameters(reader.header().input, path.string(), {});
      if (const std::optional<Precision> type = parameters.job().model.frozen_weights)
        log.line("  quantised   to {} in training and validation; these are the originals", name_of(*type));
      if (!whole_bases.contains(base.path())) {
        print_tensors(log, base.reader(), details);
        base.verify();
        whole_bases.insert(base.path());
      }
    }
    log.line("All checksums match.");
  } catch (const store::Damage& damage) {
    throw InputError(fmt::format("{} is damaged: {}; use another checkpoint", path.string(), damage.what()));
  }
}

// The last complete row of metrics.csv, as "step 100, tokens 51200, loss 2.41, ...".
std::string last_metrics(const fs::path& path) {
  std::ifstream lines(path);
  std::string columns;
  std::string row;
  std::getline(lines, columns);
  for (std::string line; std::getline(lines, line) && !lines.eof();) row = line;

  std::istringstream names(columns);
  std::istringstream values(row);
  std::vector<std::string> fields;
  for (std::string name, value; std::getline(names, name, ',') && std::getline(values, value, ',');) {
    if (!value.empty()) fields.push_back(fmt::format("{} {}", name, value));
  }
  return fields.empty() ? "none" : fmt::format("{}", fmt::join(fields, ", "));
}

void inspect_run(const Invocation& invocation, const fs::path& run, Details details) {
  const comm::Communicator& ranks = invocation.ranks;
  const Log& log = invocation.log;
  ranks.on_root("the run directory", [&] {
    const fs::path status_file = run / store::kStatusFile;
    const std::string status =
        fs::exists(status_file) ? read_file(status_file, /*most_bytes=*/80) : "unknown";
    log.line("Run {}", run.string());
    log.line("  status      {}", status.substr(0, status.find('\n')));
    log.line("  last row    {}", last_metrics(run / store::kMetricsFile));
    if (const std::vector<std::string> faulty = store::read_faulty_nodes(run); !faulty.empty())
      log.line("  faulty      {}", fmt::join(faulty, ", "));
    for (const fs::path& entry : fs::directory_iterator(run)) {
      if (store::holds_suspects(entry)) log.line("  suspect     {}", entry.string());
    }
    if (const fs::path best = run / store::kBestLink; fs::is_symlink(best))
      log.line("  best        {}, which is {}", best.string(), fs::read_symlink(best).string());
    for (const Index step : store::checkpoint_steps(run, store::kDamagedSuffix)) {
      log.line("  set aside   {}{}", store::checkpoint_path(run, step).string(), store::kDamagedSuffix);
    }
  });

  const std::vector<Index> steps = store::checkpoint_steps(ranks, run);
  std::vector<std::string> problems;
  std::set<fs::path> whole_bases;
  for (const Index step : steps) {
    const fs::path path = store::checkpoint_path(run, step);
    try {
      log.line("");
      inspect_checkpoint(invocation, path, details, whole_bases);
    } catch (const std::runtime_error& error) {
      // A job that is running may have deleted it since.
      if (ranks.any(fs::is_symlink(path) || fs::exists(path), "the run directory")) {
        problems.emplace_back(error.what());
      }
    }
  }
  if (!problems.empty()) throw InputError(fmt::format("{}", fmt::join(problems, "\n")));
  if (!steps.empty()) return;
  if (store::has_had_checkpoints(run)) {
    throw InputError(fmt::format("{} has had checkpoints, but no whole one is left; copy one into {}",
                                 run.string(), (run / store::kCheckpointsFolder).string()));
  }
  log.line("There is no checkpoint yet.");
}

void inspect_model(const Invocation& invocation, const fs::path& path, Details details) {
  const Log& log = invocation.log;
  const interchange::SavedModel model = interchange::open_model(invocation.ranks, path);
  log.line("{}", interchange::describe(model, details.tensors));
  if (details.input) {
    log.line("");
    for (const auto& [key, value] : model.shape.values) log.line("{} = {}", key, value);
  }
  interchange::verify(invocation.ranks, model);
  log.line("The tensors are those that config.json describes, and all their values are finite.");
}

bool is_dataset(const fs::path& path) {
  const bool is_part =
      path.extension() == ".bin" || path.extension() == ".idx" || path.extension() == ".json";
  return is_part || fs::exists(path.string() + ".idx") || fs::exists(path.string() + ".bin");
}

}  // namespace

void inspect(const Invocation& invocation) {
  namespace po = boost::program_options;
  Details details;
  bool write_sums = false;
  Options options("inspect", "PATH [OPTIONS]",
                  "Describes and verifies a run directory, a checkpoint file, a Hugging Face directory, a\n"
                  "dataset's prefix or a folder of images. The exit status is 2 if it is\n"
                  "damaged. Ranks share the reading of weights.");
  options.add()("tensors", po::bool_switch(&details.tensors), "list each tensor's checksum and shape");
  options.add()("input", po::bool_switch(&details.input),
                "print the parameter file that a checkpoint holds, or a model's keys");
  options.add()("write-sums", po::bool_switch(&write_sums),
                "give a dataset a PREFIX.sums, so that no run has to read it whole");
  const auto operands = options.parse(invocation);
  if (!operands) return;
  if (operands->size() != 1) options.refuse("give one run directory, checkpoint, model or dataset");

  const fs::path path = operands->front();
  if (write_sums) {
    invocation.ranks.on_root("the dataset to be verified", [&] { data::describe_dataset(path); });
    data::write_checksums(invocation.ranks, data::prefix_of(path));
  }
  if (store::is_run(path)) return inspect_run(invocation, path, details);
  if (fs::exists(path / interchange::kConfigFile) || fs::exists(path / interchange::kAdapterFile))
    return inspect_model(invocation, path, details);
  if (const bool has_images = data::ImageFiles::are_in(path); has_images || is_dataset(path)) {
    return invocation.ranks.on_root("the dataset to be verified", [&] {
      invocation.log.line("{}", has_images ? data::describe_images(path) : data::describe_dataset(path));
    });
  }
  if (fs::is_regular_file(path)) {
    fs::path checkpoint;
    invocation.ranks.agree("the checkpoint", [&] { checkpoint = store::checkpoint_meant_by(path); });
    std::set<fs::path> whole_bases;
    return inspect_checkpoint(invocation, checkpoint, details, whole_bases);
  }
  throw InputError(fmt::format(
      "{} {}; give a run directory, a checkpoint file, a Hugging Face directory or a dataset's prefix",
      path.string(), fs::exists(path) ? "holds no run, no model and no images" : "does not exist"));
}

}  // namespace lockstep::app
