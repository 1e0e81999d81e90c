#pragma once

#include <hdf5.h>

#include <filesystem>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "core/index.hpp"

// The little of HDF5 that checkpoints need. HDF5 prints nothing: a failed system call throws
// std::system_error, and any other failure throws hdf5::Error.
namespace lockstep::store::hdf5 {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Owns an identifier of any kind. Construction throws if the call that returned it failed.
class Handle {
 public:
  explicit Handle(hid_t id);
  Handle(Handle&& other) noexcept : id_(std::exchange(other.id_, H5I_INVALID_HID)) {}
  Handle& operator=(Handle&&) = delete;
  ~Handle();

  hid_t id() const { return id_; }
  // For a file that was written, whose errors may only show now.
  void close();

 private:
  hid_t id_;
};

// What a new file is going to hold, so that it can be laid out well.
struct FileSize {
  Index metadata_bytes;
  Index total_bytes;
};

// On this rank alone. All its metadata is checksummed, and none of it holds a time.
Handle create_file(const std::filesystem::path& path, FileSize size);
Handle open_file(const std::filesystem::path& path);

// The longest text that HDF5 keeps inside an object's header, where the header's checksum covers it.
constexpr Index kLongestAttribute = 60000;

bool has_attribute(const Handle& object, const char* name);
// T is Index, std::uint64_t, double or std::string.
template <class T>
void write_attribute(const Handle& object, const char* name, const T& value);
template <class T>
T read_attribute(const Handle& object, const char* name);

// Datasets are contiguous, and placed in the file at once but not filled. Missing groups are created.
// T is float, Bfloat16, Float16 or std::uint64_t.
template <class T>
Handle create_array(const Handle& file, const std::string& path, std::span<const Index> shape);
Handle create_text(const Handle& file, const std::string& path, const std::string& text);

bool has_dataset(const Handle& file, const char* name);
Handle open_dataset(const Handle& file, const std::string& path);
std::string read_text(const Handle& dataset);
std::vector<Index> shape_of(const Handle& dataset);
// Where the elements lie in the file, if they are plain T in one piece.
template <class T>
std::optional<Index> offset_of(const Handle& dataset);

}  // namespace lockstep::store::hdf5
