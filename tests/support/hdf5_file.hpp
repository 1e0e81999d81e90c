#pragma once

#include <hdf5.h>

#include <cstdint>
#include <string>
#include <vector>

namespace lockstep::testing {

// Reads a file through HDF5 alone, as a user's own tool would.
class Hdf5File {
 public:
  explicit Hdf5File(const std::string& path);
  Hdf5File(const Hdf5File&) = delete;
  ~Hdf5File();

  std::vector<float> floats(const std::string& dataset) const;
  std::vector<std::int32_t> integers(const std::string& dataset) const;
  // A root attribute of fixed length.
  std::string text(const std::string& attribute) const;
  // Of a group below the root; none if it is absent.
  std::vector<std::string> names_in(const std::string& group) const;

 private:
  template <class T>
  std::vector<T> read(const std::string& dataset, hid_t type) const;

  hid_t file_;
};

}  // namespace lockstep::testing
