#include "store/event_file.hpp"

#include <fcntl.h>
#include <fmt/core.h>

#include <array>
#include <bit>
#include <boost/crc.hpp>
#include <chrono>
#include <fstream>
#include <functional>
#include <set>

#include "store/checksum.hpp"

// A file is a row of records: u64 length, its checksum, an Event in Protocol Buffers' encoding, its checksum.
// The few fields that a scalar needs are written by hand, which spares every site the library and its
// compiler.
namespace lockstep::store {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view kEventsPrefix = "events.out.tfevents.";

// A field's number times 8, plus its wire type.
constexpr char kEventWallTime = 1 * 8 + 1;
constexpr char kEventStep = 2 * 8 + 0;
constexpr char kEventFileVersion = 3 * 8 + 2;
constexpr char kEventSummary = 5 * 8 + 2;
constexpr char kSummaryValue = 1 * 8 + 2;
constexpr char kValueTag = 1 * 8 + 2;
constexpr char kValueScalar = 2 * 8 + 5;

constexpr std::size_t kStepOffset = 1 + sizeof(double) + 1;
constexpr std::size_t kHeaderBytes = sizeof(std::uint64_t) + sizeof(std::uint32_t);
constexpr std::size_t kLongestEvent = 256;

template <class Number>
void append_fixed(std::string& bytes, Number number) {
  const auto raw = std::bit_cast<std::array<char, sizeof(Number)>>(number);
  bytes.append(raw.data(), raw.size());
}

void append_varint(std::string& bytes, char field, std::uint64_t number) {
  bytes += field;
  for (; number >= 0x80; number >>= 7) bytes += static_cast<char>(number | 0x80);
  bytes += static_cast<char>(number);
}

std::uint64_t read_varint(std::string_view bytes) {
  std::uint64_t number = 0;
  for (std::size_t at = 0; at < std::min<std::size_t>(bytes.size(), 10); ++at) {
    number |= static_cast<std::uint64_t>(bytes[at] & 0x7f) << (7 * at);
    if ((bytes[at] & 0x80) == 0) break;
  }
  return number;
}

// CRC-32C, rotated and offset as TensorFlow's records have it.
std::uint32_t masked_crc(std::string_view bytes) {
  boost::crc_optimal<32, 0x1edc6f41, 0xffffffff, 0xffffffff, true, true> crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return std::rotr(static_cast<std::uint32_t>(crc.checksum()), 15) + 0xa282ead8;
}

// The bytes up to the first record that is torn, or beyond `last_x` on the main axis; 0 without a point
// there.
Index length_through(const fs::path& path, Index last_x) {
  std::ifstream file(path, std::ios::binary);
  Index length = 0;
  Index records = 0;
  std::string event;
  for (std::array<char, sizeof(std::uint64_t)> size{}; file.read(size.data(), size.size()); ++records) {
    const auto bytes = std::bit_cast<std::uint64_t>(size);
    if (bytes <= kStepOffset || bytes > kLongestEvent) break;
    event.resize(bytes);
    std::array<char, sizeof(std::uint32_t)> crc{};
    file.ignore(crc.size()).read(event.data(), std::ssize(event)).read(crc.data(), crc.size());
    if (!file || std::bit_cast<std::uint32_t>(crc) != masked_crc(event)) break;
    const std::string_view rest =
        std::string_view(event).substr(kStepOffset, bytes - kStepOffset - sizeof(float));
    if (rest.find(" vs ") == std::string_view::npos && static_cast<Index>(read_varint(rest)) > last_x) break;
    length += static_cast<Index>(kHeaderBytes + bytes + crc.size());
  }
  return records > 1 ? length : 0;  // the first states the version
}

// Returns the path of the new attempt's file. TensorBoard reads a directory's files in the order of their
// names.
fs::path cut_earlier_files(const fs::path& directory, const fs::path& run, Index resumed_x) {
  fs::create_directories(directory);
  // By the relative path, so that a run directory with its events inside may move.
  const std::string owner = fmt::format(
      ".lockstep-{:016x}.", checksum(fs::relative(fs::absolute(run), fs::absolute(directory)).string()));
  std::set<fs::path, std::greater<>> earlier;  // the newest first
  for (const auto& entry : fs::directory_iterator(directory)) {
    const std::string name = entry.path().filename();
    // To a new run, any that are there are those of an earlier run of the same name.
    if (resumed_x > 0 && name.starts_with(kEventsPrefix) && name.find(owner) != std::string::npos)
      earlier.insert(entry.path());
  }
  for (const fs::path& path : earlier) {
    if (const Index length = length_through(path, resumed_x); length > 0) {
      fs::resize_file(path, length);
      break;
    }
    fs::remove(path);
  }
  fs::path path;
  for (std::time_t second = std::time(nullptr); path.empty() || fs::exists(path); ++second)
    path = directory / fmt::format("{}{}{}{:015}", kEventsPrefix, second, owner, resumed_x);
  return path;
}

}  // namespace

EventFile::EventFile(const fs::path& directory, const fs::path& run, Index resumed_x)
    : file_(cut_earlier_files(directory, run, resumed_x), O_WRONLY | O_CREAT | O_TRUNC) {
  constexpr std::string_view kVersion = "brain.Event:2";
  begin_event(0);
  append_varint(event_, kEventFileVersion, kVersion.size());
  event_ += kVersion;
  end_event();
  flush();
}

void EventFile::add(std::string_view tag, std::string_view tag_suffix, Index x, double value) {
  // Tags are so short that each length takes one byte.
  const std::size_t tag_bytes = tag.size() + tag_suffix.size();
  const std::size_t value_bytes = 2 + tag_bytes + 1 + sizeof(float);
  begin_event(x);
  append_varint(event_, kEventSummary, 2 + value_bytes);
  append_varint(event_, kSummaryValue, value_bytes);
  append_varint(event_, kValueTag, tag_bytes);
  event_.append(tag).append(tag_suffix) += kValueScalar;
  append_fixed(event_, static_cast<float>(value));
  end_event();
}

void EventFile::flush() {
  file_.write_at(length_, std::as_bytes(std::span(records_)));
  length_ += std::ssize(records_);
  records_.clear();
}

void EventFile::begin_event(Index x) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  event_ = kEventWallTime;
  append_fixed(event_, now.count());
  append_varint(event_, kEventStep, x);
}

void EventFile::end_event() {
  const std::size_t begin = records_.size();
  append_fixed(records_, std::uint64_t{event_.size()});
  append_fixed(records_, masked_crc(std::string_view(records_).substr(begin)));
  records_ += event_;
  append_fixed(records_, masked_crc(event_));
}

}  // namespace lockstep::store
