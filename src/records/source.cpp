#include "records/source.hpp"

#include <fmt/core.h>

#include <array>
#include <utility>

#include "core/error.hpp"
#include "records/json_layout.hpp"
#include "records/json_values.hpp"
#include "records/lines.hpp"
#include "records/names.hpp"
#include "records/window.hpp"
#include "text/byte_stream.hpp"
#include "text/signatures.hpp"

namespace lockstep::records {
namespace {

class FileFeed : public Feed {
 public:
  explicit FileFeed(text::ByteStream file) : file_(std::move(file)) {}

  std::string read() override { return file_.read(kBatchBytes); }
  Index stored_bytes_read() const override { return file_.stored_bytes_read(); }
  std::string_view remedy() const override {
    return "name the file's encoding with --encoding, such as windows-1252, or save it as UTF-8";
  }

 private:
  text::ByteStream file_;
};

bool is_json(std::optional<Container> container) {
  return container == Container::json_lines || container == Container::json_array ||
         container == Container::json_objects;
}

std::unique_ptr<Source> open_json(Window window, const Options& options) {
  JsonLayout layout = find_json_layout(window, options);
  if (layout.container == Container::json_lines) return read_json_lines(std::move(window), layout.container);
  return read_json_values(std::move(window), std::move(layout), options);
}

}  // namespace

std::string_view name_of(Container container) {
  constexpr std::array kNames = {"plain text", "JSON Lines", "JSON array",   "CSV",
                                 "TSV",        "Parquet",    "JSON objects", "Arrow"};
  return kNames[static_cast<int>(container)];
}

std::string place_of(const std::string& path, Container container, Index row) {
  if (container == Container::text || container == Container::json_lines)
    return fmt::format("{}:{}", path, row);
  const bool is_sheet = container == Container::csv || container == Container::tsv;
  return fmt::format("{}, {} {}", path, is_sheet ? "row" : "record", row);
}

std::unique_ptr<Source> open_source(const std::string& path, const Options& options) {
  text::ByteStream file(path);
  const std::string start = file.read(kBatchBytes);
  text::refuse_other_kinds(start, path);
  Window window(path, std::make_unique<FileFeed>(std::move(file)), start, options.encoding);
  const std::string_view text = window.fill(4 * kBatchBytes);
  text::refuse_zeros(text, path, "give --encoding UTF-16LE or UTF-16BE");
  if (options.container ? is_json(options.container)
                        : looks_like_json(text) || is_json(parse_name(path).container))
    return open_json(std::move(window), options);
  return read_plain_text(std::move(window));
}

}  // namespace lockstep::records
