#include "text/byte_stream.hpp"

#include <archive.h>
#include <fmt/core.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <exception>
#include <new>
#include <utility>

#include "core/error.hpp"

namespace lockstep::text {

std::string_view compression_of(std::string_view start) {
  const auto has_at = [&](std::size_t at, std::string_view bytes) {
    return start.size() > at && start.substr(at).starts_with(bytes);
  };
  if (has_at(0, "\x1f\x8b")) return "gzip";
  if (has_at(0, "\xfd\x37zXZ")) return "xz";
  // A block, or the end of an empty stream.
  if (has_at(0, "BZh") && (has_at(4, "1AY&SY") || has_at(4, "\x17rE8P"))) return "bzip2";
  // pzstd begins with a frame to skip.
  if (has_at(0, "\x28\xb5\x2f\xfd") || (has_at(1, "\x2a\x4d\x18") && start[0] >> 4 == 5)) return "zstd";
  return "";
}

// The bytes as they are in the file.
class ByteStream::Stored {
 public:
  explicit Stored(std::string path) : path_(std::move(path)), file_(std::fopen(path_.c_str(), "rbe")) {
    if (!file_) throw InputError(fmt::format("cannot open {}: {}", path_, std::strerror(errno)));
  }

  const std::string& path() const { return path_; }
  Index bytes_taken() const { return bytes_taken_; }

  // Empty only at the end.
  std::string_view peek() {
    if (!unread_.empty() || std::feof(file_.get()) != 0) return unread_;
    unread_ = {buffer_.data(), std::fread(buffer_.data(), 1, buffer_.size(), file_.get())};
    if (std::ferror(file_.get()) != 0)
      throw InputError(fmt::format("cannot read {}: {}", path_, std::strerror(errno)));
    return unread_;
  }

  std::string_view take(std::size_t most) {
    const std::string_view taken = peek().substr(0, most);
    unread_.remove_prefix(taken.size());
    bytes_taken_ += std::ssize(taken);
    return taken;
  }

  [[noreturn]] void refuse(std::string_view compression, std::string_view fault) const {
    throw InputError(fmt::format("{} is {} {} file that is {}; copy it again", path_,
                                 compression == "xz" ? "an" : "a", compression, fault));
  }

 private:
  struct Close {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  std::string path_;
  std::unique_ptr<std::FILE, Close> file_;
  std::string buffer_ = std::string(128 << 10, '\0');
  std::string_view unread_;
  Index bytes_taken_ = 0;
};

class ByteStream::Unpacker {
 public:
  Unpacker() = default;
  Unpacker(const Unpacker&) = delete;
  Unpacker& operator=(const Unpacker&) = delete;
  virtual ~Unpacker() = default;

  // Returns 0 only at the end.
  virtual Index read_some(char* to, Index most) = 0;
};

// libarchive checks neither the sum nor the length of a gzip file, and would pass damaged text.
class ByteStream::ZlibUnpacker : public Unpacker {
 public:
  explicit ZlibUnpacker(Stored& stored) : stored_(stored) {
    constexpr int kGzipOnly = 16;
    if (::inflateInit2(&stream_, MAX_WBITS + kGzipOnly) != Z_OK) throw std::bad_alloc();
  }
  ~ZlibUnpacker() override { ::inflateEnd(&stream_); }

  Index read_some(char* to, Index most) override {
    stream_.next_out = reinterpret_cast<Bytef*>(to);
    const auto room = static_cast<uInt>(std::min<Index>(most, 1 << 30));
    for (stream_.avail_out = room; stream_.avail_out == room;) {
      // Zeros may pad a member to the length of a block.
      while (!in_member_ && stored_.peek().starts_with('\0')) stored_.take(1);
      const std::string_view packed = stored_.peek();
      if (packed.empty() && !in_member_) break;
      stream_.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(packed.data()));
      stream_.avail_in = static_cast<uInt>(packed.size());
      const int status = ::inflate(&stream_, Z_NO_FLUSH);
      if (status != Z_OK && status != Z_STREAM_END)
        stored_.refuse("gzip", status == Z_BUF_ERROR ? "cut short" : "damaged");
      stored_.take(packed.size() - stream_.avail_in);
      in_member_ = status == Z_OK;
      if (!in_member_) ::inflateReset(&stream_);
    }
    return room - stream_.avail_out;
  }

