#pragma once

#include "data/images/images.hpp"
#include "train/data.hpp"

namespace lockstep::train {

// Collective. One rank of each `node`, which must outlive the result, reads them for all. Throws InputError
// if they cannot be read or held, and SettingError if they do not suit the model.
data::Images load_images(const comm::Communicator& ranks, const comm::Communicator& node,
                         const std::string& folder, data::ImageSplit split,
                         const model::ConvnetSettings& model);

// The last two are Images::fingerprint of the `count` training images, and of the test images.
data::Position first_position_in_images(const Job& job, Index count, const std::string& training,
                                        const std::string& test);

// The images of data.path. Its test images are the validation set.
class ImageSource final : public DataSource {
 public:
  // Throws SettingError.
  ImageSource(const comm::Communicator& ranks, const Job& job);

  data::Position first_position(const std::map<std::string, std::string>& scanned) const override;
  Data open(const Job& job, const comm::Communicator& node, Index spare_bytes,
            store::CheckpointHeader& header) const override;

 private:
  data::Images load(const comm::Communicator& ranks, data::ImageSplit split) const;

  const Job& job_;
  comm::Communicator node_;
  data::Images training_;
  data::Images test_;
};

}  // namespace lockstep::train
