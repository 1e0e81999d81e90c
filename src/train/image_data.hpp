#pragma once

#include "data/images.hpp"
#include "train/data.hpp"

namespace lockstep::train {

// Collective. One rank of each `node`, which must outlive the result, reads them for all. Throws InputError
// if they cannot be read or held, and SettingError if they do not suit the model.
data::Images load_images(const comm::Communicator& ranks, const comm::Communicator& node,
                         const std::string& folder, data::ImageSplit split,
                         const model::ConvnetSettings& model);

// The images of data.path. Its test images are the validation set.
class ImageSurvey final : public DataSurvey {
 public:
  // Throws SettingError.
  ImageSurvey(const comm::Communicator& ranks, const Job& job);

  Index samples_per_epoch() const { return training_.count(); }

  std::string describe() const override;
  std::string fingerprint() const override;
  Data open(const comm::Communicator& node, Index spare_bytes, const store::CheckpointHeader& saved,
            store::CheckpointHeader& position) const override;

 private:
  data::Images load(const comm::Communicator& ranks, data::ImageSplit split) const;

  const Job& job_;
  comm::Communicator node_;
  data::Images training_;
  data::Images test_;
};

}  // namespace lockstep::train
