#include "train/image_data.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <optional>

#include "comm/window.hpp"
#include "core/error.hpp"
#include "core/host.hpp"
#include "core/quantity.hpp"
#include "plan/node.hpp"
#include "plan/training_phases.hpp"

namespace lockstep::train {
namespace {

void check_labels(const data::Images& images, Index classes) {
  const auto labels = images.labels();
  const auto largest = std::ranges::max_element(labels);
  if (*largest < classes) return;
  throw SettingError(
      "model.classes",
      fmt::format("is too few for {}, which has the label {}; labels count from 0, so these "
                  "images need at least {}",
                  images.files().file_of_label(largest - labels.begin()), *largest, *largest + 1));
}

}  // namespace

data::Images load_images(const comm::Communicator& ranks, const comm::Communicator& node,
                         const std::string& folder, data::ImageSplit split,
                         const model::ConvnetSettings& model) {
  std::optional<data::ImageFiles> files;
  ranks.agree("the others to open the images", [&] {
    files.emplace(folder, split);
    if (files->shape() == model.image) return;
    throw SettingError("model.image", fmt::format("does not fit {}, whose images are {}",
                                                  files->file_of_images(), files->shape().text()));
  });
  const Index bytes = data::Images::bytes_for(files.value());
  const Index needed = bytes * comm::SharedMemory::copies(node, bytes);
  ranks.agree("the others to check their memory", [&] {
    const Index available = node.is_root() ? plan::available_memory().value_or(needed) : needed;
    if (needed <= available) return;
    throw InputError(fmt::format("the images of {} need {} on {}, where {} is available; use fewer",
                                 files->file_of_images(), format_bytes(needed), host_name(),
                                 format_bytes(available)));
  });

  std::optional<data::Images> images;
  ranks.agree("the others to read the images", [&] {
    images.emplace(files.value(), [&](Index size, const std::function<void(std::byte*)>& read) {
      const auto memory = std::make_shared<const comm::SharedMemory>(node, size, read);
      return std::shared_ptr<const std::byte>(memory, memory->data());
    });
    check_labels(*images, model.classes);
  });
  return images.value();
}

ImageSource::ImageSource(const comm::Communicator& ranks, const Job& job)
    : job_(job),
      node_(ranks.split_by_node()),
      training_(load(ranks, data::ImageSplit::train)),
      test_(load(ranks, data::ImageSplit::test)) {}

data::Images ImageSource::load(const comm::Communicator& ranks, data::ImageSplit split) const {
  try {
    return load_images(ranks, node_, job_.data.path.text, split, job_.model.convnet);
  } catch (const SettingError&) {
    throw;
  } catch (const InputError& error) {
    throw SettingError("data.path", fmt::format("cannot be used: {}", error.what()));
  }
}

data::Position first_position_in_images(const Job& job, Index count, const std::string& training,
                                        const std::string& test) {
  return {.seed = job.train.seed,
          .blend = {{.prefix = job.data.path.text, .identity = {training}, .epoch = count}},
          .validation = test};
}

data::Position ImageSource::first_position(const std::map<std::string, std::string>& /*scanned*/) const {
  return first_position_in_images(job_, training_.count(), training_.fingerprint(), test_.fingerprint());
}

Data ImageSource::open(const Job& job, const comm::Communicator& /*node*/, Index /*spare_bytes*/,
                       store::CheckpointHeader& header) const {
  const data::ImageSettings& settings = job_.data.images;
  const data::Position& position = header.history.data;
  std::vector<std::unique_ptr<data::Samples>> parts;
  parts.push_back(data::shuffled_images(training_, settings, RandomKey(position.seed).at("training order"),
                                        plan::random_key(job_, "augmentation")));
  Data data{
      .training = std::make_shared<data::Blend>(position, std::move(parts),
                                                data::stream_picker(std::array{1.0}), training_.count()),
      .image_bytes = data::Images::bytes_for(training_.files()) + data::Images::bytes_for(test_.files())};
  if (job.train.eval_every > 0)
    data.validation =
        held_out(data::images_by_class(test_, settings), test_.count(), 1, {job.data.path.text});

  const Index samples =
      data.training->position_after(plan::samples_after(job, header.step, header.samples, job.train.steps))
          .blend_samples();
  data.description = fmt::format(
      "data     {}: {} for training{}{}, {} for validation; the run is {:.3g} epochs", job_.data.path.text,
      counted(training_.count(), "image"), settings.flip ? ", flipped at random" : "",
      settings.crop > 0 ? fmt::format(", shifted by up to {}", settings.crop) : "", test_.count(),
      1.0 * samples / training_.count());
  return data;
}

}  // namespace lockstep::train
