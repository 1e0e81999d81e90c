#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.hpp"
#include "core/index.hpp"
#include "input/model_shape.hpp"
#include "input/setting.hpp"
#include "ops/kernels.hpp"
#include "plan/job.hpp"
#include "train/past.hpp"

namespace lockstep::input {

// The bytes of a parameter file, which may be a pipe. Throws InputError if it cannot be read or is too large.
std::string read_parameter_file(const std::string& path);

// A parameter file with its overrides: what each key is, and where that came from.
class Parameters {
 public:
  // `overrides` are command-line words: `--section.key=value` or `--section.key value`. Throws InputError
  // unless every value is in range and they all go together. Without `find_shape`, model.from gives no
  // defaults. Overrides that were translated from something else have `citations`, one each, for messages to
  // begin with.
  Parameters(std::string_view text, std::string file_name, const std::vector<std::string>& overrides,
             const FindShape& find_shape = {}, const std::vector<std::string>& citations = {});

  const Job& job() const { return job_; }
  ModelShape shape() const;

  // `needed` is what the dataset's tokenizer needs, if that is known. Fills in an absent model.vocabulary,
  // and raises model.from's. Throws InputError if it is absent and unknown, or given and too small.
  void settle_vocabulary(std::optional<Index> needed);
  bool inherits_vocabulary() const { return inherits_vocabulary_; }

  // Where train.steps follows train.epochs or train.samples, it and what follows it in turn depend on the
  // data and on the run's past. Otherwise this does nothing. Throws SettingError if the run is too long.
  void settle_steps(Index steps);

  // The layout keys that are auto. Until they are settled, job() has the last choice that the input records,
  // or else the values of plainest_job().
  std::vector<std::string_view> automatic_keys() const;
  // With those keys at values that suit any number of ranks.
  Job plainest_job() const;
  void settle_choice(std::string_view key, std::string_view value);

  // Every effective setting, as a parameter file that gives the same job. A value that follows another key
  // is shown in a comment, so that it still follows when that key is overridden.
  std::string effective_text() const;

  // Adds the place and the value: "gpt2.ini:4: model.heads = 5 <problem>".
  InputError locate(const SettingError& error) const;

  // Settle the vocabulary and the steps first. Throws InputError naming each change that would silently alter
  // the result.
  train::Resumption check_resume(const train::Past& past, ops::Target target = ops::Target::cpu) const;
  // Those that run.allow_changes has to name for a run to go on from `before`.
  std::vector<std::string_view> keys_changed_from(const Parameters& before) const;

 private:
  std::string file_name_;
  Job job_;
  std::vector<std::string> allow_changes_;
  bool inherits_vocabulary_ = false;
  std::vector<Setting> settings_;  // one for each supported key, in the order of their declaration
};

// Every key with its values, default and meaning: for a terminal, and as the manual's Markdown tables.
std::string key_help();
std::string key_reference();

}  // namespace lockstep::input