 private:
  Stored& stored_;
  z_stream stream_{};
  bool in_member_ = false;
};

class ByteStream::LibarchiveUnpacker : public Unpacker {
 public:
  LibarchiveUnpacker(Stored& stored, std::string_view compression)
      : stored_(stored), compression_(compression), archive_(::archive_read_new(), ::archive_read_free) {
    const auto support = compression == "zstd" ? ::archive_read_support_filter_zstd
                         : compression == "xz" ? ::archive_read_support_filter_xz
                                               : ::archive_read_support_filter_bzip2;
    // A warning means that it would start another program.
    if (support(archive_.get()) != ARCHIVE_OK) {
      throw InputError(fmt::format(
          "{0} is compressed by {1}, which this build's libarchive lacks; unpack it with `{1} -d`",
          stored_.path(), compression));
    }
    ::archive_read_support_format_raw(archive_.get());
    ::archive_read_support_format_empty(archive_.get());
    if (::archive_read_open(archive_.get(), this, nullptr, supply, nullptr) != ARCHIVE_OK ||
        ::archive_filter_code(archive_.get(), 0) == ARCHIVE_FILTER_NONE) {
      refuse();
    }
    archive_entry* entry = nullptr;
    const int status = ::archive_read_next_header(archive_.get(), &entry);
    at_end_ = status == ARCHIVE_EOF;
    if (status != ARCHIVE_OK && !at_end_) refuse();
  }

  Index read_some(char* to, Index most) override {
    const Index count = at_end_ ? 0 : ::archive_read_data(archive_.get(), to, most);
    if (count < 0 || failure_) refuse();
    at_end_ = count == 0;
    // It stops quietly at a bzip2 member whose header is damaged.
    if (at_end_ &&
        (::archive_filter_bytes(archive_.get(), -1) < stored_.bytes_taken() || !stored_.peek().empty()))
      refuse();
    return count;
  }

 private:
  static la_ssize_t supply(archive* /*reader*/, void* data, const void** bytes) {
    auto& self = *static_cast<LibarchiveUnpacker*>(data);
    try {
      const std::string_view taken = self.stored_.take(std::string_view::npos);
      *bytes = taken.data();
      return std::ssize(taken);
    } catch (const InputError&) {  // which must not pass through C
      self.failure_ = std::current_exception();
      return -1;
    }
  }

  [[noreturn]] void refuse() const {
    if (failure_) std::rethrow_exception(failure_);
    const char* reason = ::archive_error_string(archive_.get());
    if (reason != nullptr && std::strstr(reason, "too much memory") != nullptr) {
      throw InputError(fmt::format(
          "{} has a zstd window of over 128 MiB; pipe it through `zstd -dc --long=31`, and give /dev/stdin",
          stored_.path()));
    }
    stored_.refuse(compression_, "cut short or damaged");
  }

  Stored& stored_;
  std::string_view compression_;
  std::unique_ptr<archive, int (*)(archive*)> archive_;
  std::exception_ptr failure_;
  bool at_end_ = false;
};

ByteStream::ByteStream(std::string path) : stored_(std::make_unique<Stored>(std::move(path))) {
  const std::string_view compression = compression_of(stored_->peek());
  if (compression == "gzip") {
    unpacker_ = std::make_unique<ZlibUnpacker>(*stored_);
  } else if (!compression.empty()) {
    unpacker_ = std::make_unique<LibarchiveUnpacker>(*stored_, compression);
  }
}

ByteStream::ByteStream(ByteStream&&) noexcept = default;
ByteStream::~ByteStream() = default;

const std::string& ByteStream::path() const { return stored_->path(); }

Index ByteStream::stored_bytes_read() const { return stored_->bytes_taken(); }

Index ByteStream::read(void* to, Index count) {
  Index done = 0;
  for (Index got = 1; got > 0 && done < count; done += got) {
    char* const rest = static_cast<char*>(to) + done;
    got = unpacker_ ? unpacker_->read_some(rest, count - done)
                    : static_cast<Index>(stored_->take(count - done).copy(rest, count - done));
  }
  return done;
}

std::string ByteStream::read(Index count) {
  std::string bytes(count, '\0');
  bytes.resize(read(bytes.data(), count));
  return bytes;
}

}  // namespace lockstep::text
