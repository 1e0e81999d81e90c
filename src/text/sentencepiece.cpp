#include "text/sentencepiece.hpp"

#include <cstdint>

namespace lockstep::text {
namespace {

// The file is a protocol buffer, of which six fields matter: not worth a compiler and its library.
constexpr std::uint64_t kPieceOfModel = 1;
constexpr std::uint64_t kTrainerOfModel = 2;
constexpr std::uint64_t kTextOfPiece = 1;
constexpr std::uint64_t kBeginOfTrainer = 41;
constexpr std::uint64_t kEndOfTrainer = 42;
constexpr std::uint64_t kPaddingOfTrainer = 43;

struct Malformed {};

std::string_view take(std::string_view& bytes, std::uint64_t count) {
  if (count > bytes.size()) throw Malformed();
  const std::string_view taken = bytes.substr(0, count);
  bytes.remove_prefix(count);
  return taken;
}

std::uint64_t take_varint(std::string_view& bytes) {
  std::uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const auto byte = static_cast<unsigned char>(take(bytes, 1).front());
    value |= std::uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return value;
  }
  throw Malformed();
}

struct Field {
  std::uint64_t number = 0;
  std::uint64_t integer = 0;
  std::string_view bytes;
};

Field take_field(std::string_view& message) {
  enum WireType { varint = 0, eight_bytes = 1, with_length = 2, four_bytes = 5 };
  const std::uint64_t tag = take_varint(message);
  const std::uint64_t number = tag >> 3;
  const std::uint64_t type = tag & 7;
  if (type == varint) return {.number = number, .integer = take_varint(message)};
  if (type != with_length && type != eight_bytes && type != four_bytes) throw Malformed();
  const std::uint64_t size = type == with_length ? take_varint(message) : type == eight_bytes ? 8 : 4;
  return {.number = number, .bytes = take(message, size)};
}

std::optional<Field> last_field(std::string_view message, std::uint64_t number) {
  std::optional<Field> found;
  while (!message.empty()) {
    if (const Field field = take_field(message); field.number == number) found = field;
  }
  return found;
}

}  // namespace

std::optional<SentencePieces> parse_sentencepiece(std::string_view bytes) try {
  SentencePieces model;
  std::optional<std::string_view> trainer;
  while (!bytes.empty()) {
    const Field field = take_field(bytes);
    if (field.number == kTrainerOfModel) trainer = field.bytes;
    if (field.number != kPieceOfModel) continue;
    const std::optional<Field> text = last_field(field.bytes, kTextOfPiece);
    if (!text) return std::nullopt;
    model.pieces.emplace_back(text->bytes);
  }
  // The trainer's settings follow the pieces, so a file that is cut short among those lacks them.
  if (!trainer || model.pieces.empty()) return std::nullopt;

  const auto id = [&](std::uint64_t number, Index absent) -> std::optional<Index> {
    const std::optional<Field> field = last_field(*trainer, number);
    const Index value = field ? static_cast<Index>(field->integer) : absent;
    if (value < 0 || value >= std::ssize(model.pieces)) return std::nullopt;
    return value;
  };
  model.begin = id(kBeginOfTrainer, 1);
  model.end = id(kEndOfTrainer, 2);
  model.padding = id(kPaddingOfTrainer, -1);
  return model;
} catch (const Malformed&) {
  return std::nullopt;
}

}  // namespace lockstep::text
