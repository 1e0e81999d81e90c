#include "data/prepare.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <string_view>

#include "core/error.hpp"
#include "data/dataset.hpp"
#include "data/dataset_writer.hpp"
#include "data/record.hpp"
#include "text/reader.hpp"

namespace lockstep::data {
namespace {

namespace fs = std::filesystem;

// Before any work, so that a slip in the last of many names does not cost hours.
void check_input(const std::string& input, const std::string& prefix) {
  if (::access(input.c_str(), R_OK) != 0) {
    throw InputError(fmt::format("cannot read {}: {}; check the path", input, std::strerror(errno)));
  }
  if (fs::is_directory(input)) {
    throw InputError(
        fmt::format("{} is a directory; name its files, as in {}", input, (fs::path(input) / "*").string()));
  }
  for (const char* extension : {".bin", ".idx", ".json"}) {
    std::error_code ignored;
    if (!fs::equivalent(input, prefix + extension, ignored)) continue;
    throw InputError(
        fmt::format("--output {} would overwrite the input {}; choose another prefix", prefix, input));
  }
}

// Only a dataset is ever replaced.
void check_output(const std::string& prefix) {
  if (const fs::path name = fs::path(prefix).filename(); name.empty() || name == "." || name == "..") {
    throw InputError(fmt::format("--output `{}` names no file; give a prefix, such as {}", prefix,
                                 (fs::path(prefix) / "corpus").string()));
  }
  if (const std::string meant = prefix_of(prefix); meant != prefix) {
    throw InputError(fmt::format("--output {} is a prefix, to which .bin, .idx and .json are added; give {}",
                                 prefix, meant));
  }
  std::error_code ignored;
  const bool ours = is_manifest(prefix + ".json");
  const bool pair =
      fs::is_regular_file(prefix + ".bin", ignored) && fs::is_regular_file(prefix + ".idx", ignored);
  for (const std::string_view extension : {".bin", ".idx", ".json"}) {
    const std::string path = prefix + std::string(extension);
    const bool of_a_dataset = fs::is_regular_file(path, ignored) && (ours || (pair && extension != ".json"));
    if (of_a_dataset || !fs::exists(path, ignored)) continue;
    throw InputError(fmt::format(
        "--output {} would overwrite {}, which is not part of a dataset; move it, or choose another prefix",
        prefix, path));
  }
}

bool is_record(std::string_view line, const std::string& key) {
  if (!line.starts_with('{')) return false;
  try {
    strings_of_record(std::string(line), key);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

Format format_of(text::Reader& reader, const std::string& key) {
  std::string extension = fs::path(reader.path()).extension();
  for (char& letter : extension) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  for (const char* known : {".jsonl", ".json", ".ndjson", ".jsonlines", ".jl"}) {
    if (extension == known) return Format::json_lines;
  }
  // Read as text, JSON Lines would train the model on braces and escapes, and nobody would be told.
  if (const std::string_view start = reader.peek(); is_record(start.substr(0, start.find('\n')), key)) {
    throw InputError(
        fmt::format("{} looks like JSON Lines but is not named .jsonl; give --format jsonl, or --format text "
                    "to keep it as it is",
                    reader.path()));
  }
  return Format::text;
}

class Preparer {
 public:
  Preparer(const std::string& prefix, const text::Tokenizer& tokenizer)
      : tokenizer_(tokenizer), writer_(prefix, tokenizer) {}

  void add_text(text::Reader& reader) {
    text::Utf8Check check;
    while (!reader.peek().empty()) {
      const std::string_view piece = reader.next_piece();
      check.add(piece);
      encode(piece, /*more=*/true);
    }
    encode({}, /*more=*/false);
    end_document();
    if (const auto line = check.first_bad_line()) {
      result_.warnings.push_back(fmt::format(
          "{}:{}: not UTF-8, and kept as it is; if it is Latin-1, `iconv -f CP1252 -t UTF-8` converts it",
          reader.path(), *line));
    }
  }

  void add_json_lines(text::Reader& reader, const std::string& key) {
    for (std::string line; reader.next_line(line);) {
      if (line.find_first_not_of(" \t") == std::string::npos) continue;
      try {
        for (const std::string& entry : strings_of_record(line, key)) add_entry(entry);
      } catch (const InputError& error) {
        throw InputError(fmt::format("{}:{}: {}", reader.path(), reader.line_number(), error.what()));
      }
      end_document();
    }
  }

  bool empty() const { return writer_.tokens() == 0; }

  Prepared commit() {
    writer_.commit();
    result_.tokens = writer_.tokens();
    result_.documents = writer_.documents();
    return result_;
  }

 private:
  // The entry stays open, for the end-of-document id belongs to the last one.
  void add_entry(std::string_view entry) {
    constexpr std::size_t kPiece = text::Reader::kPieceBytes;
    if (!entry.empty()) writer_.end_entry();
    for (std::size_t at = 0; at < entry.size(); at += kPiece) {
      encode(entry.substr(at, kPiece), /*more=*/at + kPiece < entry.size());
    }
  }

  void encode(std::string_view piece, bool more) {
    unencoded_ += piece;
    ids_.clear();
    unencoded_.erase(0, tokenizer_.encode(unencoded_, more, ids_));
    writer_.append(ids_);
  }

  void end_document() {
    if (!writer_.end_document()) ++result_.skipped;
  }

  const text::Tokenizer& tokenizer_;
  DatasetWriter writer_;
  std::string unencoded_;
  std::vector<std::int32_t> ids_;
  Prepared result_;
};

}  // namespace

Prepared prepare(const Preparation& preparation, const text::Tokenizer& tokenizer) {
  const auto& [inputs, prefix, format, key] = preparation;
  for (const std::string& input : inputs) check_input(input, prefix);
  check_output(prefix);

  Preparer preparer(prefix, tokenizer);
  for (const std::string& input : inputs) {
    text::Reader reader(input);
    if ((format ? *format : format_of(reader, key)) == Format::text) {
      preparer.add_text(reader);
    } else {
      preparer.add_json_lines(reader, key);
    }
  }
  if (preparer.empty()) {
    throw InputError(fmt::format("there is no text in {}; give files that hold some",
                                 inputs.size() == 1 ? inputs.front() : "any of the inputs"));
  }
  return preparer.commit();
}

}  // namespace lockstep::data
