#include "store/event_file.hpp"

#include <fcntl.h>
#include <fmt/core.h>

#include <array>
#include <bit>
#include <boost/crc.hpp>
#include <chrono>
#include <fstream>
#include <functional>
#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>
#include <set>

#include "store/checksum.hpp"

// A file is a row of records: u64 length, its checksum, an Event in Protocol Buffers' encoding, its checksum.
namespace lockstep::store {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view kEventsPrefix = "events.out.tfevents.";

// The fields of TensorFlow's event.proto and summary.proto.
constexpr protozero::pbf_tag_type kEventWallTime = 1;
constexpr protozero::pbf_tag_type kEventStep = 2;
constexpr protozero::pbf_tag_type kEventFileVersion = 3;
constexpr protozero::pbf_tag_type kEventSummary = 5;
constexpr protozero::pbf_tag_type kSummaryValue = 1;
constexpr protozero::pbf_tag_type kValueTag = 1;
constexpr protozero::pbf_tag_type kValueScalar = 2;

constexpr std::size_t kHeaderBytes = sizeof(std::uint64_t) + sizeof(std::uint32_t);
constexpr std::size_t kLongestEvent = 256;

template <class Number>
void append_fixed(std::string& bytes, Number number) {
  const auto raw = std::bit_cast<std::array<char, sizeof(Number)>>(number);
  bytes.append(raw.data(), raw.size());
}

protozero::pbf_writer begin_event(std::string& bytes, Index x) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  bytes.clear();
  protozero::pbf_writer event(bytes);
  event.add_double(kEventWallTime, now.count());
  event.add_int64(kEventStep, x);
  return event;
}

// Whether the event is a point of the main axis beyond `last_x`, or no event at all.
bool is_beyond(const std::string& bytes, Index last_x) try {
  constexpr auto kMessage = protozero::pbf_wire_type::length_delimited;
  protozero::pbf_reader event(bytes);
  if (!event.next(kEventStep, protozero::pbf_wire_type::varint) || event.get_int64() <= last_x) return false;
  for (const protozero::pbf_tag_type field : {kEventSummary, kSummaryValue}) {
    if (!event.next(field, kMessage)) return true;
    event = event.get_message();
  }
  return !event.next(kValueTag, kMessage) || event.get_string().find(" vs ") == std::string::npos;
} catch (const protozero::exception&) {
  return true;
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
    if (bytes == 0 || bytes > kLongestEvent) break;
    event.resize(bytes);
    std::array<char, sizeof(std::uint32_t)> crc{};
    file.ignore(crc.size()).read(event.data(), std::ssize(event)).read(crc.data(), crc.size());
    if (!file || std::bit_cast<std::uint32_t>(crc) != masked_crc(event)) break;
    if (is_beyond(event, last_x)) break;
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
  begin_event(event_, 0).add_string(kEventFileVersion, "brain.Event:2");
  end_event();
  flush();
}

void EventFile::add(std::string_view tag, std::string_view tag_suffix, Index x, double value) {
  {  // the lengths are filled in as the writers end
    protozero::pbf_writer event = begin_event(event_, x);
    protozero::pbf_writer summary(event, kEventSummary);
    protozero::pbf_writer point(summary, kSummaryValue);
    point.add_string(kValueTag, tag_.assign(tag).append(tag_suffix));
    point.add_float(kValueScalar, static_cast<float>(value));
  }
  end_event();
}

void EventFile::flush() {
  file_.write_at(length_, std::as_bytes(std::span(records_)));
  length_ += std::ssize(records_);
  records_.clear();
}

void EventFile::end_event() {
  const std::size_t begin = records_.size();
  append_fixed(records_, std::uint64_t{event_.size()});
  append_fixed(records_, masked_crc(std::string_view(records_).substr(begin)));
  records_ += event_;
  append_fixed(records_, masked_crc(event_));
}

}  // namespace lockstep::store
