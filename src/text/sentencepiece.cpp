#include "text/sentencepiece.hpp"

#include <protozero/pbf_reader.hpp>

namespace lockstep::text {
namespace {

using protozero::pbf_reader;
using protozero::pbf_wire_type;

// The fields of sentencepiece_model.proto go by their numbers.
constexpr std::uint32_t number_field(int field) {
  return protozero::tag_and_type(field, pbf_wire_type::varint);
}
constexpr std::uint32_t bytes_field(int field) {
  return protozero::tag_and_type(field, pbf_wire_type::length_delimited);
}

// get_bool() would read past the end of a file that is cut short.
bool get_flag(pbf_reader& message) { return message.get_uint64() != 0; }

SentencePieces::Piece read_piece(pbf_reader message) {
  SentencePieces::Piece piece;
  while (message.next()) {
    switch (message.tag_and_type()) {
      case bytes_field(1): piece.text = message.get_string(); break;
      case protozero::tag_and_type(2, pbf_wire_type::fixed32): piece.score = message.get_float(); break;
      case number_field(3): piece.kind = static_cast<SentencePieces::Kind>(message.get_enum()); break;
      default: message.skip();
    }
  }
  return piece;
}

void read_trainer(pbf_reader message, SentencePieces& model) {
  while (message.next()) {
    switch (message.tag_and_type()) {
      case number_field(3):
        model.algorithm = static_cast<SentencePieces::Algorithm>(message.get_enum());
        break;
      case number_field(24): model.treat_whitespace_as_suffix = get_flag(message); break;
      case number_field(35): model.byte_fallback = get_flag(message); break;
      case number_field(40): model.unknown = message.get_int32(); break;
      case number_field(41): model.begin = message.get_int32(); break;
      case number_field(42): model.end = message.get_int32(); break;
      case number_field(43): model.padding = message.get_int32(); break;
      default: message.skip();
    }
  }
}

void read_normalizer(pbf_reader message, SentencePieces& model) {
  while (message.next()) {
    switch (message.tag_and_type()) {
      case bytes_field(1): model.normalization_rule = message.get_string(); break;
      case bytes_field(2): model.has_character_map = !message.get_view().empty(); break;
      case number_field(3): model.add_dummy_prefix = get_flag(message); break;
      case number_field(4): model.remove_extra_whitespaces = get_flag(message); break;
      case number_field(5): model.escape_whitespaces = get_flag(message); break;
      default: message.skip();
    }
  }
}

}  // namespace

std::optional<SentencePieces> parse_sentencepiece(std::string_view bytes) try {
  SentencePieces model{.unknown = 0, .begin = 1, .end = 2};
  bool has_trainer = false;
  for (pbf_reader message(bytes.data(), bytes.size()); message.next();) {
    switch (message.tag_and_type()) {
      case bytes_field(1): model.pieces.push_back(read_piece(message.get_message())); break;
      case bytes_field(2):
        read_trainer(message.get_message(), model);
        has_trainer = true;
        break;
      case bytes_field(3): read_normalizer(message.get_message(), model); break;
      default: message.skip();
    }
    if (!model.pieces.empty() && model.pieces.back().text.empty()) return std::nullopt;
  }
  // The trainer's settings follow the pieces, so a file that is cut short among those lacks them.
  if (!has_trainer || model.pieces.empty()) return std::nullopt;
  for (std::optional<Index>* id : {&model.unknown, &model.begin, &model.end, &model.padding}) {
    if (*id < 0 || *id >= std::ssize(model.pieces)) id->reset();
  }
  return model;
} catch (const protozero::exception&) {
  return std::nullopt;
}

}  // namespace lockstep::text
