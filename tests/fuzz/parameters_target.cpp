// Links: src/input/*.cpp src/core/*.cpp src/plan/batch_sizes.cpp
// Links: src/model/*.cpp src/model/families/*.cpp src/model/objectives/*.cpp
// Links: src/text/encoding.cpp -licuuc
// Links: -Wl,--unresolved-symbols=ignore-all
#include "core/file.hpp"
#include "fuzz/target.hpp"
#include "input/parameters.hpp"

namespace lockstep::testing {
namespace {

std::vector<std::string> seeds() {
  std::vector<std::string> files;
  for (const std::string name : {"tiny.ini", "small.ini", "gpt2-124m.ini"})
    files.push_back(read_file(LOCKSTEP_SOURCE_DIR "/inputs/" + name));
  files.push_back(input::Parameters(files.front(), "seed.ini", {}).effective_text());
  files.emplace_back(
      "[model]\nlayers = 1\nhidden = 8\nheads = 2\nsequence = 4\n[optimizer]\nlr = 1e-3\n[train]\nepochs = "
      "2.5\n"
      "[data]\ntrain_path = 0.7 my\\ web 0.3 code\nvalid_path = 'held # out'\norder = megatron\n");
  return files;
}

// A checkpoint carries the effective text, so that must read back as the same settings.
void read(std::string_view bytes) {
  const input::Parameters parameters(bytes, "fuzz.ini", {});
  const std::string text = parameters.effective_text();
  try {
    require(input::Parameters(text, "input.ini", {}).effective_text() == text, "input.ini gives itself");
    require(parameters.check_resume({text, 1, parameters.job().train.steps}).notes.empty(),
            "a run resumes from its own input.ini without notes");
  } catch (const InputError& error) {
    require(false, std::string("input.ini is accepted: ") + error.what());
  }
}

const FuzzTarget kTarget("parameters", seeds, read);

}  // namespace
}  // namespace lockstep::testing
