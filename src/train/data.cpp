#include "train/data.hpp"

#include <fmt/core.h>

#include "core/error.hpp"
#include "core/quantity.hpp"

namespace lockstep::train {
namespace {

// Empty if the split holds no whole sample.
ReadSample open_split(const Job& job, const data::Corpus& corpus, data::Split split,
                      std::string_view purpose) {
  const data::Samples samples(corpus, split, job.model.sequence, job.model.vocabulary,
                              random_key(job, purpose));
  if (samples.per_epoch() == 0) return {};
  return [samples, window = std::vector<std::int32_t>(job.model.sequence + 1)](
             Index number, const data::Sample& sample) mutable {
    samples.read(number, window);
    sample.fill(window);
  };
}

}  // namespace

Data open_data(const Job& job, const data::Corpus& corpus, const Log& log) {
  Data data{open_split(job, corpus, data::Split::train, "training order")};
  if (!data.training) {
    throw SettingError(
        "model.sequence",
        fmt::format(
            "needs {} tokens for one sample, and {} has {} for training; use more data or a shorter sequence",
            job.model.sequence + 1, job.data.path, corpus.tokens(data::Split::train)));
  }
  if (job.train.eval_every > 0 && job.train.eval_batches > 0 && job.data.split[1] > 0) {
    data.validation = open_split(job, corpus, data::Split::validation, "validation order");
    if (!data.validation) {
      log.warning("there will be no validation loss: data.split leaves it {}, and a sample takes {}",
                  counted(corpus.tokens(data::Split::validation), "token"), job.model.sequence + 1);
    }
  }
  return data;
}

}  // namespace lockstep::train
