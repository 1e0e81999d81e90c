#include "data/tokens/draft.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <stdexcept>
#include <system_error>

#include "core/error.hpp"

namespace lockstep::data {
namespace {

// An empty file that is ours alone. What a killed process left under that name is reused.
File create_exclusively(const std::filesystem::path& path) try {
  if (path.has_parent_path()) std::filesystem::create_directories(path.parent_path());
  File file(path, O_WRONLY | O_CREAT);
  // Any other failure means a file system without locks, where we must do without.
  if (::flock(file.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw InputError(
        fmt::format("another process is writing {}; wait for it, or choose another --output", path.string()));
  }
  std::filesystem::resize_file(path, 0);
  return file;
} catch (const std::system_error& error) {
  throw InputError(
      fmt::format("cannot create {}: {}; choose another --output", path.string(), error.code().message()));
}

}  // namespace

void BufferedFile::append(std::span<const std::byte> bytes) {
  constexpr std::size_t kBytesPerWrite = 4 << 20;
  buffer_.insert(buffer_.end(), bytes.begin(), bytes.end());
  if (buffer_.size() >= kBytesPerWrite) flush();
}

void BufferedFile::append_file(const std::filesystem::path& other, Index skipped) {
  read_in_pieces(other, {skipped, static_cast<Index>(std::filesystem::file_size(other))},
                 [&](std::span<const std::byte> piece) { append(piece); });
}

const File& BufferedFile::flush() {
  file_.write_at(written_, buffer_);
  written_ += std::ssize(buffer_);
  buffer_.clear();
  return file_;
}

Draft::Draft(std::string final_path, const std::unique_lock<std::recursive_mutex>& /*deferred*/)
    : BufferedFile(create_exclusively(path_for(final_path))), final_path_(std::move(final_path)) {}

Draft::~Draft() {
  if (!published_) ::unlink(path().c_str());
}

void Draft::publish() {
  rename_durably(path(), final_path_);
  published_ = true;
}

void read_in_pieces(const std::filesystem::path& path, Range bytes,
                    const std::function<void(std::span<const std::byte>)>& use) {
  constexpr Index kPiece = 1 << 20;
  std::ifstream file(path, std::ios::binary);
  file.seekg(bytes.begin);
  std::vector<char> piece;
  for (Index at = bytes.begin; at < bytes.end; at += kPiece) {
    piece.resize(std::min(kPiece, bytes.end - at));
    if (!file.read(piece.data(), std::ssize(piece)))
      throw std::runtime_error(fmt::format("cannot read back {}, which was just written", path.string()));
    use(std::as_bytes(std::span(piece)));
  }
}

}  // namespace lockstep::data
