#include "records/source.hpp"

#include <fmt/core.h>

#include <array>
#include <filesystem>
#include <utility>

#include "core/error.hpp"
#include "records/arrow_module.hpp"
#include "records/csv.hpp"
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

bool is_columnar(std::optional<Container> container) {
  return container == Container::parquet || container == Container::arrow;
}

std::optional<Container> columnar_kind_of(std::string_view start) {
  using namespace std::string_view_literals;
  if (start.starts_with("PAR1\x15")) return Container::parquet;
  // A stream begins with a mark, and the length of its schema.
  const bool is_stream = start.starts_with("\xff\xff\xff\xff") && start.size() > 8 && start[7] == 0;
  if (is_stream || start.starts_with("ARROW1\0\0"sv)) return Container::arrow;
  return std::nullopt;
}

std::unique_ptr<Source> open_columnar(const text::ByteStream& file, Container container,
                                      const Options& options) {
  const std::string& path = file.path();
  if (options.container && !is_columnar(options.container)) {
    throw InputError(fmt::format("{} is {}, and not {}; leave out --format", path, name_of(container),
                                 name_of(*options.container)));
  }
  // Arrow jumps about in the file.
  if (file.is_compressed())
    throw InputError(
        fmt::format("{} is {} that was compressed as a whole; unpack it", path, name_of(container)));
  if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored))
    throw InputError(fmt::format("{} is {} in a pipe; save it, and give the file", path, name_of(container)));
  std::unique_ptr<Feed> feed = load_arrow(path, container).open_table(path, container, options);
  const std::string start = feed->read();
  return read_json_lines(Window(path, std::move(feed), start, ""), container);
}

// The content decides, and the name only where that could be plain text.
Container choose_container(std::string_view start, const FileName& name, const Options& options) {
  if (options.container) return *options.container;
  if (looks_like_json(start)) return Container::json_lines;
  if (looks_like_table(start, options))
    return name.container == Container::tsv ? Container::tsv : Container::csv;
  return name.container.value_or(Container::text);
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
  if (const auto columnar = columnar_kind_of(start)) return open_columnar(file, *columnar, options);
  text::refuse_other_kinds(start, path);
  const FileName name = parse_name(path);
  constexpr std::size_t kLongestSignature = 10;
  if (name.is_compressed && !file.is_compressed() && start.size() < kLongestSignature)
    throw InputError(fmt::format("{} is named as a compressed file, and is cut short; copy it again", path));

  Window window(path, std::make_unique<FileFeed>(std::move(file)), start, options.encoding);
  const std::string_view text = window.fill(kLookahead);
  const Container container = choose_container(text, name, options);
  if (is_columnar(container)) {
    throw InputError(
        fmt::format("{} does not begin as {} does; copy it again, or say what it is with --format", path,
                    name_of(container)));
  }
  text::refuse_zeros(text, path, "give --encoding UTF-16LE or UTF-16BE");
  if (container == Container::text) return read_plain_text(std::move(window));
  if (is_json(container)) return open_json(std::move(window), options);
  const CsvLayout layout = find_csv_layout(text, container == Container::tsv ? '\t' : ',', options);
  return read_csv(std::move(window), layout);
}

}  // namespace lockstep::records
