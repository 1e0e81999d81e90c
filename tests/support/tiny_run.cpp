#include "support/tiny_run.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "core/file.hpp"
#include "core/random.hpp"
#include "support/hdf5_file.hpp"

namespace lockstep::testing {
namespace {

constexpr const char* kInput = R"([model]
layers = 2
hidden = 54
heads = 3
sequence = 70
dropout = 0.1
[data]
path = corpus
split = 8,2,0
[train]
steps = 6
global_batch = 10
micro_batch = 2
eval_every = 2
eval_batches = 1
[optimizer]
lr = 3e-3
warmup_steps = 1
)";

std::string made_up_text() {
  const std::vector<std::string> words = {"the ", "queue ", "ends ",    "a ",
                                          "run ", "that ",  "resumes ", "again.\n"};
  std::string text;
  for (Index word = 0; word < 4000; ++word) text += words[RandomKey(7).at(word).bits() % words.size()];
  return text;
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::istringstream stream(text + separator);
  std::vector<std::string> parts;
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

}  // namespace

TinyRun::TinyRun() {
  scratch_.write("tiny.ini", kInput);
  const Outcome outcome =
      run_lockstep({"prepare", scratch_.write("text.txt", made_up_text()), "--output", scratch_ / "corpus"});
  if (outcome.status != 0) throw std::runtime_error(outcome.err);
}

Process TinyRun::start(const std::string& dir, std::vector<std::string> overrides, Launch launch) const {
  overrides.insert(overrides.begin(), {"train", "tiny.ini", "--run.dir=" + dir});
  launch.directory = scratch_.path();
  return start_lockstep(std::move(overrides), launch);
}

Outcome TinyRun::train(const std::string& dir, std::vector<std::string> overrides, Launch launch) const {
  return start(dir, std::move(overrides), std::move(launch)).wait();
}

std::string TinyRun::status(const std::string& dir) const {
  return split(read_file(scratch_.path() / dir / "status"), '\n').front();
}

std::vector<std::string> TinyRun::checkpoints(const std::string& dir) const {
  std::vector<std::string> paths;
  for (const auto& entry : std::filesystem::directory_iterator(scratch_.path() / dir / "checkpoints")) {
    if (entry.path().extension() == ".h5" && entry.path().filename().string().starts_with("step-"))
      paths.push_back(entry.path());
  }
  std::ranges::sort(paths);
  return paths;
}

std::vector<std::string> TinyRun::column(const std::string& dir, const std::string& name) const {
  const std::vector<std::string> lines = split(read_file(scratch_.path() / dir / "metrics.csv"), '\n');
  const std::vector<std::string> header = split(lines.front(), ',');
  const std::size_t index = std::ranges::find(header, name) - header.begin();
  std::vector<std::string> values;
  for (std::size_t line = 1; line < lines.size(); ++line) {
    if (!lines[line].empty()) values.push_back(split(lines[line], ',').at(index));
  }
  return values;
}

std::string TinyRun::difference(const std::string& dir, const std::string& other) const {
  for (const char* name : {"step", "tokens", "loss", "lr", "grad_norm", "valid_loss", "fingerprint"}) {
    if (column(dir, name) != column(other, name)) return fmt::format("metrics.csv's {}", name);
  }
  const auto newest = [&](const std::string& run) {
    return checkpoints(run).at(checkpoints(run).size() - 1);
  };
  const Hdf5File first(newest(dir));
  const Hdf5File second(newest(other));
  const auto groups_in = [](const Hdf5File& file) {
    std::vector<std::string> groups = {"weights/"};
    for (const std::string& name : file.names_in("optimizer")) {
      if (!name.ends_with("_error")) groups.push_back("optimizer/" + name + "/");
    }
    return groups;
  };
  if (groups_in(first) != groups_in(second)) return "optimizer/";
  for (const std::string& group : groups_in(first)) {
    if (first.names_in(group).empty() || first.names_in(group) != second.names_in(group)) return group;
    for (const std::string& name : first.names_in(group)) {
      const std::vector<float> a = first.floats(group + name);
      const std::vector<float> b = second.floats(group + name);
      if (a.size() != b.size() || std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) != 0)
        return group + name;
    }
  }
  return "";
}

double TinyRun::distance(const std::string& dir, const std::string& other) const {
  double largest = 0;
  const auto take = [&](double relative) {
    largest = std::isnan(relative) ? 1 : std::max(largest, relative);
  };
  for (const char* name : {"loss", "grad_norm", "valid_loss"}) {
    const std::vector<std::string> a = column(dir, name);
    const std::vector<std::string> b = column(other, name);
    for (std::size_t row = 0; row < std::max(a.size(), b.size()); ++row) {
      if (a.at(row) != b.at(row)) take(std::abs(std::stod(b[row]) / std::stod(a[row]) - 1));
    }
  }
  const Hdf5File first(checkpoints(dir).back());
  const Hdf5File second(checkpoints(other).back());
  double apart = 0;
  double length = 0;
  for (const std::string& name : first.names_in("weights/")) {
    const std::vector<float> a = first.floats("weights/" + name);
    const std::vector<float> b = second.floats("weights/" + name);
    for (std::size_t index = 0; index < a.size(); ++index) {
      apart += std::pow(a[index] - b.at(index), 2);
      length += std::pow(a[index], 2);
    }
  }
  take(std::sqrt(apart / length));
  return largest;
}

}  // namespace lockstep::testing
