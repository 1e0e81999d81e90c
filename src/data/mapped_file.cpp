#include "data/mapped_file.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <system_error>
#include <utility>

#include "core/error.hpp"
#include "core/file.hpp"

namespace lockstep::data {

MappedFile::MappedFile(std::string path) : path_(std::move(path)) {
  try {
    const File file(path_, O_RDONLY | O_NONBLOCK);  // opening a pipe would wait for its writer
    struct stat status {};
    if (::fstat(file.descriptor(), &status) != 0) file.fail("read");
    if (!S_ISREG(status.st_mode)) throw InputError(fmt::format("{} is not a regular file", path_));
    size_ = status.st_size;
    stamp_ = fmt::format("{}:{}:{}.{}:{}.{}", status.st_ino, size_, status.st_mtim.tv_sec,
                         status.st_mtim.tv_nsec, status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
    if (size_ == 0) return;
    void* address = ::mmap(nullptr, size_, PROT_READ, MAP_SHARED, file.descriptor(), 0);
    if (address == MAP_FAILED) file.fail("map");
    data_ = static_cast<char*>(address);
  } catch (const std::system_error& error) {
    throw InputError(error.what());
  }
}

MappedFile::~MappedFile() {
  if (data_ != nullptr) ::munmap(data_, size_);
}

}  // namespace lockstep::data
