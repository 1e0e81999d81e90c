#include "support/event_files.hpp"

#include <cstdint>
#include <cstring>
#include <set>
#include <string_view>

#include "core/file.hpp"

namespace lockstep::testing {
namespace {

std::string_view take(std::string_view& bytes, std::size_t count) {
  const std::string_view taken = bytes.substr(0, count);
  bytes = bytes.substr(count);
  return taken;
}

template <class Number>
Number fixed(std::string_view bytes) {
  Number number{};
  std::memcpy(&number, bytes.data(), std::min(bytes.size(), sizeof number));
  return number;
}

Index take_varint(std::string_view& bytes) {
  const auto byte = fixed<std::uint8_t>(take(bytes, 1));
  return byte < 0x80 ? byte : byte - 0x80 + (take_varint(bytes) << 7);
}

// A Protocol Buffers message's fields, by their numbers.
std::map<Index, std::string_view> fields_of(std::string_view message) {
  std::map<Index, std::string_view> fields;
  while (!message.empty()) {
    const Index key = take_varint(message);
    std::string_view& field = fields[key / 8] = message;
    switch (key % 8) {
      case 0: take_varint(message); break;
      case 1: field = take(message, 8); break;
      case 5: field = take(message, 4); break;
      default: field = take(message, take_varint(message));
    }
  }
  return fields;
}

}  // namespace

std::map<std::string, Points> read_events(const std::filesystem::path& directory) {
  std::map<std::string, Points> series;
  const std::set<std::filesystem::path> paths(std::filesystem::directory_iterator(directory), {});
  for (const std::filesystem::path& path : paths) {
    const std::string content = read_file(path);
    for (std::string_view rest = content; !rest.empty(); take(rest, 4)) {
      auto event = fields_of(take(rest, fixed<std::uint64_t>(take(rest, 12))));
      if (!event.contains(5)) continue;
      auto value = fields_of(fields_of(event[5])[1]);
      series[std::string(value[1])].emplace_back(take_varint(event[2]), fixed<float>(value[2]));
    }
  }
  return series;
}

}  // namespace lockstep::testing
